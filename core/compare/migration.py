"""Upgrade a baseline of format 1 to format 2, with all its figures."""

from collections.abc import Sequence
from typing import Any

from tracegraph.core.base.errors import compile_pattern
from tracegraph.core.compare.metrics import WALL
from tracegraph.core.compare.samples import CHOSEN_MARKERS, OWN_MARKERS
from tracegraph.core.compare.tables import FIELDS
from tracegraph.core.semantics.kernels import kind_of_kernel, was_reclassified
from tracegraph.core.semantics.roles import Kind

UNKNOWN_KIND = "unknown"


def _kind(name: str, communication: Sequence[str]) -> str:
    """Format 1 did not store a kernel's kind."""
    kind = kind_of_kernel(name)
    patterns = (compile_pattern(pattern, "a stored pattern") for pattern in communication)
    if kind != Kind.MEMORY and any(pattern.search(name) for pattern in patterns):
        return Kind.COMMUNICATION.name.lower()
    return UNKNOWN_KIND if was_reclassified(name) else kind.name.lower()


def _run(run: dict[str, Any], communication: Sequence[str]) -> dict[str, Any]:
    # It has figures by name for only the last iterations, and does not say how many.
    lengths = (len(row[keys[0]]) for key, keys in FIELDS.items() for row in run[key].values())
    kernels = {
        name: {"kind": _kind(name, communication), **row} for name, row in run["kernel"].items()
    }
    return run | {"named_count": next(lengths, len(run["metrics"][WALL])), "kernel": kernels}


def from_format_1(stored: dict[str, Any]) -> dict[str, Any]:
    """`step_rules` says that its iterations are only what their markers span."""
    source = CHOSEN_MARKERS if stored["step_marker"] else OWN_MARKERS
    return stored | {
        "step_rules": 1,
        "step_source": source if stored["runs"][0]["iterations"] else None,
        "runs": [_run(run, stored["communication"]) for run in stored["runs"]],
    }
