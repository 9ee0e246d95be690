"""Put several traces on one time axis."""

from collections.abc import Sequence
from dataclasses import dataclass

from tracegraph.core.derived.selection import Selection
from tracegraph.core.job.instances import clock_zero_ns
from tracegraph.core.job.matching import Job
from tracegraph.core.job.summary import RankSummary, summarise
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.roles import Role


@dataclass(frozen=True, eq=False)
class Clock:
    zero_ns: int
    is_unix: bool
    earliest_ns: int  # of any row, from the trace's time 0: an instant may precede every slice
    summary: RankSummary

    @classmethod
    def of(cls, trace: Trace, selection: Selection | None) -> "Clock":
        shown = trace.on_trace_clock & (trace.role != Role.BOOKKEEPING)
        earliest = int(trace.start_ns.min(where=shown, initial=0))
        zero = clock_zero_ns(trace)
        return cls(
            zero,
            zero == trace.start_unix_ns,
            earliest,
            summarise(trace, selection),
        )


@dataclass(frozen=True, kw_only=True)
class Alignment:
    shifts_ns: list[int]  # where each trace's time 0 lies on the axis
    base_unix_ns: int | None  # the wall-clock time of the axis's 0
    corrected: list[bool]  # whether collectives gave the trace's clock offset


def align(clocks: Sequence[Clock], by_collectives: bool) -> Alignment:
    """`clocks` must be in rank order."""
    offsets = (
        Job([clock.summary for clock in clocks]).clock_offsets_ns
        if by_collectives
        else [None] * len(clocks)
    )
    zeros = [clock.zero_ns - (offset or 0) for clock, offset in zip(clocks, offsets, strict=True)]
    base = min(zero + clock.earliest_ns for zero, clock in zip(zeros, clocks, strict=True))
    return Alignment(
        shifts_ns=[zero - base for zero in zeros],
        base_unix_ns=base if all(clock.is_unix for clock in clocks) else None,
        corrected=[offset is not None for offset in offsets],
    )
