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
    from tracegraph.core.errors import TracegraphError as TracegraphError
    from tracegraph.core.idle import idle as idle
    from tracegraph.core.info import info as info
    from tracegraph.core.iterations import iterations as iterations
    from tracegraph.core.kernels import kernels as kernels
    from tracegraph.core.launches import launches as launches
    from tracegraph.core.model import Kind as Kind
    from tracegraph.core.model import Role as Role
    from tracegraph.core.model import Trace as Trace
    from tracegraph.core.ops import ops as ops
    from tracegraph.core.results import to_dict as to_dict
    from tracegraph.core.roofline.analysis import roofline as roofline
    from tracegraph.core.selection import Selection as Selection
    from tracegraph.core.spans import spans as spans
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
    "roofline": "core.roofline.analysis",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tracegraph' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tracegraph.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_MODULES, "__version__"])
