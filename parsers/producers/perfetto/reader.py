"""A Perfetto trace's track events as host slices, instants and counters."""

import math
from collections import defaultdict
from itertools import islice

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, factorize, groups
from tracegraph.core.base.errors import NotATraceError, ReadError
from tracegraph.core.model.args import ArgColumn
from tracegraph.core.model.recording import Lane
from tracegraph.core.semantics.roles import Role
from tracegraph.parsers.build.draft import Draft, Header
from tracegraph.parsers.build.reader import TraceFile
from tracegraph.parsers.build.times import NO_TIME
from tracegraph.parsers.io.sqlite import Columns
from tracegraph.parsers.producers.perfetto import rocm
from tracegraph.parsers.producers.perfetto.packets import Packets
from tracegraph.parsers.producers.perfetto.sequences import BEGIN, COUNTER, END, Collector, Track

FORMAT = "perfetto"
_HEADER_PACKETS = 64
_MAX_TRACK_DEPTH = 32


def _collect(file: TraceFile, draft: Draft, limit: int | None = None) -> Collector:
    request = file.options.args
    collector = Collector(draft, lambda name: name in rocm.ARGS or name in request)
    packets = Packets(file.diagnostics, file.options.max_unpacked_bytes).read(file.stream)
    for packet in islice(packets, limit):
        collector.add(packet)
    if not collector.counts["event"] and not (limit and collector.has_sequences):
        raise _no_events(file, collector)
    return collector


def _no_events(file: TraceFile, collector: Collector) -> ReadError:
    is_damaged = any(warning.data_lost for warning in file.diagnostics.warnings())
    if not (collector.has_sequences or collector.tracks):
        error = ReadError if is_damaged and not file.source.discovered else NotATraceError
        return error("this protobuf is no whole Perfetto trace or xplane.")
    if is_damaged:
        return ReadError("this Perfetto trace is cut or damaged before its first track event.")
    return NotATraceError(
        "this Perfetto trace has no track events, and ftrace and samples are not read. "
        "Record with the track_event data source."
    )


def read_header(file: TraceFile) -> Header:
    draft = Draft(Header(FORMAT), file.diagnostics)
    _collect(file, draft, _HEADER_PACKETS)
    return draft.header


def read(file: TraceFile) -> list[Draft]:
    draft = Draft(Header(FORMAT), file.diagnostics)
    collector = _collect(file, draft)
    events, args = collector.finish()
    if not len(events["type"]):
        raise ReadError("none of its track events can be read: their sequences lack their start.")
    events["time"], draft.header.base_unix_ns = collector.clocks.convert(
        events["clock"], events["time"]
    )
    draft.event_counts = {f"{kind} packet": count for kind, count in collector.counts.items()}
    row = _add_rows(draft, collector, events)
    for name, column in args.items():
        draft.args[name] = column.moved(row).first_per_row()
    _add_counters(draft, collector, events, row)
    event, flow, ends = np.frombuffer(collector.flows, np.int64).reshape(-1, 3).T
    if any(map(rocm.table_of, draft.categories.values)):
        rocm.interpret(draft, row[event], flow, file.options)
    else:
        _add_flows(draft, row[event], flow, ends > 0)
    return [draft]


def _lane(tracks: dict[int, Track], uuid: int) -> Lane:
    track = above = tracks.get(uuid, Track())
    for _ in range(_MAX_TRACK_DEPTH):
        if above.pid is None and above.parent in tracks:
            above = tracks[above.parent]
    thread = f"track {uuid}" if uuid >= 0 else f"sequence {-1 - uuid}"
    return Lane(str(above.pid or 0), thread if track.tid is None else str(track.tid), track.name)


def _pairs(events: Columns, in_file_order: Bools) -> Ints:
    """Rows of a begin and its end. An end closes the latest open begin of its track."""
    type_, time, track = events["type"], events["time"], events["track"]
    edges = np.flatnonzero((type_ <= END) & (time != NO_TIME))
    as_written = in_file_order[track[edges]]
    stack = factorize(track[edges], np.where(as_written, events["run"][edges], 0))[0]
    order = np.argsort(np.where(as_written, 0, time[edges]), kind="stable")
    edges, stack = edges[order], stack[order]
    # Among the edges at one depth of a stack, a begin is followed by its own end.
    pairs = [np.empty((0, 2), np.int64)]
    for _, at in groups(stack):
        step = np.where(type_[edges[at]] == BEGIN, 1, -1)
        level = np.cumsum(step) + (step < 0)
        by_level = np.argsort(level, kind="stable")
        level, step, own = level[by_level], step[by_level], edges[at][by_level]
        closed = np.flatnonzero((step[:-1] > 0) & (step[1:] < 0) & (level[:-1] == level[1:]))
        pairs.append(np.column_stack([own[closed], own[closed + 1]]))
    return np.concatenate(pairs)


def _add_rows(draft: Draft, collector: Collector, events: Columns) -> Ints:
    """Returns each event's row. An end has the row of its begin."""
    type_, time = events["type"], events["time"]
    # ROCm's profilers write each end straight after its begin, even where slices overlap.
    in_file_order = np.zeros(len(collector.track_ids), bool)
    begins = np.flatnonzero(type_ == BEGIN)
    is_rocm = np.array([rocm.table_of(name) != "" for name in draft.categories.values] + [False])
    in_file_order[events["track"][begins[is_rocm[events["category"][begins]]]]] = True
    begin, end = _pairs(events, in_file_order).T
    duration = np.zeros(len(time), np.int64)
    duration[begin] = time[end] - time[begin]
    role = np.where(type_ == COUNTER, Role.COUNTER, Role.INSTANT)
    role[begin] = Role.OP
    is_row = np.ones(len(time), bool)
    is_row[end] = False
    is_lone = is_row & (role == Role.INSTANT) & (type_ <= END)
    draft.diagnostics.add("unfinished_slice", int((is_lone & (time != NO_TIME)).sum()))
    draft.diagnostics.add("invalid_event", int((time == NO_TIME).sum()))
    lanes = draft.lanes.ids(_lane(collector.tracks, uuid) for uuid in collector.track_ids.values)
    is_end = type_ == END
    draft.adopt(
        start_ns=time[is_row],
        duration_ns=duration[is_row],
        name_id=np.where(is_end, draft.names.id("(end)"), events["name"])[is_row],
        category_id=np.where(is_end, draft.categories.id(""), events["category"])[is_row],
        lane_id=lanes[events["track"][is_row]],
        role=role[is_row],
    )
    row: Ints = np.cumsum(is_row) - 1
    row[end] = row[begin]
    return row


def _add_counters(draft: Draft, collector: Collector, events: Columns, row: Ints) -> None:
    counters = np.flatnonzero(events["type"] == COUNTER)
    totals: dict[int, float] = defaultdict(int)
    uuids, names, readings = collector.track_ids.values, [], []
    for id_, value in zip(
        events["track"][counters].tolist(), collector.counter_values, strict=True
    ):
        track = collector.tracks.get(uuids[id_], Track())
        totals[id_] = value * track.multiplier + (totals[id_] if track.is_incremental else 0)
        names.append(track.name or "counter")
        readings.append(
            {track.unit or "value": totals[id_]} if math.isfinite(totals[id_]) else None
        )
    draft.name_id[row[counters]] = draft.names.ids(names)
    draft.args["counter_values"] = ArgColumn.of("counter_values", row[counters], readings)


def _add_flows(draft: Draft, rows: Ints, flow: Ints, ends: Bools) -> None:
    """An arrow from each slice of a flow to the next one."""
    timed = draft.start_ns[rows] != NO_TIME
    order = np.flatnonzero(timed)[np.lexsort((draft.start_ns[rows[timed]], flow[timed]))]
    rows, flow, ends = rows[order], flow[order], ends[order]
    step = np.flatnonzero((flow[:-1] == flow[1:]) & ~ends[:-1])
    draft.set_flows(rows[step], rows[step + 1])
