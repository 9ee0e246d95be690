"""A training step's time in the forward pass, the backward pass, recomputation and the update."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import INT_MAX, Ints, lookup, percent, sum_by, take
from tracegraph.core.base.intervals import overlaps, union_lengths
from tracegraph.core.derived.gaps import DeviceGaps, busiest_device
from tracegraph.core.derived.selection import Scope
from tracegraph.core.derived.split import Activity
from tracegraph.core.model.omissions import queued_before_recording
from tracegraph.core.model.passes import pass_timeline
from tracegraph.core.model.recording import Device
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.host import Pass
from tracegraph.core.semantics.roles import Kind

PASSES = tuple(each for each in Pass if each)
# The iterations are summed up in parts of about this much device work.
PART_ROWS, MAX_PARTS = 1 << 14, 32


@dataclass(frozen=True, kw_only=True)
class PassRow:
    """Means over the complete iterations, on the busiest device. Without a device, None."""

    name: str
    device_ns: int | None  # the union of the work that it launched
    host_ns: int
    idle_ns: int | None
    exposed_communication_ns: int | None
    launch_count: int | None
    share_pct: float  # of the passes' device and idle time; without a device, of their host time


class PassTimes(NamedTuple):
    """Tables with a row for each `Pass` and a column for each complete iteration."""

    host_ns: Ints
    device_ns: Ints | None = None
    idle_ns: Ints | None = None
    exposed_communication_ns: Ints | None = None
    launch_count: Ints | None = None


def _table(count: int, kind: Ints, column: Ints, values: Ints) -> Ints:
    cell = np.where(kind == Pass.NONE, Pass.OTHER, kind).astype(np.int64) * count + column
    return sum_by(cell, values, len(Pass) * count).reshape(-1, count)


def _by_host_time(trace: Trace, count: int, start: Ints, end: Ints, column: Ints) -> Ints:
    """Intervals, cut by the pass that the host is in."""
    times, current = pass_timeline(trace)
    at, tile, low, high = overlaps(start, end, times, np.append(times[1:], INT_MAX))
    return _table(count, current[tile], column[at], high - low)


def _idle(scope: Scope, device: Device, steps: Ints) -> Ints:
    """Until the next work is launched, a gap is the host's pass's. After that, that work's."""
    trace, idle = scope.trace, DeviceGaps.of(scope, device)
    column, gap, start, end = overlaps(
        scope.steps.own_start_ns[steps], scope.steps.end_ns[steps], idle.gaps.start, idle.gaps.end
    )
    work, offset = idle.next_work[gap], idle.offset_ns
    launch = take(trace.launch, work)
    launched = np.where(launch >= 0, trace.start_ns[launch] + offset, end).clip(start, end)
    kind = np.where(work >= 0, trace.pass_of(work), Pass.OTHER)
    queued = _table(len(steps), kind, column, end - launched)
    return queued + _by_host_time(trace, len(steps), start - offset, launched - offset, column)


def _device_tables(scope: Scope, device: Device) -> Iterator[tuple[Ints, Ints, Ints, Ints]]:
    """The tables of `PassTimes`, for some iterations at a time, which bounds their memory."""
    trace, compute = scope.trace, Activity.of(scope.trace, device).compute
    owner = scope.steps.position[device.rows]
    owner[lookup(queued_before_recording(trace), device.rows) >= 0] = -1
    for steps in np.array_split(
        scope.complete, min(len(scope.complete), MAX_PARTS, 1 + len(owner) // PART_ROWS)
    ):
        work, count = device.rows[(owner >= steps[0]) & (owner <= steps[-1])], len(steps)
        column = lookup(steps, scope.steps.position[work])
        work, column = work[column >= 0], column[column >= 0]
        kind = trace.pass_of(work)
        kind[kind == Pass.NONE] = Pass.OTHER
        start, end = trace.start_ns[work], trace.end_ns[work]
        cell, sent = kind.astype(np.int64) * count + column, trace.kind[work] == Kind.COMMUNICATION
        # On a clock that stands still during compute, what is left of a collective is exposed.
        low, high = (times[sent] - compute.length_before(times[sent]) for times in (start, end))
        yield (
            union_lengths(cell, start, end, len(Pass) * count).reshape(-1, count),
            _idle(scope, device, steps),
            union_lengths(cell[sent], low, high, len(Pass) * count).reshape(-1, count),
            _table(count, kind, column, np.ones_like(work)),
        )


def pass_times(scope: Scope) -> PassTimes | None:
    """None for a trace without a backward pass."""
    trace, count = scope.trace, len(scope.complete)
    if len(pass_timeline(trace).time_ns) == 1:
        return None

    def compute() -> PassTimes:
        markers = scope.steps.markers
        opens, closes = scope.windows(scope.complete)
        if scope.steps.is_marked and trace.on_host[markers.row].all():
            opens, closes = markers.opens_ns[scope.complete], markers.closes_ns[scope.complete]
        host_ns = _by_host_time(trace, count, opens, closes, np.arange(count))
        if (device := busiest_device(scope)) is None:
            return PassTimes(host_ns)
        return PassTimes(host_ns, *map(np.hstack, zip(*_device_tables(scope, device), strict=True)))

    return trace.memo(("pass_times", scope.selection), compute)


def passes(scope: Scope) -> tuple[PassRow, ...]:
    """The passes that take any time, in the order of a step."""
    if (times := pass_times(scope)) is None:
        return ()
    host, device, idle, exposed, launches = (
        None if table is None else (table.sum(axis=1) // len(scope.complete)) for table in times
    )
    assert host is not None
    weight = host if device is None or idle is None else device + idle

    def of(means: Ints | None, kind: Pass) -> int | None:
        return None if means is None else int(means[kind])

    return tuple(
        PassRow(
            name=kind.name.lower(),
            device_ns=of(device, kind),
            host_ns=int(host[kind]),
            idle_ns=of(idle, kind),
            exposed_communication_ns=of(exposed, kind),
            launch_count=of(launches, kind),
            share_pct=percent(weight[kind], weight.sum()),
        )
        for kind in PASSES
        if host[kind] or weight[kind]
    )
