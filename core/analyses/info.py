"""What a trace holds."""

from dataclasses import dataclass

import numpy as np

from tracegraph.core.base.arrays import groups
from tracegraph.core.base.intervals import union
from tracegraph.core.base.symbols import intern
from tracegraph.core.base.text import natural_key
from tracegraph.core.derived.accelerator import infer_accelerator
from tracegraph.core.derived.split import Activity, coverage
from tracegraph.core.model.recording import Device
from tracegraph.core.model.series import all_series
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.accelerators import Accelerator, DeviceProperties
from tracegraph.core.semantics.roles import Role


@dataclass(frozen=True, kw_only=True)
class StreamInfo:
    stream: str
    interval_count: int
    busy_ns: int


@dataclass(frozen=True, kw_only=True)
class DeviceInfo:
    device: str
    clock: str
    interval_count: int
    busy_ns: int
    streams: tuple[StreamInfo, ...]


@dataclass(frozen=True, kw_only=True)
class DeclaredDevice:
    device: str
    name: str
    capability: str | None
    sm_count: int | None
    memory_bytes: int | None


@dataclass(frozen=True, kw_only=True)
class Info:
    """What a trace holds. With `header_only`, the fields that need its events are None."""

    format: str
    world_size: int | None
    backend: str | None
    accelerator: Accelerator
    declared_devices: tuple[DeclaredDevice, ...]
    header_only: bool = False
    start_unix_ns: str | None = None
    window_ns: int | None = None
    device_coverage: str | None = None
    devices: tuple[DeviceInfo, ...] | None = None
    iteration_count: int | None = None
    host_thread_count: int | None = None
    event_count: int | None = None
    event_counts: dict[str, int] | None = None
    role_counts: dict[str, int] | None = None
    recorded: tuple[str, ...] | None = None


def declared_devices(properties: tuple[DeviceProperties, ...]) -> tuple[DeclaredDevice, ...]:
    return tuple(DeclaredDevice(**entry._asdict()) for entry in properties)


def _device(trace: Trace, device: Device) -> DeviceInfo:
    names, stream_of = intern(lane.thread for lane in trace.lanes)
    streams = []
    for index, at in groups(stream_of[trace.lane_id[device.rows]]):
        rows = device.rows[at]
        busy = union(trace.start_ns[rows], trace.end_ns[rows]).length
        streams.append(StreamInfo(stream=names[index], interval_count=len(rows), busy_ns=busy))
    return DeviceInfo(
        device=device.device,
        clock=device.clock,
        interval_count=len(device.rows),
        busy_ns=Activity.of(trace, device).busy.length,
        streams=tuple(sorted(streams, key=lambda each: natural_key(each.stream))),
    )


def info(trace: Trace) -> Info:
    """Format, devices, streams, event counts, and which optional evidence was recorded."""
    counts = np.bincount(trace.role, minlength=len(Role)).tolist()
    evidence = {
        "shapes": len(trace.arg("input_dims")),
        "stacks": counts[Role.PYTHON],
        "memory": counts[Role.MEMORY],
        "sync": counts[Role.WAIT],
        "counters": counts[Role.COUNTER_RANGE],
    }
    return Info(
        format=trace.format,
        world_size=trace.world_size,
        backend=trace.backend,
        accelerator=infer_accelerator(trace),
        declared_devices=declared_devices(trace.device_properties),
        start_unix_ns=None if trace.start_unix_ns is None else str(trace.start_unix_ns),
        window_ns=trace.window_ns,
        device_coverage=coverage(trace),
        devices=tuple(_device(trace, device) for device in trace.devices),
        iteration_count=sum(int(series.markers.is_listed.sum()) for series in all_series(trace)),
        host_thread_count=int(
            np.count_nonzero(np.bincount(trace.lane_id[trace.role <= Role.RUNTIME]))
        ),
        event_count=sum(trace.event_counts.values()),
        event_counts=dict(trace.event_counts),
        role_counts={role.name.lower(): counts[role] for role in Role if counts[role]},
        recorded=tuple(name for name, is_there in evidence.items() if is_there),
    )
