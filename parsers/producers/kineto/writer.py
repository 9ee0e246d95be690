"""Write traces as one valid Chrome trace, in Kineto's dialect, for Perfetto."""

import json
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any, BinaryIO

import numpy as np
from numpy.typing import NDArray

from tracegraph.core.analyses.critical_path import merged_segments
from tracegraph.core.base.arrays import Ints, lookup, no_rows
from tracegraph.core.base.text import harmless_json
from tracegraph.core.base.units import exact_micros
from tracegraph.core.derived.profiler_cost import RECORD_KEY
from tracegraph.core.derived.selection import Scope
from tracegraph.core.model.args import MODEL_ARGS, ArgRequest
from tracegraph.core.model.recording import TRACE_CLOCK, Lane
from tracegraph.core.model.trace import Trace
from tracegraph.core.replay.graph.paths import StepGraph
from tracegraph.core.semantics.accelerators import DeviceProperties
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.core.tables import export
from tracegraph.core.tables.tracks import counter_tracks
from tracegraph.parsers.producers.kineto import overlaps
from tracegraph.parsers.producers.kineto.dialect import (
    EXPORTED_STEP,
    ROLES,
    SOURCE_COVERAGE,
    SOURCE_WARNINGS,
)

# For rows whose own category would not be read back as their role.
CATEGORIES = {
    Role.ANNOTATION: "user_annotation",
    Role.PYTHON: "python_function",
    Role.OP: "cpu_op",
    Role.RUNTIME: "cuda_runtime",
    Role.WORK: "kernel",
    Role.WAIT: "cuda_sync",
    Role.DEVICE_ANNOTATION: "gpu_user_annotation",
    Role.COUNTER_RANGE: "cuda_profiler_range",
}
# These are written from the model, so that they hold for every producer.
_OWN_ARGS = MODEL_ARGS | {"correlation", "device", "stream", EXPORTED_STEP, overlaps.HOME_THREAD}


def _category(category: str, role: int, kind: int) -> str:
    runtime = role == Role.RUNTIME and category.endswith(("_runtime", "_driver"))
    if kind == Kind.MEMORY and "mem" not in category.lower() and not category.startswith("mtia"):
        return "gpu_memcpy"
    if runtime or category.startswith("mtia") or ROLES.get(category.lower()) == role:
        return category
    return CATEGORIES.get(Role(role), category)


def header(
    trace: Trace | None, world_size: int | None, base_unix_ns: int | None, warnings: Any
) -> dict[str, Any]:
    """The top-level keys. `trace` is given when it is the only one."""
    keys: dict[str, Any] = {"schemaVersion": 1, "displayTimeUnit": "ms"}
    if base_unix_ns is not None:
        keys["baseTimeNanoseconds"] = base_unix_ns
    if trace is not None and trace.rank is not None:
        info = {"backend": trace.backend, "rank": trace.rank, "world_size": trace.world_size}
        keys["distributedInfo"] = {key: value for key, value in info.items() if value is not None}
    elif world_size is not None:  # by which a rank that is missing from a merged file shows
        keys["distributedInfo"] = {"world_size": world_size}
    if trace is not None and RECORD_KEY in trace.metadata:
        keys[RECORD_KEY] = trace.metadata[RECORD_KEY]
    return keys | ({SOURCE_WARNINGS: warnings} if warnings else {})


def _device_entry(device: DeviceProperties) -> dict[str, Any]:
    major, _, minor = (device.capability or "").partition(".")
    entry = {
        "id": int(device.device) if device.device.isdecimal() else device.device,
        "name": device.name,
        "totalGlobalMem": device.memory_bytes,
        "numSms": device.sm_count,
    }
    return entry | ({"computeMajor": int(major), "computeMinor": int(minor)} if minor else {})


def _zipped(*columns: NDArray[Any]) -> Iterator[tuple[Any, ...]]:
    """The columns' rows, as Python numbers."""
    return zip(*(column.tolist() for column in columns), strict=True)


@dataclass
class ChromeWriter:
    file: BinaryIO
    args: ArgRequest
    python_frames: bool
    counters: bool
    critical_path: bool

    def __post_init__(self) -> None:
        self._next_id = 1  # for processes, threads and flows alike
        self._separator = "\n"
        self._homes: dict[int, str] = {}
        self._properties: list[dict[str, Any]] = []
        self._lacks_timing = False

    def _ids(self, count: int = 1) -> int:
        self._next_id += count
        return self._next_id - count

    def _write(self, events: Iterable[str]) -> None:
        if text := ",\n".join(events):
            self.file.write(harmless_json(self._separator + text).encode())
            self._separator = ",\n"

    def begin(self, keys: dict[str, Any]) -> None:
        self.file.write(f'{harmless_json(json.dumps(keys))[:-1]}, "traceEvents": ['.encode())

    def end(self) -> None:
        keys: dict[str, Any] = {"deviceProperties": self._properties}
        if self._lacks_timing:
            keys[SOURCE_COVERAGE] = "partial"
        self.file.write(f"\n], {harmless_json(json.dumps(keys))[1:]}\n".encode())

    def _name(self, what: str, pid: int, tid: int, name: str) -> None:
        event = {"ph": "M", "name": f"{what}_name", "pid": pid, "tid": tid, "args": {"name": name}}
        self._write([json.dumps(event)])

    def _places(
        self, trace: Trace, rows: Ints, label: str
    ) -> tuple[dict[int, str], Ints, dict[int, str]]:
        """Each track's pid and tid as text, each row's track, and the arg of each moved host row."""
        level = overlaps.levels(trace, rows)
        width = int(level.max()) + 1
        track = trace.lane_id.astype(np.int64) * width + level
        places, tids = {}, {}
        pids: dict[str, int] = {}
        for number in np.unique(track[rows]).tolist():
            lane = trace.lanes[number // width]
            process = f"host {lane.process}" if lane.device is None else f"device {_device(lane)}"
            if process not in pids:
                pids[process] = self._ids()
                self._name("process", pids[process], 0, label + process)
            tids[number] = tid = self._ids()
            self._name("thread", pids[process], tid, overlaps.track_name(lane, number % width))
            places[number] = f'"pid":{pids[process]},"tid":{tid}'
        moved = np.flatnonzero((level > 0) & trace.on_host)
        homes = _zipped(moved, (track - level)[moved])
        return places, track, {row: f'"{overlaps.HOME_THREAD}":{tids[at]}' for row, at in homes}

    def _args(self, scope: Scope, rows: Ints, rank: int | None) -> list[list[str]]:
        trace, steps = scope.trace, scope.steps
        members: list[list[str]] = [[] if rank is None else [f'"rank":{rank}'] for _ in rows]
        # Steps that no range spans are inferred again when the export is read.
        marked = no_rows() if steps.source and steps.source.is_inferred else steps.spanning_rows
        for at, index in zip(lookup(rows, marked).tolist(), steps.index.tolist(), strict=False):
            if at >= 0 and index >= 0:
                members[at].append(f'"{EXPORTED_STEP}":{index}')
        for at in np.flatnonzero(trace.correlation[rows] >= 0).tolist():
            members[at].append(f'"correlation":{trace.correlation[rows[at]]}')
        where = [
            f'"device":{_id(_device(lane))},"stream":{_id(lane.thread)}' for lane in trace.lanes
        ]
        on_device = np.flatnonzero(~trace.on_host[rows])
        for at, lane in _zipped(on_device, trace.lane_id[rows[on_device]]):
            members[at].append(where[lane])
        for name, column in trace.args.items():
            is_replaced = name in _OWN_ARGS or (rank is not None and column.key == "rank")
            if name in self.args and not is_replaced:
                key, place = json.dumps(column.key), lookup(column.rows, rows)
                having, table = np.flatnonzero(place >= 0), column.table
                for at, code in _zipped(having, column.data[place[having]]):
                    members[at].append(f"{key}:{code if table is None else table[code]}")
        return members

    def _events(
        self, scope: Scope, rows: Ints, start: Ints, where: list[str], rank: int | None
    ) -> Iterator[str]:
        trace = scope.trace
        heads: dict[tuple[int, ...], str] = {}
        columns = (trace.name_id, trace.category_id, trace.role, trace.kind)
        keys = _zipped(*(column[rows] for column in columns))
        each = _zipped(rows, start, trace.duration_ns[rows])
        members = self._args(scope, rows, rank)
        for (row, time, duration), key, place, args in zip(each, keys, where, members, strict=True):
            name, category, role, kind = key
            if key not in heads:
                phase = "X" if role < Role.BOOKKEEPING else "C" if role == Role.COUNTER else "i"
                head = {"ph": phase, "cat": _category(trace.categories[category], role, kind)}
                head["name"] = trace.names[name]
                heads[key] = json.dumps(head, separators=(",", ":"))[:-1]
            extent = f'"dur":{exact_micros(duration)}' if role < Role.BOOKKEEPING else '"s":"t"'
            args += [self._homes[row]] if row in self._homes else []
            body = "{" + ",".join(args) + "}"
            if role == Role.COUNTER:
                body = json.dumps(trace.arg("counter_values").get(row) or {})
            yield f'{heads[key]},{place},"ts":{exact_micros(time)},{extent},"args":{body}}}'

    def add(self, scope: Scope, shift_ns: int, label: str, rank: int | None) -> None:
        """One trace, with its time 0 at `shift_ns`. In a merged file, `rank` marks its events."""
        trace, rows = scope.trace, export.chosen_rows(scope, self.python_frames)
        self._properties = self._properties or list(map(_device_entry, trace.device_properties))
        self._lacks_timing |= trace.declares_missing_work
        places, track, self._homes = self._places(trace, rows, label)
        start = trace.start_ns + shift_ns
        for device in trace.devices:
            if device.clock != TRACE_CLOCK:  # it has no place on the host's axis but the start
                start[device.rows] -= trace.start_ns[device.rows[0]]
        for chunk in export.chunks(rows):
            where = [places[number] for number in track[chunk].tolist()]
            self._write(self._events(scope, chunk, start[chunk], where, rank))

        launched = rows[(trace.role[rows] == Role.WORK) & (trace.launch[rows] >= 0)]
        source = np.append(trace.launch[launched], trace.flow_source)
        target = np.append(launched, trace.flow_target)
        category = np.append(np.full(len(launched), -1), trace.flow_category_id)
        names = [json.dumps(name or "flow") for name in (*trace.categories, "ac2g")]
        drawn = np.flatnonzero((lookup(rows, source) >= 0) & (lookup(rows, target) >= 0))
        for chunk in export.chunks(drawn):
            first = self._ids(len(chunk))
            for phase, ends in (('"s"', source[chunk]), ('"f","bp":"e"', target[chunk])):
                values = _zipped(category[chunk], track[ends], start[ends])
                self._write(
                    f'{{"ph":{phase},"id":{first + i},"cat":{names[c]},"name":{names[c]},'
                    f'{places[t]},"ts":{exact_micros(time)}}}'
                    for i, (c, t, time) in enumerate(values)
                )
        if self.counters or self.critical_path:
            self._derived(scope, shift_ns, label)

    def _derived(self, scope: Scope, shift_ns: int, label: str) -> None:
        pid = self._ids()
        self._name("process", pid, 0, f"{label}tracegraph")
        place = f'"pid":{pid},"tid":{pid}'
        for name, unit, time, value in counter_tracks(scope) if self.counters else ():
            head = f'{{"ph":"C","name":{json.dumps(name)},{place},"ts":'
            for chunk in export.chunks(np.arange(len(time))):
                points = _zipped(time[chunk] + shift_ns, value[chunk])
                self._write(f'{head}{exact_micros(t)},"args":{{"{unit}":{v}}}}}' for t, v in points)
        if self.critical_path:
            self._name("thread", pid, pid, "critical path")
            model = StepGraph.of(scope)
            path = model.recorded_path(scope.chosen)
            # The category is that of a profiler's own rows, so no analysis takes these for work.
            self._write(
                f'{{"ph":"X","cat":"Trace","name":{json.dumps(s.name)},{place},'
                f'"ts":{exact_micros(s.start_ns + shift_ns)},"dur":{exact_micros(s.duration_ns)},'
                f'"args":{{"cause":"{s.cause}"}}}}'
                for s in merged_segments(model.names, path)
            )


def _device(lane: Lane) -> str:
    return f"{lane.device}" + ("" if lane.clock == TRACE_CLOCK else f" ({lane.clock})")


def _id(text: str) -> str:
    is_number = text.isascii() and text.isdecimal() and (text == "0" or text[0] != "0")
    return text if is_number else json.dumps(text)
