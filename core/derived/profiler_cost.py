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


def profiler_cost(scope: Scope) -> ProfilerCost | None:
    """None too under another step marker, whose steps are not those that were timed."""
    stated = scope.trace.metadata.get(RECORD_KEY)
    times = stated.get("unprofiled_step_ns") if isinstance(stated, dict) else None
    if scope.steps.source != Source.MARKERS or not isinstance(times, list):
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
