"""Find where a training or inference step's time went, from a profiler trace.

>>> trace = tracegraph.load("trace.json.gz")
>>> tracegraph.analyze(trace).findings

These names are the public API. They load on first use, so that the command line starts fast.
"""

import importlib
from typing import TYPE_CHECKING, Any

__version__ = "0.1.0"

if TYPE_CHECKING:
    from tracegraph.core.analyses.critical_path import critical_path as critical_path
    from tracegraph.core.analyses.idle import idle as idle
    from tracegraph.core.analyses.info import info as info
    from tracegraph.core.analyses.iterations import iterations as iterations
    from tracegraph.core.analyses.job.collectives import collectives as collectives
    from tracegraph.core.analyses.job.critical_path import job_critical_path as job_critical_path
    from tracegraph.core.analyses.job.ranks import ranks as ranks
    from tracegraph.core.analyses.kernels import kernels as kernels
    from tracegraph.core.analyses.launches import launches as launches
    from tracegraph.core.analyses.layers import layers as layers
    from tracegraph.core.analyses.memory.analysis import memory as memory
    from tracegraph.core.analyses.ops import ops as ops
    from tracegraph.core.analyses.roofline.analysis import roofline as roofline
    from tracegraph.core.analyses.spans import spans as spans
    from tracegraph.core.analyses.throughput import Workload as Workload
    from tracegraph.core.base.errors import TracegraphError as TracegraphError
    from tracegraph.core.base.results import to_dict as to_dict
    from tracegraph.core.compare.check import check as check
    from tracegraph.core.compare.diff import diff as diff
    from tracegraph.core.compare.sides import baseline as baseline
    from tracegraph.core.derived.selection import Selection as Selection
    from tracegraph.core.diagnosis.analyze import analyze as analyze
    from tracegraph.core.diagnosis.what_if import job_what_if as job_what_if
    from tracegraph.core.diagnosis.what_if import what_if as what_if
    from tracegraph.core.model.trace import Trace as Trace
    from tracegraph.core.semantics.roles import Kind as Kind
    from tracegraph.core.semantics.roles import Role as Role
    from tracegraph.parsers.run.loading import load as load
    from tracegraph.parsers.run.loading import load_all as load_all
    from tracegraph.parsers.sidecars.baselines import load_baseline as load_baseline
    from tracegraph.parsers.sidecars.baselines import save_baseline as save_baseline
    from tracegraph.parsers.sidecars.execution_trace import (
        load_execution_trace as load_execution_trace,
    )

# Each of these is in the module of its own name.
_ANALYSES = "info iterations kernels ops spans layers idle launches critical_path".split()
_MODULES = {
    "load": "parsers.run.loading",
    "load_all": "parsers.run.loading",
    "Trace": "core.model.trace",
    "Role": "core.semantics.roles",
    "Kind": "core.semantics.roles",
    "Selection": "core.derived.selection",
    "TracegraphError": "core.base.errors",
    "to_dict": "core.base.results",
    "analyze": "core.diagnosis.analyze",
    **{name: f"core.analyses.{name}" for name in _ANALYSES},
    "Workload": "core.analyses.throughput",
    "baseline": "core.compare.sides",
    "diff": "core.compare.diff",
    "check": "core.compare.check",
    "load_baseline": "parsers.sidecars.baselines",
    "save_baseline": "parsers.sidecars.baselines",
    "ranks": "core.analyses.job.ranks",
    "collectives": "core.analyses.job.collectives",
    "what_if": "core.diagnosis.what_if",
    "job_critical_path": "core.analyses.job.critical_path",
    "job_what_if": "core.diagnosis.what_if",
    "load_execution_trace": "parsers.sidecars.execution_trace",
    "memory": "core.analyses.memory.analysis",
    "roofline": "core.analyses.roofline.analysis",
}

__all__ = list(_MODULES)


def __getattr__(name: str) -> Any:
    if name not in _MODULES:
        raise AttributeError(f"module 'tracegraph' has no attribute {name!r}")
    return getattr(importlib.import_module(f"tracegraph.{_MODULES[name]}"), name)


def __dir__() -> list[str]:
    return sorted([*_MODULES, "__version__"])
