"""What rocprofv3's records mean, whichever output they come from."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

import numpy as np

from tracegraph.core.base.arrays import (
    Bools,
    Ints,
    distinct_count,
    factorize,
    groups,
    no_rows,
    take,
)
from tracegraph.core.base.nesting import climb
from tracegraph.core.model.args import ArgRequest
from tracegraph.core.model.recording import Lane
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.copies import Direction, direction_of
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import PROCESS_RANK, Draft
from tracegraph.parsers.build.edits import (
    allocation_of,
    mark_allocations,
    mark_range_steps,
    set_coded,
    stream_lane,
    without_descriptor,
)
from tracegraph.parsers.build.ranges import NCCL_CALL, read_labels
from tracegraph.parsers.build.tables import add_slices, lane_ids, name_ids, set_ints
from tracegraph.parsers.io.options import ReadOptions, Split
from tracegraph.parsers.io.sqlite import ABSENT, Columns
from tracegraph.parsers.producers.rocprofv3.records import (
    ALLOCATIONS,
    CALLS,
    COPIES,
    KERNELS,
    SIZES,
    VENDOR,
    Process,
    gpus_of,
)

# By their categories: HIP_RUNTIME_API, or in Perfetto's files hip_api and rocm_hip_api.
is_hip, is_hsa, is_marker, is_rccl = (
    re.compile(rf"(?i)(rocm_)?{name}(_|$)").match for name in ("hip", "hsa", "marker", "rccl")
)
_MAX_CORRELATION = 2**48


def interpret(draft: Draft, processes: Sequence[Process], options: ReadOptions) -> None:
    """Turn the processes' records into the draft's rows."""
    working = [p for p in processes if p.has(KERNELS) or p.has(COPIES)]
    has_hosts = len({process.host for process in working}) > 1
    is_split = len(working) > 1 and options.split == Split.ALWAYS
    builders = [
        _Builder(
            draft,
            process,
            device_prefix=f"{process.host} " if has_hosts and not is_split else "",
            stream_suffix=f" (pid {process.pid})" if len(working) > 1 and not is_split else "",
        )
        for process in processes
    ]
    for number, builder in enumerate(builders):
        builder.build(options.args)
        # Each process counts its own ids.
        rows = builder.rows[draft.correlation[builder.rows] >= 0]
        draft.correlation[rows] = draft.correlation[rows] * len(builders) + number
    mark_range_steps(draft)
    draft.header = replace(draft.header, vendor=VENDOR, device_properties=gpus_of(processes))
    draft.link, draft.depends_on_split = _launch_from_hip, len(working) > 1
    if is_split:
        ranked = sorted((b for b in builders if b.devices), key=_Builder.order)
        rank = np.full(len(draft), ABSENT)
        for number, builder in enumerate(ranked):
            rank[builder.rows] = rank[builder.process.other_rows] = number
        set_ints(draft, PROCESS_RANK, np.arange(len(draft)), rank)


class _Builder:
    """The rows of one process."""

    def __init__(
        self, draft: Draft, process: Process, *, device_prefix: str, stream_suffix: str
    ) -> None:
        self.draft, self.process = draft, process
        self._device_prefix, self._stream_suffix = device_prefix, stream_suffix
        self.rows = no_rows()
        self.devices: set[str] = set()

    def order(self) -> tuple[str, tuple[int, str], int]:
        return self.process.host, min((len(d), d) for d in self.devices), self.process.pid

    def build(self, request: ArgRequest) -> None:
        self._calls(self._take(CALLS))
        self._kernels(self._take(KERNELS), request)
        self._copies(self._take(COPIES))
        self._allocations(self._take(ALLOCATIONS))

    def _take(self, table: str) -> Columns:
        """A table's records, each with its `row`."""
        draft, columns = self.draft, self.process.take(table)
        if "row" not in columns:
            lane = lane_ids(draft, self._host_lane, columns.get("thread", columns["name"] * 0))
            rows = add_slices(
                draft, table, columns["start"], columns["end"], columns["name"], lane, Role.OP
            )
            draft.category_id[rows] = columns.get("category", draft.categories.id(table))
            columns["row"] = rows
        if (ids := columns.get("correlation")) is not None:
            # Ids count from 1.
            draft.correlation[columns["row"]] = np.where(
                (ids > 0) & (ids < _MAX_CORRELATION), ids, -1
            )
        self.rows = np.append(self.rows, columns["row"])
        return columns

    def _host_lane(self, thread: int) -> Lane:
        process, thread = self.process, self.process.pid if thread == ABSENT else thread
        return Lane(str(process.pid), str(thread), process.thread_names.get(thread, ""))

    def _device_lane(self, agent: int, stream: int, queue: int) -> Lane:
        device = self._device_prefix + self.process.device(agent)
        self.devices.add(device)
        if stream != ABSENT:
            return stream_lane(device, f"{stream}{self._stream_suffix}")
        name = ("copy" if queue == ABSENT else f"queue {queue}") + self._stream_suffix
        return Lane(device, name, name, device)

    def _calls(self, calls: Columns) -> None:
        draft, rows = self.draft, calls["row"]
        marks, library = (_in_category(draft, rows, test) for test in (is_marker, is_rccl))
        role = np.where(marks, Role.ANNOTATION, np.where(library, Role.OP, Role.RUNTIME))
        draft.role[rows] = np.where(marks & (draft.duration_ns[rows] == 0), Role.INSTANT, role)
        # Work takes the id of the range around it when no call is traced, yet that is no launch.
        draft.correlation[rows[marks | library]] = -1
        read_labels(draft, rows[marks])
        rows, names = rows[library], draft.names.values
        set_coded(
            draft,
            "collective_name",
            rows,
            lambda name: (match := NCCL_CALL.fullmatch(names[name])) and match[1],
            draft.name_id[rows],
        )

    def _kernels(self, kernels: Columns, request: ArgRequest) -> None:
        draft, rows = self.draft, kernels["row"]
        agent, stream, queue = (kernels[name] for name in ("agent", "stream", "queue"))
        draft.role[rows], draft.kind[rows] = Role.WORK, Kind.COMPUTE
        names, ids = draft.names.values, draft.name_id[rows]
        draft.name_id[rows] = name_ids(draft, lambda id_: without_descriptor(names[id_]), ids)
        # Stream 0 is the default stream, but also stands for any that the profiler did not see.
        is_mixed = distinct_count(factorize(agent, stream)[0], queue) > 1
        stream = np.where((stream == 0) & is_mixed, ABSENT, stream)
        draft.lane_id[rows] = lane_ids(
            draft, self._device_lane, agent, stream, np.maximum(queue, 0)
        )
        for name, column in (("shared_memory",) * 2, ("registers_per_thread", "registers")):
            if name in request:
                set_ints(draft, name, rows, kernels[column])
        if "grid" in request or "block" in request:
            sizes = np.column_stack([kernels[name] for name in SIZES])
            known = (sizes > 0).all(axis=1)
            items, block = sizes[known, :3], sizes[known, 3:]
            # The file's grid counts work-items, where ours counts blocks.
            for name, values in (("grid", -(-items // block)), ("block", block)):
                set_coded(draft, name, rows[known], lambda *size: size, *values.T)

    def _copies(self, copies: Columns) -> None:
        draft, rows = self.draft, copies["row"]
        direction = np.zeros(len(rows), np.uint8)
        for name, at in groups(draft.name_id[rows]):
            direction[at] = direction_of(draft.names.values[name])
        source, target = copies["source"], copies["target"]
        between = (direction == Direction.DtoD) & (source != target)
        direction[between & (source != ABSENT) & (target != ABSENT)] = Direction.PtoP
        agent = np.where(direction == Direction.DtoH, source, target)
        work = direction != Direction.HtoH
        no_queue = np.full(int(work.sum()), ABSENT)
        lane = lane_ids(draft, self._device_lane, agent[work], copies["stream"][work], no_queue)
        draft.lane_id[rows[work]], draft.copy_direction[rows[work]] = lane, direction[work]
        draft.role[rows[work]], draft.kind[rows[work]] = Role.WORK, Kind.MEMORY
        # A copy within the host's memory is done by no device, and by no thread's call.
        on_host = Lane(str(self.process.pid), "host copies", "host copies")
        draft.lane_id[rows[~work]] = draft.lanes.id(on_host)
        draft.correlation[rows[~work]] = -1
        set_ints(draft, "bytes", rows, copies["bytes"])

    def _allocations(self, events: Columns) -> None:
        """The driver's. A free has only its address."""
        draft, rows, is_free = self.draft, events["row"], events["is_free"] > 0
        if not rows.size:
            return
        made = allocation_of(events["address"], draft.start_ns[rows], is_free)
        size, agent = (np.where(made >= 0, events[n][made], events[n]) for n in ("bytes", "agent"))
        mark_allocations(draft, rows, size, is_free)
        set_ints(draft, "addr", rows, events["address"])
        set_coded(draft, "allocator", rows, self._allocator, agent)

    def _allocator(self, agent: int) -> str | None:
        if agent == ABSENT:
            return None
        device, known = self.process.device(agent), self.process.agents.get(agent)
        # Without a list of agents, only work shows that one is a GPU.
        if known is None and self._device_prefix + device not in self.devices:
            return f"agent {device}{self._stream_suffix}"
        return ("cpu" if known and not known.is_gpu else f"hip:{device}") + self._stream_suffix


def _in_category(of: Draft | Trace, rows: Ints, test: Callable[[str], object]) -> Bools:
    names = of.categories if isinstance(of, Trace) else of.categories.values
    return np.array([bool(test(name)) for name in names], bool)[of.category_id[rows]]


def _launch_from_hip(trace: Trace) -> Trace:
    """With HSA traced, work has the id of the innermost call. Its launch is the HIP call around."""
    work = trace.rows(Role.WORK)
    work = work[trace.launch[work] >= 0]
    work = work[_in_category(trace, trace.launch[work], is_hsa)]
    if not work.size:
        return trace
    in_hip = _in_category(trace, np.arange(len(trace)), is_hip)
    id_ = take(trace.correlation, climb(trace.parent, trace.launch[work], in_hip))
    correlation = trace.correlation.copy()
    correlation[work[id_ >= 0]] = id_[id_ >= 0]
    return trace.updated(correlation=correlation)
