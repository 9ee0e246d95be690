"""How much the profiler slowed a step, where `tracegraph record` also timed steps without it."""

from dataclasses import dataclass

from tracegraph.core.base.arrays import INT_MAX, median, percent
from tracegraph.core.derived.selection import Scope
from tracegraph.core.model.markers import Source

RECORD_KEY = "tracegraph_record"


@dataclass(frozen=True, kw_only=True)
class ProfilerCost:
    unprofiled_ns: int  # the median of the warm-up steps
    unprofiled_count: int
    profiled_ns: int
    slowdown_pct: float


def _stated(scope: Scope, key: str) -> object:
    """None too under another step marker, whose steps are not those that `record` counted."""
    stated = scope.trace.metadata.get(RECORD_KEY)
    is_about_these_steps = isinstance(stated, dict) and scope.steps.source == Source.MARKERS
    return scope.trace.metadata[RECORD_KEY].get(key) if is_about_these_steps else None


def counted_by(scope: Scope) -> str | None:
    """What ended each step: "optimizer" or "module"."""
    stated = _stated(scope, "counted_by")
    return stated if isinstance(stated, str) else None


def profiler_cost(scope: Scope) -> ProfilerCost | None:
    times = _stated(scope, "unprofiled_step_ns")
    if not isinstance(times, list):
        return None
    times = [ns for ns in times if type(ns) is int and 0 < ns <= INT_MAX]
    if not times:
        return None
    start, end = scope.windows(scope.complete)
    unprofiled_ns, profiled_ns = median(times), median(end - start)
    return ProfilerCost(
        unprofiled_ns=unprofiled_ns,
        unprofiled_count=len(times),
        profiled_ns=profiled_ns,
        slowdown_pct=percent(profiled_ns - unprofiled_ns, unprofiled_ns),
    )
