"""Device activity and idle causes in equal bins, so that its size does not depend on the trace."""

from dataclasses import dataclass

import numpy as np

from tracegraph.core.base.arrays import Ints, sum_by
from tracegraph.core.base.intervals import overlaps
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.gaps import DeviceGaps, IdlePieces, main_thread
from tracegraph.core.derived.selection import Scope
from tracegraph.core.derived.split import Activity
from tracegraph.core.model.recording import Device
from tracegraph.core.semantics.names import shorten

# Shared by all the devices that are shown.
MAX_BINS, MAX_DEVICES = 24_000, 8
MAX_LABELS, LABEL_WIDTH = 2000, 100


@dataclass(frozen=True)
class TimelineLane:
    """Each series has the percent of every bin that it takes. `label` names the longest slice."""

    name: str
    series: dict[str, list[int]]
    label: list[int]  # into `labels`, or -1
    labels: list[str]


@dataclass(frozen=True)
class Timeline:
    start_ns: int
    bin_ns: int
    bin_count: int
    lanes: tuple[TimelineLane, ...]
    hidden_device_count: int


def _lane(
    name: str,
    edges: Ints,
    times: dict[str, Ints],
    names: tuple[str, ...],
    longest: tuple[Ints, Ints, Ints],
) -> TimelineLane:
    """`longest` holds pieces: the bin, length and name of each."""
    at, length, label = longest
    order = np.argsort(length, kind="stable")
    of_bin = np.full(len(edges) - 1, -1)
    of_bin[at[order]] = label[order]
    used, counts = np.unique(of_bin[of_bin >= 0], return_counts=True)
    used = used[np.argsort(-counts, kind="stable")[:MAX_LABELS]]
    number = np.full(len(names) + 1, -1)
    number[used] = np.arange(len(used))
    width = int(edges[1] - edges[0])
    series = {
        key: np.rint(100 * ns / width).astype(int).tolist() for key, ns in times.items() if ns.any()
    }
    return TimelineLane(
        name,
        series,
        number[of_bin].tolist(),
        [shorten(names[i], LABEL_WIDTH) for i in used.tolist()],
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
    return _lane(f"device {device.device}", edges, times, trace.names, pieces)


def _cause_lane(name: str, pieces: IdlePieces, names: tuple[str, ...], edges: Ints) -> TimelineLane:
    pieces, at = pieces.by_window(edges[:-1], edges[1:])
    size = len(edges) - 1
    sums = sum_by(pieces.cause.astype(np.int64) * size + at, pieces.duration, len(Cause) * size)
    times = {
        cause.name.lower(): row for cause, row in zip(Cause, sums.reshape(-1, size), strict=True)
    }
    return _lane(name, edges, times, names, (at, pieces.duration, pieces.label))


def timeline(scope: Scope) -> Timeline:
    """Two lanes a device: its work, and why it is idle. Without a device, the main thread."""
    devices = scope.timed_devices[:MAX_DEVICES]
    bin_ns = max(-(-(scope.end_ns - scope.start_ns) * max(len(devices), 1) // MAX_BINS), 100)
    count = max(-(-(scope.end_ns - scope.start_ns) // bin_ns), 1)
    edges = scope.start_ns + bin_ns * np.arange(count + 1)
    lanes = []
    for device in devices:
        idle = DeviceGaps.of(scope, device)
        lanes += [
            _work_lane(scope, device, edges),
            _cause_lane("idle because of", idle.pieces, idle.names, edges),
        ]
    if not devices:
        host = scope.host
        lanes.append(
            _cause_lane("main thread", main_thread(host, edges[:1], edges[-1:]), host.names, edges)
        )
    return Timeline(
        scope.start_ns, bin_ns, count, tuple(lanes), len(scope.timed_devices) - len(devices)
    )
