"""rocprof v1's results.json."""

import re
from dataclasses import replace
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import Ints, as_of_join, median, no_rows, take
from tracegraph.core.model.args import as_int
from tracegraph.core.model.recording import Lane
from tracegraph.core.semantics.accelerators import DeviceProperties
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft, FlowEnds, Header
from tracegraph.parsers.build.edits import (
    derive_arg,
    link_launches,
    mark_range_steps,
    stream_lane,
    without_descriptor,
)
from tracegraph.parsers.build.times import MAX_NS, NO_TIME
from tracegraph.parsers.build.values import label, mapping
from tracegraph.parsers.chrome.columns import Signature
from tracegraph.parsers.chrome.dialect import Chrome, Placement
from tracegraph.parsers.chrome.events import Events

COPY = "COPY"  # the process of all copies, and the device of those that name none

_GPU = re.compile(r"GPU ?(?P<barriers>Barriers ?)?(?P<index>\d+)")
_COPY_NAME = re.compile(r"Copy(Host|Device|Buffer|Image)\w*|Fill(Buffer|Image)")
_LAUNCH = re.compile(r"Launch|Memcpy|Memset|async_copy")
# `ts` is cut to whole microseconds, so an arrow can start this long after its call has ended.
_ROUNDING_NS = 2000


class Rocprof(Chrome):
    format = "rocprof"
    vendor = "AMD GPU"
    args = Chrome.args | {"begin_ns", "end_ns", "queue_id", "dev_id", "gpu_id", "size"}
    allows_unfinished = False

    def __init__(self, events: Events) -> None:
        super().__init__(events)
        used = {s.pid for s in events.signatures if s.phase == "X"}
        matches = (
            _GPU.fullmatch(name) for pid, name in events.process_names.items() if pid in used
        )
        self._gpus = sorted({gpu["index"] for gpu in matches if gpu})

    @classmethod
    def matches(cls, events: Events) -> bool:
        return not events.categories & {"cpu_op", "kernel"} and all(
            len(events.arg(name)) for name in ("begin_ns", "end_ns")
        )

    def header(self) -> Header:
        agents = _agents(mapping(self.events.metadata.get("otherData")), self._gpus)
        return replace(super().header(), device_properties=agents)

    def place(self, event: Signature) -> Placement:
        process = self.events.process_names.get(event.pid, "")
        name = without_descriptor(event.name)
        if process == COPY:
            return Placement(Role.WORK, stream_lane(COPY, "copy"), name, Kind.MEMORY)
        if gpu := _GPU.fullmatch(process):
            lane = stream_lane(gpu["index"], event.tid)
            if gpu["barriers"] or name in ("Marker", "<barrier packet>"):
                return Placement(Role.WAIT, lane, name)
            if "Unknown command type" in name:
                return Placement(Role.BOOKKEEPING, lane, name)
            kind = Kind.MEMORY if _COPY_NAME.fullmatch(name) else Kind.COMPUTE
            return Placement(Role.WORK, lane, name, kind)
        # HIP calls, HSA calls and ranges are drawn as three processes, but share their threads.
        role = Role.RUNTIME if "API" in process else Role.ANNOTATION
        return Placement(role, Lane("host", event.tid, f"thread {event.tid}"), name)

    def refine(self, draft: Draft) -> None:
        _link_flows(draft)
        _use_nanoseconds(draft)
        on_device = (draft.role == Role.WORK) | (draft.role == Role.WAIT)
        draft.move_to_lanes(np.flatnonzero(on_device), ("queue_id", "dev_id", "gpu_id"), self._lane)
        derive_arg(draft, "bytes", "size", np.flatnonzero(draft.kind == Kind.MEMORY), as_int)
        mark_range_steps(draft)

    def _lane(self, lane: Lane, queue: Any, *devices: Any) -> Lane:
        if lane.process != COPY:
            # A kernel's tid can be the thread that launched it.
            return lane if queue is None else stream_lane(lane.process, label(queue))
        named = [label(device) for device in devices if label(device) in self._gpus]
        candidates = named[:1] or self._gpus
        return stream_lane(candidates[0], "copy") if len(candidates) == 1 else lane


def _agents(other: dict[str, Any], used: list[str]) -> tuple[DeviceProperties, ...]:
    """The GPUs in the output of rocminfo, which rocprof appends with its spaces removed."""
    agents = [key.removesuffix("DeviceType") for key in other if other[key] == "GPU"]
    agents = [agent for agent in agents if re.fullmatch(r"Agent\d+\.", agent)]
    nodes = [label(other.get(f"{agent}Node")) for agent in agents]
    # Some versions number GPUs among all agents, CPUs included.
    numbers = nodes if set(used) <= set(nodes) else map(str, range(len(agents)))
    devices = []
    for number, agent in zip(numbers, agents, strict=True):
        name = label(other.get(f"{agent}MarketingName") or other.get(f"{agent}Name"))
        name = re.sub(r"(AMD|Instinct|Radeon)(?=\w)", r"\1 ", name)
        sm_count = as_int(other.get(f"{agent}ComputeUnit"))
        devices.append(DeviceProperties(number, name, sm_count=sm_count))
    return tuple(devices)


def _link_flows(draft: Draft) -> None:
    """Arrows are the only link from a call to its work, and are on the clock of `ts`."""
    sources, targets = draft.flow_sources, draft.flow_targets
    draft.set_flows(no_rows(), no_rows())
    start, timed = draft.start_ns, draft.duration_ns >= 0

    def bind(rows: Ints, key: Ints, ends: FlowEnds, reach: Ints) -> Ints:
        of_rows = key[draft.lane_id[rows]]
        slices = take(rows, as_of_join(of_rows, start[rows], key[ends.lane_id], ends.time_ns))
        return np.where(ends.time_ns <= take(reach, slices), slices, -1)

    lane = np.arange(len(draft.lanes.values))
    calls = np.flatnonzero((draft.role == Role.RUNTIME) & timed & draft.where_name(_LAUNCH.search))
    launch = bind(calls, lane, sources, start + draft.duration_ns + _ROUNDING_NS)
    work = np.flatnonzero(draft.role == Role.WORK)
    # An arrow's end does not always have the tid of its work.
    device = np.unique([lane.process for lane in draft.lanes.values], return_inverse=True)[1]
    on_lane, on_device = (bind(work, key, targets, start + _ROUNDING_NS) for key in (lane, device))
    target = np.where(on_lane >= 0, on_lane, on_device)
    link_launches(draft.correlation, target[target >= 0], launch[target >= 0])


def _use_nanoseconds(draft: Draft) -> None:
    """`ts` may count from another origin, so a row without the args is moved to theirs."""
    rows = np.arange(len(draft))
    begin, end = (draft.arg(name).ints(rows) for name in ("begin_ns", "end_ns"))
    exact = (begin >= 0) & (end >= 0) & (begin < MAX_NS) & (end < MAX_NS)
    has_ts = draft.start_ns != NO_TIME
    if (both := exact & has_ts & (begin > 0)).any():
        shift = median(begin[both] - draft.start_ns[both])
        draft.start_ns[has_ts & ~exact] += 0 if 0 <= shift < 1000 else shift
    draft.start_ns[exact], draft.duration_ns[exact] = begin[exact], (end - begin)[exact]
