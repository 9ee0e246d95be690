"""The device waits for the host to launch its work."""

from collections.abc import Iterator

import numpy as np

from tracegraph.core.base.arrays import Ints, distinct, median, sum_by, take
from tracegraph.core.base.results import time_by_name
from tracegraph.core.base.units import format_ns, plural
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.gaps import DeviceGaps, enclosing_frame
from tracegraph.core.derived.profiler_cost import profiler_cost
from tracegraph.core.diagnosis.claim import THE_HOST, Claim
from tracegraph.core.diagnosis.evidence import Evidence
from tracegraph.core.diagnosis.rule import rule
from tracegraph.core.diagnosis.rules.copies import is_blocking_upload
from tracegraph.core.diagnosis.rules.waits import WAIT_SHARE
from tracegraph.core.diagnosis.setting import Setting
from tracegraph.core.model.clocks import USUAL_LATENCY_NS
from tracegraph.core.replay.edit import Edit
from tracegraph.core.semantics.calls import CallKind
from tracegraph.core.semantics.copies import Direction
from tracegraph.core.semantics.frameworks import SYNCING_OPS, TENSORFLOW, XLA
from tracegraph.core.semantics.host import FRAMEWORK_WAIT
from tracegraph.core.semantics.names import shorten
from tracegraph.core.semantics.roles import Role

# Idle time in gaps below this is the cost of dispatching op by op, not of one slow piece of code.
SHORT_GAP_NS = 1_000_000
HOST_WORK = (Cause.HOST_OP, Cause.PYTHON, Cause.LAUNCH_OVERHEAD)
_MEASURED = " The profiler's own cost, which was measured, is not counted."
# An eager step always idles a little between kernels, and the profiler adds to that.
HOST_SHARE = 0.15
# A graph saves a few microseconds a launch, which fewer launches a step do not make worth it.
MANY_LAUNCHES = 20


def _gaps_are_short(evidence: Evidence) -> bool:
    by_gap = evidence.idle.by_gap(*HOST_WORK)
    return bool(2 * by_gap[by_gap < SHORT_GAP_NS].sum() > by_gap.sum() and evidence.work.size)


def _launch_remedy(setting: Setting) -> str:
    graph = setting.graph_name
    if not setting.has_graphs:
        return (
            "Launch fewer, larger kernels: compile the step, fuse small ops, or use a larger batch."
        )
    if setting.uses_graphs:
        return (
            f"Part of the step is a {graph} already. Capture the rest too, or do less on the host "
            "between replays."
        )
    if setting.is_server:
        return (
            f"Let the server replay {graph}s: turn off its eager mode, and capture this batch size."
        )
    if setting.is_pytorch:
        return (
            f'Replay the step as a {graph} (torch.compile with mode="reduce-overhead"), fuse small '
            "ops, or use a larger batch."
        )
    if setting.trace.framework in (TENSORFLOW, XLA):
        return (
            "Compile the whole step as one function (jax.jit, or tf.function with "
            "jit_compile=True), or use a larger batch."
        )
    return f"Replay the launches as a {graph}, or fuse small kernels."


def _less_the_profiler(evidence: Evidence, idle_ns: Ints) -> Ints:
    """What is left of the host's share in each window once the profiler's measured cost is off."""
    cost = profiler_cost(evidence.scope)
    return (idle_ns - max(cost.profiled_ns - cost.unprofiled_ns, 0)).clip(0) if cost else idle_ns


@rule(threshold=HOST_SHARE)
def launch_bound(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    cost = evidence.cost(_less_the_profiler(evidence, evidence.idle.per_window(*HOST_WORK)))
    if evidence.device is None or cost.total_ns < least_ns or not _gaps_are_short(evidence):
        return
    measured, setting, work = profiler_cost(evidence.scope), evidence.setting, evidence.work
    could_be_a_graph = setting.has_graphs and not setting.uses_graphs and cost.iterations is None
    launches_many = len(work) >= MANY_LAUNCHES * len(evidence.windows)
    yield Claim(
        cost=cost,
        message=(
            "The device is idle {cost} because the host cannot launch its kernels (median "
            "{typical}) fast enough.{note}"
        ),
        terms={
            "typical": format_ns(median(evidence.trace.duration_ns[work])),
            "note": _MEASURED if measured else "",
        },
        remedy=_launch_remedy(setting),
        cause="eager_launches" if could_be_a_graph and launches_many else None,
        rows=work,
        row_ns=np.ones_like(work),  # a launch costs the same whatever its kernel takes
        facts=[f"{plural(len(work), 'kernel')} and copies"],
        largest=evidence.idle.by_name(*HOST_WORK),
        command=["launches"],
        # The replay would also take away the profiler's share.
        edit=None if measured and measured.slowdown_pct > 0 else Edit(no_host_overhead=True),
        blames=THE_HOST,
    )


def _at_the_edges(evidence: Evidence, by_gap: Ints) -> bool:
    """Whether, with no steps to go by, most of it lies before the first work or after the last."""
    assert evidence.device is not None
    gaps = DeviceGaps.of(evidence.scope, evidence.device).gaps
    is_edge = (gaps.start == 0) | (gaps.end == evidence.trace.window_ns)
    return not evidence.scope.iteration_count and 2 * by_gap[is_edge].sum() > by_gap.sum()


@rule(threshold=HOST_SHARE)
def host_bound(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    idle, trace, setting = evidence.idle, evidence.trace, evidence.setting
    cost = evidence.cost(idle.per_window(*HOST_WORK))
    if evidence.device is None or cost.total_ns < least_ns or _gaps_are_short(evidence):
        return
    by_gap = idle.by_gap(*HOST_WORK)
    pieces = idle.pieces(by_gap >= SHORT_GAP_NS, *HOST_WORK)
    names = time_by_name(idle.names, pieces.label, pieces.duration)
    blank_ns = sum(entry.time_ns for entry in names if evidence.is_blank(entry.name))
    remedy = (
        "Move that code out of the step: into the background, onto the device, or behind work "
        "that is already queued."
    )
    edit: Edit | None = Edit(no_host_overhead=True)
    if frame := enclosing_frame(trace, pieces):
        doing = f"the host works, mostly in {shorten(frame, 90)}"
    elif 2 * blank_ns >= pieces.duration.sum():
        doing, edit = "the host does something that the trace does not show", None
        remedy = "Record what the host does between ops, to see which code it is."
        if names and FRAMEWORK_WAIT.search(names[0].name):
            doing = f"the host waits in {shorten(names[0].name, 60)}, for no recorded work"
            remedy = (
                "The runtime's own threads may be busy, or some device work was not recorded. "
                "See what those threads do with `tracegraph ops`."
            )
        elif setting.is_pytorch and not trace.rows(Role.PYTHON).size:
            remedy = (
                "Record with with_stack=True, or wrap parts of the step in record_function, to "
                "see which code it is."
            )
    else:
        lead = next(entry.name for entry in names if not evidence.is_blank(entry.name))
        doing = f"the host works, led by {shorten(lead, 90)}"
        if 2 * pieces.duration[pieces.cause != Cause.PYTHON].sum() > pieces.duration.sum():
            remedy = (
                "See what these ops do on the host. On its first call an op may tune or compile "
                "itself, so record a later step too."
            )
    message = "The device is idle {cost} while {doing}."
    if _at_the_edges(evidence, by_gap):
        edit = None
        message += " Most of that is before its first work or after its last."
        remedy = "If that is set-up or clean-up, record only the steady state, and mark its steps."
    yield Claim(
        cost=cost,
        message=message,
        terms={"doing": doing},
        remedy=remedy,
        rows=pieces.row[pieces.row >= 0],
        row_ns=pieces.duration[pieces.row >= 0],
        largest=names,
        command=["idle"],
        edit=edit,
        blames=THE_HOST,
    )


def _sync_remedy(setting: Setting, call: int) -> str:
    trace = setting.trace
    if trace.call_kind[call] == CallKind.BLOCKING_FREE:
        return (
            "A free waits for the whole device. Keep buffers and use them again, or take them "
            "from a pool."
        )
    if trace.call_kind[call] == CallKind.KERNEL_LAUNCH:
        switch = {"NVIDIA GPU": "CUDA_LAUNCH_BLOCKING", "AMD GPU": "HIP_LAUNCH_BLOCKING"}.get(
            setting.vendor
        )
        how = (
            f"Unset {switch}."
            if switch
            else "Run the device asynchronously, or fuse ops to launch fewer."
        )
        return f"Each launch returns only when its kernel is done. {how}"
    if (trace.copy_direction[trace.launch == call] == Direction.HtoD).any():
        flag = " with non_blocking=True" if setting.tunes_pytorch else ""
        return f"Copy from pinned memory{flag}, or make those values on the device."
    if setting.is_server:
        return (
            "Let the server schedule the next step while this one runs (asynchronous or "
            "overlapped scheduling)."
        )
    reads = " (.item(), .cpu(), print)" if setting.is_pytorch else ""
    return f"Keep values on the device, and read them{reads} or synchronise only every few steps."


def _sync_cause(evidence: Evidence, calls: Ints, lost_ns: Ints) -> str | None:
    """The kind of op whose blocking calls lose most of the time, if it is a known one."""
    trace, work = evidence.trace, evidence.work
    ops = {name: trace.select(pattern, Role.OP) for name, pattern in SYNCING_OPS.items()}
    ops["blocking_to"] = trace.op[work[is_blocking_upload(trace, work)]]
    for name, rows in ops.items():
        if rows.size and 2 * lost_ns[trace.lie_in(calls, distinct(rows))].sum() > lost_ns.sum():
            return name
    return None


@rule(threshold=WAIT_SHARE)
def sync_stall(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    """The host waits until the device runs dry, so the device then waits for the host."""
    if evidence.device is None:
        return
    trace, idle, time = (
        evidence.trace,
        evidence.idle,
        DeviceGaps.of(evidence.scope, evidence.device),
    )
    calls, opens = np.flatnonzero(trace.blocking), time.gaps.start - time.offset_ns
    # The device ran dry during the call if the last gap to open before its return opened in it.
    gap = np.searchsorted(opens, trace.end_ns[calls] + USUAL_LATENCY_NS, "right") - 1
    waited = take(opens, gap) - trace.start_ns[calls]
    stalled = (gap >= 0) & (waited > 0) & (take(time.next_work, gap) >= 0)
    calls, gap, waited = calls[stalled], gap[stalled], waited[stalled]
    # Without the call, the host would have been ahead by at most the time that it waited.
    lead, synced = sum_by(gap, waited, len(opens)), idle.by_gap(Cause.SYNC)
    lost = np.maximum(np.minimum(idle.by_gap(Cause.SYNC, *HOST_WORK), lead), synced)
    lost[time.next_work < 0] = 0
    cost = evidence.cost(evidence.in_gaps(lost))
    if cost.total_ns < least_ns:
        return
    pieces, stalled = idle.pieces((synced > 0) & (lost > 0), Cause.SYNC), lost[gap] > 0
    calls = np.append(calls[stalled], pieces.row)
    lost_ns = np.append(np.minimum(waited, lost[gap])[stalled], pieces.duration)
    from tracegraph.core.analyses.launches import blocking_rows

    rows = blocking_rows(trace, distinct(calls))
    yield Claim(
        cost=cost,
        message="The device runs dry for {cost} at blocking calls, mostly {name}.",
        terms={"name": rows[0].op or rows[0].name},
        cause=_sync_cause(evidence, calls, lost_ns),
        rows=calls,
        row_ns=lost_ns,
        facts=[
            f"{row.count} x {row.name} from {row.op or 'no op'} at {row.source or 'an unknown line'}"
            for row in rows[:3]
        ],
        remedy=_sync_remedy(evidence.setting, int(calls[trace.duration_ns[calls].argmax()])),
        command=["launches"],
        edit=Edit(no_host_syncs=True),
        blames=THE_HOST,
    )
