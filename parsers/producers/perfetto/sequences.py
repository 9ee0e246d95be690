"""Follow each writer's sequence of packets, and collect its track events as columns."""

import math
from array import array
from collections import Counter, defaultdict
from collections.abc import Callable
from dataclasses import dataclass, field
from itertools import count
from typing import Any, NamedTuple

import numpy as np

from tracegraph.core.base.symbols import Symbols
from tracegraph.core.model.args import ArgColumn, ArgJoiner
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.tables import UNNAMED
from tracegraph.parsers.build.times import MAX_NS
from tracegraph.parsers.chrome.columns import snake_case
from tracegraph.parsers.io.messages import text
from tracegraph.parsers.io.sqlite import Columns
from tracegraph.parsers.producers.perfetto import clocks
from tracegraph.parsers.producers.perfetto.clocks import Clocks, SequenceClock

BEGIN, END, INSTANT, COUNTER = 1, 2, 3, 4  # an event's type
_CLEARS_STATE, _NEEDS_STATE = 1, 2  # a packet's flags
# Chrome still writes some events with the phases of its JSON.
_PHASES = {ord("B"): BEGIN, ord("X"): BEGIN, ord("E"): END}
_COLUMNS = ("type", "track", "clock", "time", "name", "category", "run")
_ARG_BATCH = 1 << 14


class Track(NamedTuple):
    name: str = ""
    parent: int = 0
    pid: int | None = None
    tid: int | None = None
    unit: str = ""
    multiplier: int = 1
    is_incremental: bool = False


@dataclass(kw_only=True, slots=True)
class _State:
    """What a sequence has interned and declared since it last cleared its state."""

    is_valid: bool = False
    names: dict[int, int] = field(default_factory=dict)  # to the draft's ids
    categories: dict[int, str] = field(default_factory=dict)
    keys: dict[int, bytes] = field(default_factory=dict)
    strings: dict[int, bytes] = field(default_factory=dict)
    clock_id: int = clocks.BOOTTIME
    track: int = 0


@dataclass(kw_only=True, slots=True)
class _Sequence:
    run: int  # changes wherever packets of it may be lost
    state: _State = field(default_factory=_State)
    clocks: dict[int, SequenceClock] = field(default_factory=dict)


class Collector:
    def __init__(self, draft: Draft, is_wanted: Callable[[str], bool]) -> None:
        self._draft, self._diagnostics, self._is_wanted = draft, draft.diagnostics, is_wanted
        self.clocks, self.counts = Clocks(), Counter[str]()
        self.track_ids: Symbols[int] = Symbols()  # of uuids; below 0, of a sequence without one
        self.tracks: dict[int, Track] = {}
        self.flows = array("Q")  # an event, a flow's id, and whether the flow ends there
        self.counter_values: list[float] = []
        self._values, self._count = array("q"), 0
        self._sequences: dict[int, _Sequence] = {}
        self._runs = count(1)
        self._damage = self._buffer_losses = 0
        self._arg_names: dict[bytes, str | None] = {}
        self._args: dict[bytes, tuple[list[int], list[Any]]] = defaultdict(lambda: ([], []))
        self._joiners: dict[str, ArgJoiner] = {}

    @property
    def has_sequences(self) -> bool:
        return any(self._sequences)

    def add(self, packet: Any) -> None:
        if packet is None:  # a damaged one, of any sequence
            self._damage = next(self._runs)
            return
        sequence, kind = self._sequence(packet), packet.WhichOneof("value")
        self.counts[kind or "other"] += 1
        if kind == "snapshot":
            sequence.clocks |= self.clocks.add(packet.snapshot)
        clock, time = self._time(packet, sequence)
        if kind == "event":
            if sequence.state.is_valid or not packet.flags & _NEEDS_STATE:
                self._add_event(packet, sequence, clock, time)
            else:
                self._diagnostics.add("lost_packets", detail="with the names of later events")
        elif kind == "track":
            self._add_track(packet.track)
        elif kind == "stats":  # each is a total so far
            buffers = packet.stats.buffers
            lost = sum(b.overwritten + b.discarded + b.writer_losses for b in buffers)
            self._buffer_losses = max(self._buffer_losses, min(lost, 2**31))

    def _sequence(self, packet: Any) -> _Sequence:
        sequence = self._sequences.get(packet.sequence)
        if sequence is None or packet.is_first:
            # The first packet of every sequence says that the one before it was dropped.
            sequence = self._sequences[packet.sequence] = _Sequence(run=next(self._runs))
        elif packet.previous_dropped:
            self._diagnostics.add("lost_packets")
            sequence.run, sequence.state.is_valid = next(self._runs), False
        elif sequence.run < self._damage:
            sequence.run = next(self._runs)
        if packet.flags & _CLEARS_STATE or packet.state_cleared:
            sequence.state = _State(is_valid=True)
        state = sequence.state
        if packet.HasField("defaults"):
            state.clock_id = packet.defaults.clock_id or clocks.BOOTTIME
            state.track = packet.defaults.event.track
        if packet.HasField("interned"):
            interned, names = packet.interned, self._draft.names
            state.names |= {entry.iid: names.id(self._text(entry.text)) for entry in interned.names}
            state.categories |= {entry.iid: text(entry.text) for entry in interned.categories}
            state.keys |= {entry.iid: entry.text for entry in interned.keys}
            state.strings |= {entry.iid: entry.text for entry in interned.strings}
        return sequence

    def _text(self, data: bytes) -> str:
        name = text(data)
        if "\ufffd" in name:
            self._diagnostics.add("invalid_utf8")
        return name

    def _time(self, packet: Any, sequence: _Sequence) -> tuple[int, int]:
        """Any packet's timestamp advances an incremental clock."""
        time, clock_id = packet.timestamp, packet.clock_id or sequence.state.clock_id
        if not time and not packet.HasField("timestamp"):
            time = packet.event.absolute_us * 1000
            return (clocks.MONOTONIC, time) if 0 < time < MAX_NS else (clocks.NO_CLOCK, 0)
        if (clock := sequence.clocks.get(clock_id)) is not None:
            clock_id, time = clock.reference, clock.read(time)
        elif clock_id in clocks.OF_SEQUENCE:
            return clocks.NO_CLOCK, 0
        return (clock_id, time) if abs(time) < MAX_NS > clock_id else (clocks.NO_CLOCK, 0)

    def _add_track(self, track: Any) -> None:
        """A track may be described again, and with less."""
        known = self.tracks.get(track.uuid, Track())
        thread, process, counter = track.thread, track.process, track.counter
        is_thread, is_process = track.HasField("thread"), track.HasField("process")
        self.tracks[track.uuid] = Track(
            text(track.name or track.static_name or thread.name or process.name) or known.name,
            track.parent or known.parent,
            thread.pid if is_thread else process.pid if is_process else known.pid,
            thread.tid if is_thread else known.tid,
            text(counter.unit) or known.unit,
            counter.multiplier or known.multiplier,
            counter.is_incremental or known.is_incremental,
        )

    def _add_event(self, packet: Any, sequence: _Sequence, clock: int, time: int) -> None:
        event, state, number = packet.event, sequence.state, self._count
        type_, name, category = event.type, 0, 0
        phase = 0 if type_ else event.legacy.phase
        if phase:
            type_ = _PHASES.get(phase, INSTANT)
        if not BEGIN <= type_ <= COUNTER:
            self._diagnostics.add("unknown_record", detail="a track event of no known type")
            return
        if type_ == COUNTER:
            self.counter_values.append(getattr(event, event.WhichOneof("value") or "counter"))
        if type_ != END:
            name, category = self._name(event, state), self._category(event, state)
        track = self.track_ids.id(event.track or state.track or -1 - packet.sequence)
        self._values.extend((type_, track, clock, time, name, category, sequence.run))
        self._count += 1
        if phase == ord("X"):
            end = time + event.legacy.duration_us * 1000
            self._values.extend(
                (END, track, clock, end if 0 <= end < MAX_NS else time, 0, 0, sequence.run)
            )
            self._count += 1
        # A slice of a repeated field is a list, which is far quicker to go through.
        for flow in event.flows[:] + event.old_flows[:]:
            self.flows.extend((number, flow, False))
        for flow in event.last_flows[:] + event.old_last_flows[:]:
            self.flows.extend((number, flow, True))
        for annotation in event.annotations[:]:
            key = state.keys.get(annotation.name_iid) or annotation.name
            if self._arg_names[key] if key in self._arg_names else self._new_key(key):
                events, values = self._args[key]
                events.append(number)
                values.append(_value(annotation, state))
                if len(events) >= _ARG_BATCH:
                    self._flush(key)

    def _name(self, event: Any, state: _State) -> int:
        iid = event.name_iid or event.legacy.name_iid
        if not iid:
            return self._draft.names.id(self._text(event.name) or UNNAMED)
        if iid not in state.names:
            self._diagnostics.add("inconsistent_record", detail="an event's name is not interned")
            return self._draft.names.id(UNNAMED)
        return state.names[iid]

    def _category(self, event: Any, state: _State) -> int:
        names = [state.categories.get(iid) for iid in event.category_iids[:]]
        if None in names:
            self._diagnostics.add("inconsistent_record", detail="a category is not interned")
        return self._draft.categories.id(
            ",".join(filter(None, names or map(text, event.categories[:])))
        )

    def _new_key(self, key: bytes) -> str | None:
        """Two spellings of one name would give an event two values, so only the first counts."""
        name = snake_case(text(key))
        is_new = key and self._is_wanted(name) and name not in self._joiners
        if is_new:
            self._joiners[name] = ArgJoiner(text(key))
        self._arg_names[key] = name if is_new else None
        return self._arg_names[key]

    def _flush(self, key: bytes) -> None:
        self._joiners[self._arg_names[key] or ""].add(ArgColumn.of("", *self._args.pop(key)))

    def finish(self) -> tuple[Columns, dict[str, ArgColumn]]:
        """The events in the file's order, and their args."""
        self._diagnostics.add("lost_packets", self._buffer_losses, detail="a buffer was full")
        for key in list(self._args):
            self._flush(key)
        matrix = np.frombuffer(self._values, np.int64).reshape(-1, len(_COLUMNS))
        args = {name: joiner.finish() for name, joiner in self._joiners.items()}
        return dict(zip(_COLUMNS, matrix.T, strict=True)), args


def _value(annotation: Any, state: _State) -> Any:
    which = annotation.WhichOneof("value")
    if which is None:
        entries = {
            text(state.keys.get(entry.name_iid) or entry.name): _value(entry, state)
            for entry in annotation.entries
        }
        return entries or [_value(element, state) for element in annotation.elements] or None
    value = getattr(annotation, which)
    if which == "string_iid":
        value = state.strings.get(value)
    if which == "double" and not math.isfinite(value):
        return None
    return text(value) if isinstance(value, bytes) else value
