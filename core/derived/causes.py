"""What a host thread's time is spent on, slice by slice."""

from enum import IntEnum
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import (
    INT_MIN,
    Ints,
    as_of_join,
    factorize,
    is_any,
    median,
    no_rows,
    take,
)
from tracegraph.core.model.recording import once_per_trace
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.calls import SYNCS, CallKind
from tracegraph.core.semantics.collectives import ONE_WAY, Operation
from tracegraph.core.semantics.host import COLLECTIVE_PURPOSES, Purpose
from tracegraph.core.semantics.roles import Role


class Cause(IntEnum):
    DATA_LOADING = 0
    HOST_OP = 1
    PYTHON = 2
    LAUNCH_OVERHEAD = 3
    SYNC = 4
    ALLOCATION = 5
    COMPILATION = 6
    HOST_COMMUNICATION = 7
    KERNEL_GAP = 8
    UNKNOWN = 9
    WARM_UP = 10
    GRAPH_CAPTURE = 11
    PROFILER = 12


# Whatever runs inside a slice with such a purpose has that cause. Later entries prevail.
CAUSE_OF_PURPOSES = {
    Cause.PROFILER: (Purpose.PROFILER,),
    Cause.WARM_UP: (Purpose.MODULE_LOADING,),
    Cause.HOST_COMMUNICATION: (Purpose.HOST_COLLECTIVE, Purpose.COLLECTIVE_WAIT),
    Cause.COMPILATION: (Purpose.COMPILATION,),
    Cause.DATA_LOADING: (Purpose.DATA_LOADING,),
}


# A kernel's first launch loads it if the call takes this long, and this many times the median.
FIRST_LAUNCH_NS, FIRST_LAUNCH_RATIO = 500_000, 30
# Creating a context takes at least this long.
START_UP_NS = 50_000_000


def slow_first_launches(trace: Trace) -> Ints:
    """The launch calls that were slow because their kernel had never run."""
    work = trace.work_launched_by(CallKind.KERNEL_LAUNCH)
    took = trace.duration_ns[trace.launch[work]]
    if not (took >= FIRST_LAUNCH_NS).any():
        return no_rows()
    # With few launches, most can be first ones. The quickest then shows what a launch costs.
    usual = median(took[took < FIRST_LAUNCH_NS]) if (took < FIRST_LAUNCH_NS).any() else 0
    is_slow = took >= max(FIRST_LAUNCH_NS, FIRST_LAUNCH_RATIO * usual)
    order = np.argsort(trace.start_ns[trace.launch[work]], kind="stable")
    kernel, first = factorize(trace.name_id[work[order]])
    is_slow_once = np.bincount(kernel, is_slow[order]) == 1
    first = order[first[is_slow_once]]
    slow: Ints = work[first[is_slow[first]]]
    return trace.launch[slow]


def start_up_calls(trace: Trace) -> Ints:
    """The calls that started the runtime: whichever comes first creates the device's context."""
    calls = trace.calls(CallKind.OTHER)
    first_work_ns = trace.start_ns[trace.rows(Role.WORK)].min(initial=trace.window_ns)
    is_start_up = (trace.duration_ns[calls] >= START_UP_NS) & (
        trace.start_ns[calls] < first_work_ns
    )
    slow: Ints = calls[is_start_up]
    # A call that is as slow again later is a recurring cost.
    again = calls[~is_start_up & (trace.duration_ns[calls] >= START_UP_NS)]
    return slow[~np.isin(trace.name_id[slow], trace.name_id[again])]


@once_per_trace
def row_causes(trace: Trace) -> tuple[Ints, Ints]:
    """For each row, the cause of a thread's time while it is innermost, and the name to give it."""
    by_role = {Role.OP: Cause.HOST_OP, Role.RUNTIME: Cause.LAUNCH_OVERHEAD}
    cause = np.array([by_role.get(role, Cause.PYTHON) for role in Role], np.uint8)[trace.role]
    cause[slow_first_launches(trace)] = cause[start_up_calls(trace)] = Cause.WARM_UP
    cause[trace.calls(*SYNCS)] = cause[trace.blocking] = Cause.SYNC
    cause[trace.calls(CallKind.ALLOCATION, CallKind.BLOCKING_FREE)] = Cause.ALLOCATION
    cause[trace.calls(CallKind.BEGIN_CAPTURE)] = Cause.GRAPH_CAPTURE
    label = trace.name_id.copy()
    for context, purposes in CAUSE_OF_PURPOSES.items():
        if (rows := np.flatnonzero(is_any(trace.purpose, purposes))).size:
            inside = trace.enclosing(rows)
            # A send or receive stays open while its thread goes on with other work.
            is_open = is_any(take(trace.collective, inside, Operation.NONE), ONE_WAY)
            is_open &= ~is_any(trace.purpose, COLLECTIVE_PURPOSES)
            enclosed = np.flatnonzero((inside >= 0) & ~is_open)
            cause[enclosed], label[enclosed] = context, trace.name_id[inside[enclosed]]
    return cause, label


class Episodes(NamedTuple):
    """Sorted, disjoint times that belong to a row, whatever slice a thread is in meanwhile."""

    start: Ints
    end: Ints
    row: Ints

    @staticmethod
    def of(start: Ints, end: Ints, row: Ints) -> "Episodes":
        """Of two that overlap, the earlier keeps the time."""
        order = np.argsort(start, kind="stable")
        start, end, row = start[order], end[order], row[order]
        start = np.maximum(start, np.append(INT_MIN, np.maximum.accumulate(end))[:-1])
        return Episodes(start[end > start], end[end > start], row[end > start])


def overhead_episodes(trace: Trace) -> Episodes:
    """What the profiler reports of its own overhead, and of the driver's loading of kernels."""
    rows = trace.rows(Role.BOOKKEEPING)
    rows = rows[trace.purpose[rows] != Purpose.NONE]
    return Episodes.of(trace.start_ns[rows], trace.end_ns[rows], rows)


def capture_episodes(trace: Trace) -> Episodes:
    """From each call that begins a graph capture until the next that ends one on its thread."""
    begin, end = trace.calls(CallKind.BEGIN_CAPTURE), trace.calls(CallKind.END_CAPTURE)
    lane, time = trace.lane_id, trace.start_ns
    begun = take(begin, as_of_join(lane[begin], time[begin], lane[end], time[end]))
    begun, end = begun[begun >= 0], end[begun >= 0]
    return Episodes.of(time[begun], trace.end_ns[end], begun)
