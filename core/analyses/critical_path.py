"""The chain of host and device work that sets each iteration's length."""

from collections.abc import Iterator
from dataclasses import dataclass, field

import numpy as np

from tracegraph.core.base.arrays import Ints, factorize, median, percent, run_starts, sum_by, take
from tracegraph.core.base.results import RANKED
from tracegraph.core.base.units import format_ns
from tracegraph.core.derived.gaps import busiest_device
from tracegraph.core.derived.selection import Scope, Selection
from tracegraph.core.derived.split import Activity
from tracegraph.core.model.omissions import lead_in_ns
from tracegraph.core.model.trace import Trace
from tracegraph.core.replay.graph.paths import PathCause, StepGraph, Stretches
from tracegraph.core.replay.graph.structure import Edge
from tracegraph.core.semantics.roles import Role

# A device this busy should carry more of the path than this.
BUSY_PCT, ON_DEVICE_PCT = 90, 50


@dataclass(frozen=True, kw_only=True)
class CauseTime:
    cause: str
    time_ns: int
    share_pct: float


@dataclass(frozen=True, kw_only=True)
class NameTime:
    name: str
    cause: str
    time_ns: int


@dataclass(frozen=True, kw_only=True)
class Segment:
    start_ns: int
    duration_ns: int
    cause: str
    name: str


@dataclass(frozen=True, kw_only=True)
class IterationPath:
    index: int | None  # None for a trace without iterations, which is one window
    start_ns: int
    wall_ns: int
    partial: bool
    by_cause: tuple[CauseTime, ...]
    by_name: tuple[NameTime, ...] = field(metadata=RANKED)
    segments: tuple[Segment, ...] | None


@dataclass(frozen=True, kw_only=True)
class OffPath:
    """A kernel's time that making it faster would not win."""

    name: str
    total_ns: int
    off_path_ns: int


@dataclass(frozen=True, kw_only=True)
class CriticalPath:
    """The totals are over the complete iterations."""

    judged_ns: int
    by_cause: tuple[CauseTime, ...]
    by_name: tuple[NameTime, ...] = field(metadata=RANKED)
    off_path: tuple[OffPath, ...] = field(metadata=RANKED)
    synchronisation: str  # "recorded", "inferred", "recorded and inferred" or "none"
    edge_counts: dict[str, int]
    iterations: tuple[IterationPath, ...]
    notes: tuple[str, ...]  # reasons to doubt the path


def cause_times(cause: Ints, time_ns: Ints) -> tuple[CauseTime, ...]:
    totals = sum_by(cause, time_ns, len(PathCause)).tolist()
    found = [
        CauseTime(
            cause=c.name.lower(), time_ns=totals[c], share_pct=percent(totals[c], sum(totals))
        )
        for c in PathCause
    ]
    return tuple(sorted((entry for entry in found if entry.time_ns), key=lambda e: -e.time_ns))


def _name_times(names: tuple[str, ...], path: Stretches) -> tuple[NameTime, ...]:
    group, first = factorize(path.label.astype(np.int64) * len(PathCause) + path.cause)
    totals = sum_by(group, path.end - path.start, len(first)).tolist()
    found = [
        NameTime(name=names[label], cause=PathCause(cause).name.lower(), time_ns=total)
        for label, cause, total in zip(
            path.label[first].tolist(), path.cause[first].tolist(), totals, strict=True
        )
    ]
    return tuple(sorted(found, key=lambda entry: (-entry.time_ns, entry.name)))


def merged_segments(names: tuple[str, ...], path: Stretches) -> tuple[Segment, ...]:
    """Neighbouring stretches of one name and cause, as one."""
    first = np.flatnonzero(run_starts(path.label) | run_starts(path.cause))
    end = np.append(path.end[first[1:] - 1], path.end[-1:])
    columns = (path.start[first], end - path.start[first], path.cause[first], path.label[first])
    causes = [cause.name.lower() for cause in PathCause]
    return tuple(
        Segment(start_ns=start, duration_ns=duration, cause=causes[cause], name=names[label])
        for start, duration, cause, label in np.column_stack(columns).tolist()
    )


def _off_path(scope: Scope, path: Stretches) -> tuple[OffPath, ...]:
    trace = scope.trace
    work = scope.complete_work[trace.on_trace_clock[scope.complete_work]]
    ran = path.where(np.flatnonzero((path.row >= 0) & (trace.role[path.row] == Role.WORK)))
    on_path = sum_by(ran.row, ran.end - ran.start, len(trace))[work]
    total = sum_by(trace.name_id[work], trace.duration_ns[work], len(trace.names))
    off = total - sum_by(trace.name_id[work], on_path, len(trace.names))
    found = [
        OffPath(name=trace.names[i], total_ns=int(total[i]), off_path_ns=int(off[i]))
        for i in np.flatnonzero(off > 0).tolist()
    ]
    return tuple(sorted(found, key=lambda entry: (-entry.off_path_ns, entry.name)))


def synchronisation(model: StepGraph) -> str:
    recorded = np.append(model.graph.host_waits.recorded, model.graph.stream_waits.recorded)
    is_inferred = not recorded.all() or (model.graph.kind == Edge.POLL).any()
    kinds = {"recorded": recorded.any(), "inferred": is_inferred}
    return " and ".join(kind for kind, present in kinds.items() if present) or "none"


def path_doubts(scope: Scope, path: Stretches) -> Iterator[str]:
    """`path` is that of the complete iterations."""
    device, (start, end) = busiest_device(scope), scope.windows(scope.complete)
    if device is None:
        return
    trace, total = scope.trace, (end - start).sum()
    busy_pct = percent(Activity.of(trace, device).busy.length_within(start, end).sum(), total)
    is_work = take(trace.role, path.row, Role.OP) == Role.WORK
    path_pct = percent((path.end - path.start)[is_work].sum(), total)
    if busy_pct > BUSY_PCT and path_pct < ON_DEVICE_PCT:
        yield (
            f"the device is {busy_pct:.0f}% busy, but only {path_pct:.0f}% of the path runs on "
            "it. The host "
            "probably waits in a way that the trace does not show, so a faster kernel may "
            "gain more than is predicted"
        )
    if (lead_in := lead_in_ns(trace, device) - int(start[0])) > 0:
        yield (
            f"the first {format_ns(lead_in)} wait for work that was cut from the file. "
            "That time is unexplained, and no change shortens it"
        )
    if scope.earlier_work_ns:
        own_ns = median(end - start) - scope.earlier_work_ns
        yield f"shares are of a window with earlier work in it. The step takes {format_ns(own_ns)}"


def critical_path(
    trace: Trace, selection: Selection | None = None, *, segments: bool = False
) -> CriticalPath:
    """Each iteration's path, summed by cause and name. With `segments`, also piece by piece."""
    scope = Scope.of(trace, selection)
    model, steps = StepGraph.of(scope), scope.steps
    windows = scope.chosen
    path = model.recorded_path(windows)
    bounds = np.searchsorted(path.edge, np.append(windows, windows[-1] + 1)).tolist()
    iterations = []
    for window, low, high in zip(windows.tolist(), bounds, bounds[1:], strict=False):
        own = path.where(np.arange(low, high))
        iterations.append(
            IterationPath(
                index=int(steps.index[window]) if steps.is_marked else None,
                start_ns=int(model.start_ns[window]),
                wall_ns=int(model.end_ns[window] - model.start_ns[window]),
                partial=bool(steps.partial[window]),
                by_cause=cause_times(own.cause, own.end - own.start),
                by_name=_name_times(model.names, own),
                segments=merged_segments(model.names, own) if segments else None,
            )
        )
    complete = path.where(np.flatnonzero(np.isin(path.edge, scope.complete)))
    counts = np.bincount(model.graph.kind, minlength=len(Edge)).tolist()
    return CriticalPath(
        judged_ns=int((complete.end - complete.start).sum()),
        by_cause=cause_times(complete.cause, complete.end - complete.start),
        by_name=_name_times(model.names, complete),
        off_path=_off_path(scope, path),
        synchronisation=synchronisation(model),
        edge_counts={edge.name.lower(): counts[edge] for edge in Edge if edge > Edge.WAITED},
        iterations=tuple(iterations),
        notes=tuple(path_doubts(scope, complete)),
    )
