"""Values that parse but cannot be right."""

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, distinct, groups, no_rows
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.core.model.omissions import cut_by_stop, graph_holes, lost_launches
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.calls import SYNCS, CallKind
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.times import MAX_DURATION_NS, NO_TIME

# Time 0 is a lost timestamp when everything else starts this long after it, and long after
# it by the recording's own length.
ZERO_GAP_NS = 600 * 10**9
# A kernel may overlap the next one on its stream. It overruns if it is this long and hides a
# later kernel wholly, or if it hides this many.
OVERRUN_NS, OVERRUN_KERNELS = 50 * 10**6, 8
# Stopping a profiler can cost it the records of this last part of a trace.
TAIL_SHARE = 0.05
# Of the time in graph replays, the part that may be holes.
HOLE_SHARE = 0.1


def drop_implausible(draft: Draft) -> None:
    """Drop and count rows without a believable time. The profiler's own rows go in silence."""
    keep = np.ones(len(draft), bool)
    counted = (draft.role < Role.BOOKKEEPING) | (draft.role == Role.MEMORY)

    def drop(code: str, bad: Bools) -> None:
        draft.diagnostics.add(
            code, int(np.count_nonzero(bad & keep & counted)), draft.suspect_offsets.get(code)
        )
        keep[bad] = False

    start, duration = draft.start_ns, draft.duration_ns
    drop("invalid_event", (start == NO_TIME) | (duration == NO_TIME))
    zero = keep & (start == 0)
    if zero.any() and (later := start[keep & counted & (start > 0)]).size:
        first = int(later.min())
        if first > max(ZERO_GAP_NS, 10 * (int(later.max()) - first)):
            drop("zero_timestamp", zero)
    drop("implausible_duration", (duration < 0) | (duration > MAX_DURATION_NS))
    del start, duration  # so that each column is freed as it is replaced
    if not keep.all():
        draft.keep(np.flatnonzero(keep))


def check_device_work(trace: Trace, work_nests: bool) -> Trace:
    """Warn of kernels that are missing, or that swallow their stream."""
    diagnostics = Diagnostics(trace.warnings)
    lost = lost_launches(trace)
    if _only_the_end_is_cut(trace, lost):
        detail = "the recording stopped before they ran; what comes earlier is complete"
        diagnostics.add("launches_without_kernels", len(lost), detail=detail, lost=False)
    else:
        diagnostics.add("launches_without_kernels", len(lost))
    diagnostics.add("graph_holes", _count_graph_holes(trace))
    if not work_nests and (overruns := _overruns(trace)).size:
        longest = overruns[trace.duration_ns[overruns].argmax()]
        diagnostics.add("kernel_overrun", len(overruns), detail=trace.name(longest)[:120])
    warnings = diagnostics.warnings()
    return trace if warnings == trace.warnings else trace.updated(warnings=warnings)


def _only_the_end_is_cut(trace: Trace, lost: Ints) -> bool:
    """Whether the lost launches lie at the very end, or were still queued after a whole iteration."""
    if not lost.size or len(cut_by_stop(trace, lost)) < len(lost):
        return False
    first_ns = trace.start_ns[lost].min()
    if first_ns >= (1 - TAIL_SHARE) * trace.window_ns:
        return True
    # A call that waits for queued work returns only once that has run, so its record was lost.
    syncs = trace.calls(*SYNCS, CallKind.COPY, CallKind.BLOCKING_FREE)
    if ((trace.start_ns[syncs] > first_ns) & (trace.duration_ns[syncs] > 0)).any():
        return False
    return bool((trace.end_ns[trace.arg("step").rows] <= first_ns).any())


def _count_graph_holes(trace: Trace) -> int:
    """0 unless they are a large part of the replays: a graph may also wait now and then."""
    holes = np.concatenate([no_rows(), *(graph_holes(trace, d)[1] for d in trace.devices)])
    if not holes.size:
        return 0
    nodes_ns = trace.duration_ns[trace.graph_replay >= 0].sum()
    return len(holes) if holes.sum() >= HOLE_SHARE * (holes.sum() + nodes_ns) else 0


def _overruns(trace: Trace) -> Ints:
    work = np.flatnonzero((trace.kind == Kind.COMPUTE) | (trace.kind == Kind.COMMUNICATION))
    overruns = [work[:0]]
    for _, at in groups(trace.lane_id[work]):
        rows = work[at]
        end, correlation = trace.end_ns[rows], trace.correlation[rows]
        for later, least_ns in ((1, OVERRUN_NS), (OVERRUN_KERNELS, 0)):
            hides = (end[later:] < end[:-later]) & (trace.duration_ns[rows[:-later]] >= least_ns)
            # The branches of one graph launch may be reported on one stream.
            hides &= (correlation[later:] != correlation[:-later]) | (correlation[later:] < 0)
            overruns.append(rows[:-later][hides])
    return distinct(np.concatenate(overruns))
