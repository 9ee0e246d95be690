"""Cut an XSpace into planes, and a plane into its lines and its tables of names."""

import re
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any

from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.io import sniff, wire
from tracegraph.parsers.io.flat_messages import FlatMessage
from tracegraph.parsers.io.messages import Schema, has_unknown_fields, text
from tracegraph.parsers.io.stream import ByteStream

# The field numbers of tsl/profiler/protobuf/xplane.proto. Events and stats are left as bytes
# where they are parsed in batches, or once per distinct value.
SCHEMA = Schema(
    {
        "Line": "1 id int, 2 name bytes, 3 timestamp_ns int, 4 events bytes*, 9 duration_ps int,"
        "10 display_id int, 11 display_name bytes",
        "Tables": "4 events bytes*, 5 stat_names bytes*, 6 stats bytes*",
        "Stat": "1 metadata_id int, 2 double double|, 3 uint uint|, 4 int int|, 5 string bytes|,"
        "6 bytes bytes|, 7 ref uint|, 8 gzipped bytes|",
        "Metadata": "2 name bytes, 4 display_name bytes, 5 stats bytes*",
        "Entry": "1 key int, 2 value Metadata",
    }
)
EVENT = FlatMessage(
    "1 metadata_id int, 2 offset_ps int, 3 duration_ps int, 4 stats bytes, 5 num_occurrences int",
    is_complete=True,
)
STAT_ID, STAT_NUMBER = FlatMessage("1 metadata_id int"), FlatMessage("3 uint uint, 4 int int")
PLANE, ERROR, WARNING, HOSTNAME = 1, 2, 3, 4  # in an XSpace
ID, NAME, LINE, EVENT_METADATA, STAT_METADATA, STAT = range(1, 7)  # in an XPlane
_LINE_FIELDS = (1, 2, 3, 4, 9, 10, 11)

_BLOCK_BYTES = 1 << 20
_PLANE_START = re.compile(sniff.XPLANE)
# Each search for the next plane may read the rest of the file again.
_MAX_SEARCHES = 16
# It holds whole programs, and no events.
_PROGRAMS = "/host:metadata"
_SAYS_LOST = re.compile(r"(?i)drop|overflow|lost|truncat|too many")


@dataclass(kw_only=True)
class Plane:
    offset: int
    name: str = ""
    pieces: dict[int, list[Any]] = field(default_factory=lambda: defaultdict(list))

    def add_tables(self, rest: memoryview) -> bool:
        """False unless the rest of the plane is whole, and holds nothing but its tables and stats."""
        tables = SCHEMA.parse("Tables", rest)
        if tables is None or has_unknown_fields(tables):
            return False
        self.pieces[EVENT_METADATA] += tables.events[:]
        self.pieces[STAT_METADATA] += tables.stat_names[:]
        self.pieces[STAT] += tables.stats[:]
        return True

    def table(self, number: int, diagnostics: Diagnostics) -> dict[int, Any]:
        """The metadata of its events or of its stats, by id."""
        entries = SCHEMA.parse_each("Entry", self.pieces[number])
        table = {entry.key: entry.value for entry in entries if entry is not None}
        diagnostics.add("damaged_metadata", len(entries) - len(table), self.offset)
        return table

    def lines(self, diagnostics: Diagnostics) -> Iterator[Any]:
        for piece in self.pieces[LINE]:
            line = SCHEMA.parse("Line", piece)
            if line is None:
                diagnostics.add("dropped_event", 1, self.offset, f"part of a line of {self.name}")
                line = SCHEMA.parse("Line", piece[: _whole_fields(piece)])
            elif has_unknown_fields(line):
                diagnostics.add("unknown_record", 1, self.offset, f"in a line of {self.name}")
            if line is not None:
                yield line


def _whole_fields(line: memoryview) -> int:
    """How many bytes of a damaged line are fields that a line can have."""
    at = 0
    with suppress(wire.FramingError):
        while (parsed := wire.field_at(line, at))[0] in _LINE_FIELDS and parsed[3] <= len(line):
            at = parsed[3]
    return at


class Space:
    """The planes of a file. Only one is in memory at a time."""

    def __init__(self, stream: ByteStream, diagnostics: Diagnostics) -> None:
        self._stream, self._diagnostics = stream, diagnostics
        self.hostnames: list[str] = []

    def planes(self) -> Iterator[Plane]:
        stream, searches = self._stream, 0
        while stream.peek(1):
            plane, body = Plane(offset=stream.offset), bytearray()
            try:
                self._read_field(plane, body)
            except wire.FramingError as error:
                is_cut = isinstance(error, wire.CutError) and not stream.peek(1)
                # A damaged length may have swallowed whole planes.
                stream.unread(bytes(body))
                searches += 1
                if searches <= _MAX_SEARCHES and self._find_plane():
                    self._lose("dropped_event", plane)
                    continue
                # The names follow the lines, and only the plane's own stats follow the names.
                if is_cut and plane.pieces[STAT]:
                    self._diagnostics.add("truncated", 1, plane.offset)
                    yield plane
                else:
                    self._lose("truncated" if is_cut else "dropped_event", plane)
                return
            if plane.name and plane.name != _PROGRAMS:
                yield plane

    def _lose(self, code: str, plane: Plane) -> None:
        detail = f"the plane {plane.name[:60]} is lost" if plane.name else ""
        self._diagnostics.add(code, 1, plane.offset, detail)

    def _read_field(self, plane: Plane, body: bytearray) -> None:
        """Read the space's next field into `body`, and into `plane` if it is one."""
        stream = self._stream
        head = stream.peek(wire.MAX_HEAD_BYTES)
        try:
            number, wire_type, start, end = wire.field_at(head, 0)
            if wire_type != wire.DELIMITED:
                raise wire.FramingError
        except wire.FramingError as error:
            stream.advance(len(head) if isinstance(error, wire.CutError) else 1)
            raise
        stream.advance(start)
        while block := stream.read(min(end - start - len(body), _BLOCK_BYTES)):
            body += block
        if number == PLANE:
            self._split(plane, body)
        if len(body) < end - start:
            raise wire.CutError
        if number != PLANE:
            self._note(number, body, plane.offset)

    def _split(self, plane: Plane, body: bytearray) -> None:
        """Lines stay in `body`, uncopied. The many small fields after them are left to protobuf."""
        view, at, unknown = memoryview(body), 0, 0
        while at < len(body):
            number, wire_type, start, end = wire.field_at(view, at)
            if end > len(body):
                raise wire.CutError
            tables_begin = number == EVENT_METADATA and not plane.pieces[number]
            if tables_begin and plane.add_tables(view[at:]):
                break
            if number > STAT:
                unknown += 1
            elif (wire_type == wire.VARINT) != (number == ID) or (number == NAME and plane.name):
                raise wire.FramingError
            elif number == NAME:
                plane.name = text(view[start:end])
            else:
                plane.pieces[number].append(
                    view[start:end] if number == LINE else bytes(view[start:end])
                )
            at = end
        if not plane.name and plane.pieces[LINE]:
            raise wire.FramingError
        self._diagnostics.add("unknown_record", unknown, plane.offset, f"in {plane.name[:60]}")

    def _note(self, number: int, body: bytearray, offset: int) -> None:
        if number > HOSTNAME or _PLANE_START.match(b"\n\x01" + body[:128]):
            self._diagnostics.add("unknown_record", 1, offset, "beside the planes")
        elif number == HOSTNAME:
            self.hostnames.append(text(body))
        elif number == ERROR or _SAYS_LOST.search(text(body)):
            self._diagnostics.add("failed_capture", detail=text(body[:200]))

    def _find_plane(self) -> bool:
        """Move to the next bytes that look like the start of a plane."""
        while data := self._stream.peek(_BLOCK_BYTES):
            if match := _PLANE_START.search(data):
                self._stream.advance(match.start())
                return True
            self._stream.advance(len(data) - (128 if len(data) == _BLOCK_BYTES else 0))
        return False
