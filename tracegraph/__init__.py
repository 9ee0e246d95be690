"""Find where a training or inference step's time went, from a profiler trace.

>>> trace = tracegraph.load("trace.json.gz")
>>> tracegraph.analyze(trace).findings

These names are the public API. They load on first use, so that the command line starts fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from tracegraph.core.analyze import analyze as analyze
    from tracegraph.core.compare.baseline import baseline as baseline
    from tracegraph.core.compare.check import check as check
    from tracegraph.core.compare.diff import diff as diff
    from tracegraph.core.errors import TracegraphError as TracegraphError
    from tracegraph.core.graph.critical_path import critical_path as critical_path
    from tracegraph.core.graph.what_if import what_if as what_if
    from tracegraph.core.idle import idle as idle
    from tracegraph.core.info import info as info
    from tracegraph.core.iterations import iterations as iterations
    from tracegraph.core.job.collectives import collectives as collectives
    from tracegraph.core.job.ranks import ranks as ranks
    from tracegraph.core.kernels import kernels as kernels
    from tracegraph.core.launches import launches as launches
    from tracegraph.core.memory.analysis import memory as memory
    from tracegraph.core.model import Kind as Kind
    from tracegraph.core.model import Role as Role
    from tracegraph.core.model import Trace as Trace
    from tracegraph.core.ops import ops as ops
    from tracegraph.core.results import to_dict as to_dict
    from tracegraph.core.roofline.analysis import roofline as roofline
    from tracegraph.core.selection import Selection as Selection
    from tracegraph.core.spans import spans as spans
    from tracegraph.parsers.baselines import load_baseline as load_baseline
    from tracegraph.parsers.baselines import save_baseline as save_baseline
    from tracegraph.parsers.execution_trace import load_execution_trace as load_execution_trace
    from tracegraph.parsers.loading import load as load
    from tracegraph.parsers.loading import load_all as load_all

_MODULES = {
    "load": "parsers.loading",
    "load_all": "parsers.loading",
    "Trace": "core.model",
    "Role": "core.model",
    "Kind": "core.model",
    "Selection": "core.selection",
    "TracegraphError": "core.errors",
    "to_dict": "core.results",
    "analyze": "core.analyze",
    "info": "core.info",
    "iterations": "core.iterations",
    "kernels": "core.kernels",
    "ops": "core.ops",
    "spans": "core.spans",
    "idle": "core.idle",
    "launches": "core.launches",
    "baseline": "core.compare.baseline",
    "diff": "core.compare.diff",
    "check": "core.compare.check",
    "load_baseline": "parsers.baselines",
    "save_baseline": "parsers.baselines",
    "ranks": "core.job.ranks",
    "collectives": "core.job.collectives",
    "critical_path": "core.graph.critical_path",
    "what_if": "core.graph.what_if",
    "load_execution_trace": "parsers.execution_trace",
    "memory": "core.memory.analysis",
    "roofline": "core.roofline.analysis",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tracegraph' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tracegraph.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_MODULES, "__version__"])
