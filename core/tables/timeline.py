"""Device activity and idle causes in equal bins, so that its size does not depend on the trace."""

from dataclasses import dataclass

import numpy as np

from tracegraph.core.base.arrays import Ints, factorize, last_true, run_starts, sum_by
from tracegraph.core.base.intervals import overlaps
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.gaps import DeviceGaps, IdlePieces, main_thread
from tracegraph.core.derived.selection import Scope
from tracegraph.core.derived.split import Activity
from tracegraph.core.model.recording import Device

# Shared by all the devices that are shown.
MAX_BINS, MAX_DEVICES = 24_000, 16
NAMES_PER_BIN = 3


@dataclass(frozen=True, kw_only=True)
class TimelineLane:
    """Each series has the percent of every bin that it takes.

    The `top_` columns list the names with the most time in each bin, in order of bin.
    """

    device: str | None
    is_work: bool  # else it shows what the host does
    series: dict[str, Ints]
    names: tuple[str, ...]
    top_bin: Ints
    top_name: Ints  # into `names`
    top_ns: Ints


@dataclass(frozen=True, kw_only=True)
class Timeline:
    start_ns: int
    bin_ns: int
    bin_count: int
    lanes: tuple[TimelineLane, ...]


def _lane(
    device: Device | None,
    edges: Ints,
    times: dict[str, Ints],
    names: tuple[str, ...],
    pieces: tuple[Ints, Ints, Ints],
    is_work: bool = False,
) -> TimelineLane:
    """`pieces` holds the bin, length and name of each."""
    at, length, name = pieces
    group, first = factorize(at, name)
    total, at, name = sum_by(group, length, len(first)), at[first], name[first]
    order = np.lexsort((-total, at))
    top = order[np.arange(len(order)) - last_true(run_starts(at[order])) < NAMES_PER_BIN]
    width = int(edges[1] - edges[0])
    return TimelineLane(
        device=device.device if device else None,
        is_work=is_work,
        # A bin that holds anything must show it.
        series={
            key: np.maximum(np.rint(100 * ns / width), ns > 0).astype(np.int64)
            for key, ns in times.items()
            if ns.any()
        },
        names=names,
        top_bin=at[top],
        top_name=name[top],
        top_ns=total[top],
    )


def _work_lane(scope: Scope, device: Device, edges: Ints) -> TimelineLane:
    trace, activity = scope.trace, Activity.of(scope.trace, device)
    compute, kernels, busy = (
        np.diff(part.length_before(edges))
        for part in (activity.compute, activity.kernels, activity.busy)
    )
    times = {"compute": compute, "communication": kernels - compute, "memory": busy - kernels}
    row, at, start, end = overlaps(
        trace.start_ns[device.rows], trace.end_ns[device.rows], edges[:-1], edges[1:]
    )
    pieces = at, end - start, trace.name_id[device.rows[row]]
    return _lane(device, edges, times, trace.names, pieces, is_work=True)


def _cause_lane(
    device: Device | None, pieces: IdlePieces, names: tuple[str, ...], edges: Ints
) -> TimelineLane:
    pieces, at = pieces.by_window(edges[:-1], edges[1:])
    size = len(edges) - 1
    sums = sum_by(pieces.cause.astype(np.int64) * size + at, pieces.duration, len(Cause) * size)
    times = {
        cause.name.lower(): row for cause, row in zip(Cause, sums.reshape(-1, size), strict=True)
    }
    return _lane(device, edges, times, names, (at, pieces.duration, pieces.label))


def drawn_devices(scope: Scope) -> tuple[Device, ...]:
    return scope.timed_devices[:MAX_DEVICES]


def timeline(scope: Scope) -> Timeline:
    """Two lanes a device: its work, and why it is idle. Without a device, the main thread."""
    devices = drawn_devices(scope)
    bin_ns = max(-(-(scope.end_ns - scope.start_ns) * max(len(devices), 1) // MAX_BINS), 100)
    count = max(-(-(scope.end_ns - scope.start_ns) // bin_ns), 1)
    edges = scope.start_ns + bin_ns * np.arange(count + 1)
    lanes = []
    for device in devices:
        idle = DeviceGaps.of(scope, device)
        lanes += [
            _work_lane(scope, device, edges),
            _cause_lane(device, idle.pieces, idle.names, edges),
        ]
    if not devices:
        host = scope.host
        lanes.append(_cause_lane(None, main_thread(host, edges[:1], edges[-1:]), host.names, edges))
    return Timeline(start_ns=scope.start_ns, bin_ns=bin_ns, bin_count=count, lanes=tuple(lanes))
