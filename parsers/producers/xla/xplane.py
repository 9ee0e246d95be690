"""XLA's own format, .xplane.pb: a plane for the host and for each device, with lines of events."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import INT_MIN, Growing, Ints, lookup, take
from tracegraph.core.base.errors import ReadError
from tracegraph.core.model.args import ArgColumn, ArgJoiner, as_int
from tracegraph.core.model.recording import Lane
from tracegraph.core.semantics.accelerators import DeviceProperties
from tracegraph.core.semantics.frameworks import XLA
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft, Header
from tracegraph.parsers.build.reader import TraceFile
from tracegraph.parsers.build.tables import UNNAMED
from tracegraph.parsers.build.times import MAX_NS, NO_TIME
from tracegraph.parsers.build.values import label, non_negative
from tracegraph.parsers.io.flat_messages import MessageColumns
from tracegraph.parsers.io.messages import text
from tracegraph.parsers.producers.xla import planes, rules
from tracegraph.parsers.producers.xla.planes import Plane, Space
from tracegraph.parsers.producers.xla.stats import Stats, stats_of

FORMAT = "xplane"
BATCH_EVENTS = 1 << 14
_VENDORS = {"amd": "AMD GPU", "nvidia": "NVIDIA GPU"}
_PEAKS = {"tflops": "peak_teraflops_per_second", "gbs": "peak_hbm_bw_gigabytes_per_second"}
_COLUMNS: dict[str, Any] = {
    "start_ns": np.int64,
    "duration_ns": np.int64,
    "name_id": np.int32,
    "line": np.int32,
}


class _Reader:
    def __init__(self, file: TraceFile) -> None:
        self.space = Space(file.stream, file.diagnostics)
        metadata = {"hostnames": self.space.hostnames, "device_peaks": {}}
        self.draft = Draft(Header(FORMAT, framework=XLA, metadata=metadata), file.diagnostics)
        self._properties: dict[str, DeviceProperties] = {}
        self._request, self._diagnostics = file.options.args, file.diagnostics
        self._columns = {name: Growing(dtype) for name, dtype in _COLUMNS.items()}
        self._args: dict[str, ArgJoiner] = {}
        self._counts: Counter[str] = Counter()
        self._devices: list[rules.Device] = []
        self._lines: list[tuple[Role, int]] = []  # the role and lane of each line's events

    def stats(self, plane: Plane) -> Stats:
        """Also notes the plane's own stats."""
        names = plane.table(planes.STAT_METADATA, self._diagnostics)
        stats = Stats(names, lambda n: n in rules.ARGS or n in self._request, self._diagnostics)
        own = stats.by_name(plane.pieces[planes.STAT])
        self._note(rules.Device.of(plane.name, ()), own)
        return stats

    def _note(self, device: rules.Device | None, stats: dict[str | None, Any]) -> None:
        """Put into the header what a plane says of the recording and of its device."""
        header = self.draft.header
        if 0 < (began := as_int(stats.get("profile_start_time")) or 0) < MAX_NS:
            header.base_unix_ns = header.base_unix_ns or began
        if device is None:
            return
        vendor = _VENDORS.get(label(stats.get("device_vendor")).lower())
        header.vendor = "TPU" if device.type == "TPU" else vendor or header.vendor
        major, minor, cores, memory = (
            non_negative(stats.get(name))
            for name in ("compute_cap_major", "compute_cap_minor", "core_count", "memory_size")
        )
        name = label(stats.get("device_type_string") or stats.get("gpu_device_name"))
        if name or major:
            capability = f"{major}.{minor or 0}" if major else None
            sizes = cores or None, memory or None
            self._properties[device.name] = DeviceProperties(device.name, name, capability, *sizes)
            header.device_properties = tuple(self._properties.values())
        rates = {key: stats.get(stat) for key, stat in _PEAKS.items()}
        if peaks := {k: v for k, v in rates.items() if isinstance(v, int | float) and 1 <= v < 1e9}:
            header.metadata["device_peaks"][device.name] = peaks

    def add(self, plane: Plane) -> None:
        stats, table = self.stats(plane), plane.table(planes.EVENT_METADATA, self._diagnostics)
        ids = np.array(sorted(table), np.int64)
        metadata = [table[id_] for id_ in ids.tolist()]
        # On a TPU `name` is the whole HLO instruction, and in TensorFlow it is the graph's node.
        names = [text(entry.display_name or entry.name) for entry in metadata]
        self._diagnostics.add("invalid_utf8", sum("\ufffd" in name for name in names), plane.offset)
        name_id, unnamed = self.draft.names.ids(names), self.draft.names.id(UNNAMED)
        inherited = dict(stats.columns(stats_of(metadata)))
        lines: list[tuple[int, str]] = []
        for pieces, line, base_ns in self._batches(plane, lines):
            events = planes.EVENT.parse(pieces)
            kept = self._usable(events, plane)
            entry = lookup(ids, events.column("metadata_id")[kept])
            self._diagnostics.add(
                "inconsistent_record", int((entry < 0).sum()), plane.offset, "an event has no name"
            )
            own = dict(stats.columns(events.fields["stats"]))
            if len(kept) < events.size:
                new_row = lookup(kept, np.arange(events.size))
                own = {name: column.moved(new_row) for name, column in own.items()}
            self._add_args(own, inherited, entry)
            start, duration = (column[kept] for column in _times(events, base_ns))
            values = start, duration, take(name_id, entry, unnamed), len(self._lines) + line[kept]
            for column, added in zip(self._columns.values(), values, strict=True):
                column.extend(added)
        device = rules.Device.of(plane.name, {name for _, name in lines})
        self._devices += [device] if device else []
        for id_, name in lines:
            # Lines with one id are one timeline, whatever their names.
            role, lane = (
                device.place(name) if device else (Role.OP, Lane(plane.name, str(id_), name))
            )
            self._lines.append((role, self.draft.lanes.id(lane)))

    def _batches(
        self, plane: Plane, lines: list[tuple[int, str]]
    ) -> Iterator[tuple[list[bytes], Ints, Ints]]:
        """Events, each with its line's place in `lines`, which this fills, and that line's time."""
        pieces: list[bytes] = []
        runs: list[tuple[int, int, int]] = []
        names: dict[int, str] = {}

        def batch() -> tuple[list[bytes], Ints, Ints]:
            count, line, base_ns = np.array(runs, np.int64).T
            return pieces, np.repeat(line, count), np.repeat(base_ns, count)

        is_host = rules.Device.of(plane.name, ()) is None
        for line in plane.lines(self._diagnostics):
            if line.events:
                name = text(line.name or line.display_name) or str(line.id)
                lines.append((line.id, names.setdefault(line.id, name) if is_host else name))
                self._counts[plane.name] += len(line.events)
            for start in range(0, len(line.events), BATCH_EVENTS):
                added = line.events[start : start + BATCH_EVENTS]
                pieces += added
                runs.append((len(added), len(lines) - 1, line.timestamp_ns))
                if len(pieces) >= BATCH_EVENTS:
                    yield batch()
                    pieces, runs = [], []
        if pieces:
            yield batch()

    def _usable(self, events: MessageColumns, plane: Plane) -> Ints:
        """The positions of the events that have a place in time."""
        is_timeless = events.column("offset_ps", INT_MIN) == INT_MIN
        is_odd, is_total = np.zeros((2, events.size), bool)
        is_odd[events.with_unknown] = is_total[events.fields["num_occurrences"].message] = True
        is_lost = is_odd & is_timeless
        is_lost[events.damaged] = True
        for code, which, detail in (
            ("dropped_event", is_lost, ""),
            ("unknown_record", is_total & ~is_lost, "a total without a time"),
            ("unknown_record", is_odd & ~is_total & ~is_lost, "in an event"),
        ):
            self._diagnostics.add(code, int(which.sum()), plane.offset, detail)
        return np.flatnonzero(~is_lost & ~(is_total & is_timeless))

    def _add_args(
        self, own: dict[str, ArgColumn], inherited: dict[str, ArgColumn], entry: Ints
    ) -> None:
        """An event's stats are its own, and those of its metadata that it lacks."""
        parts = defaultdict(list, {name: [column] for name, column in own.items()})
        for name, column in inherited.items():
            place = lookup(column.rows, entry)
            if name in own:
                place[own[name].rows] = -1
            rows = np.flatnonzero(place >= 0)
            parts[name].append(_compact(replace(column, rows=rows, data=column.data[place[rows]])))
        for name, columns in parts.items():
            for column in filter(len, columns):
                joiner = self._args.setdefault(name, ArgJoiner(column.key))
                joiner.add(column, len(self._columns["line"]))

    def finish(self) -> Draft:
        draft, columns = self.draft, {name: c.take() for name, c in self._columns.items()}
        line = columns.pop("line")
        if not line.size:
            raise _no_events(draft)
        role, lane = np.array(self._lines, np.int32).T
        draft.adopt(
            **columns,
            category_id=np.full(len(line), draft.categories.id(""), np.int32),
            lane_id=lane[line],
            role=role.astype(np.uint8)[line],
        )
        on_host = draft.role == Role.OP
        draft.role[on_host & draft.where_name(rules.is_python_frame)] = Role.PYTHON
        draft.kind[draft.role == Role.WORK] = Kind.COMPUTE
        draft.args = {name: self._args.pop(name).finish() for name in sorted(self._args)}
        draft.event_counts = dict(self._counts)
        vendor = draft.header.vendor or rules.vendor_of(self._devices, draft.arg("kernel_details"))
        draft.header = replace(draft.header, vendor=vendor, work_nests=vendor == "TPU")
        is_mark = on_host & (draft.duration_ns == 0)
        is_mark[draft.arg("correlation_id").rows] = False
        draft.role[is_mark] = Role.INSTANT
        rules.refine(draft)
        return draft


def _compact(column: ArgColumn) -> ArgColumn:
    """Without the values that no row has, which every batch would otherwise intern again."""
    if column.table is None:
        return column
    used, data = np.unique(column.data, return_inverse=True)
    return replace(column, data=data, table=tuple(column.table[code] for code in used.tolist()))


def _times(events: MessageColumns, base_ns: Ints) -> tuple[Ints, Ints]:
    """Start and end are rounded, not the duration, so that neighbours do not come to overlap."""
    offset_ps, duration_ps = events.column("offset_ps"), events.column("duration_ps")
    # In parts, since a sum of picoseconds can overflow.
    (whole, rest), (length, more) = np.divmod(offset_ps, 1000), np.divmod(duration_ps, 1000)
    rounded = (rest + 500) // 1000
    duration = np.where(duration_ps < 0, -1, length + (rest + more + 500) // 1000 - rounded)
    is_timed = (base_ns > -MAX_NS // 2) & (base_ns < MAX_NS // 4 * 3)
    return np.where(is_timed, base_ns + whole + rounded, NO_TIME), duration


def _no_events(draft: Draft) -> ReadError:
    if lost := [warning for warning in draft.diagnostics.warnings() if warning.data_lost]:
        return ReadError(f"no plane of this xplane has whole events: {lost[0].message}.")
    return ReadError("this xplane holds no events. Was the profiler ever active?")


def read_header(file: TraceFile) -> Header:
    """The facts lie among the planes, so all of them are unpacked, but no event is parsed."""
    reader = _Reader(file)
    for plane in reader.space.planes():
        reader.stats(plane)
    return reader.draft.header


def read(file: TraceFile) -> list[Draft]:
    reader = _Reader(file)
    for plane in reader.space.planes():
        reader.add(plane)
        plane.pieces.clear()
    return [reader.finish()]
