"""Walk the top level of a JSON trace: the documents, their metadata, and their event arrays."""

import re
from typing import Any

from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.chrome import repair
from tracegraph.parsers.chrome.batches import EventReader, oversized
from tracegraph.parsers.chrome.events import Document
from tracegraph.parsers.chrome.salvage import RESUME, byte_offset, decode_text, report
from tracegraph.parsers.io import limits
from tracegraph.parsers.io.stream import ByteStream

_KEY = re.compile(rb'"((?:[^"\\\n]|\\.){0,1000}+)"\s*+:')
_CUT_KEY = re.compile(rb'"(?:[^"\\\n]|\\.)*+(?:\\|"\s*+)?')
_EVENTS_KEY = re.compile(rb'"traceEvents"\s*+:\s*+\[')
_RESUME = re.compile(RESUME.encode())
_EVENT_LINE = re.compile(rf'\{{\s*+"(?:{repair.EVENT_KEYS}|id|s)"\s*+:'.encode())
_PHASE = re.compile(rb'"ph"\s*+:')
_SCAN_BYTES = 1 << 16


class _EndOfFileError(Exception):
    """The file ends inside a document."""


class _HeaderDoneError(Exception):
    """The events begin, and only the header was asked for."""


class DocumentReader:
    """Without an `EventReader` it stops where the first event array begins."""

    def __init__(
        self, stream: ByteStream, diagnostics: Diagnostics, events: EventReader | None
    ) -> None:
        self._stream, self._diagnostics, self._events = stream, diagnostics, events
        self._documents: list[Document] = []

    def read(self) -> list[Document]:
        try:
            while char := self._stream.next_byte():
                self._top_level(char)
        except _HeaderDoneError:
            pass
        except _EndOfFileError:
            offset = self._stream.offset
            self._stream.drain()
            if "truncated" not in self._diagnostics:
                self._diagnostics.add("truncated", offset=offset)
        return self._documents

    def _warn(self, code: str) -> None:
        self._diagnostics.add(code, offset=self._stream.offset)

    def _top_level(self, char: bytes) -> None:
        stream = self._stream
        if self._documents and not re.match(rb'\{\s*+("|\Z)|\[\s*+([{\]]|\Z)', stream.peek(4096)):
            self._after_the_end()
            return
        self._documents.append(Document(offset=stream.offset))
        if char == b"{" and self._is_event_line():
            self._read_events(lines=True)
            return
        stream.advance(1)
        if char == b"[":
            self._read_events()
        else:
            self._members()

    def _after_the_end(self) -> None:
        """Garbage, unless events follow: then a stray bracket closed the document early."""
        offset = self._stream.offset
        resumed_at = self._resume()
        code = "damaged_metadata" if resumed_at else "trailing_garbage"
        self._diagnostics.add(code, offset=offset)
        if resumed_at == "event":
            self._read_events()
        elif resumed_at:
            self._members()

    def _is_event_line(self) -> bool:
        head = self._stream.peek(_SCAN_BYTES)
        if re.match(rb"\{\s*+\}\s*+\{", head):
            return True
        phase, events = _PHASE.search(head), _EVENTS_KEY.search(head)
        in_first_object = phase and not (events and events.start() < phase.start())
        return bool(_EVENT_LINE.match(head) and in_first_object)

    def _read_events(self, lines: bool = False) -> None:
        self._documents[-1].has_events = True
        if self._events is None:
            raise _HeaderDoneError
        closed = self._events.read(self._documents[-1], lines)
        if not closed and (not lines or self._stream.next_byte()):
            raise _EndOfFileError

    def _members(self) -> None:
        stream, commas = self._stream, 0
        while (char := stream.next_byte()) != b"}":
            if not char:
                raise _EndOfFileError
            if char == b",":
                commas += 1
                if commas == 2:
                    self._warn("stray_comma")
                run = stream.peek(4096 if commas > 1 else 1)
                stream.advance(len(run) - len(run.lstrip(b", \t\r\n")))
                continue
            commas, offset = 0, stream.offset
            try:
                self._member()
            except repair.BeyondRepairError:
                self._diagnostics.add("damaged_metadata", offset=offset)
                resumed_at = self._resume()
                if resumed_at is None:
                    return
                if resumed_at == "event":
                    self._read_events()
        if commas == 1:
            self._warn("stray_comma")
        stream.advance(1)

    def _member(self) -> None:
        stream = self._stream
        head = stream.peek(4096)
        match = _KEY.match(head)
        if match is None:
            cut = len(head) < 4096 and _CUT_KEY.fullmatch(head)
            raise _EndOfFileError if cut else repair.BeyondRepairError
        try:
            key = repair.read_value(f'"{decode_text(match[1])}"', 0, True)[0]
        except repair.IncompleteError:
            raise repair.BeyondRepairError from None
        stream.advance(match.end())
        char = stream.next_byte()
        if not char:
            raise _EndOfFileError
        if key == "traceEvents" and char == b"[":
            stream.advance(1)
            self._read_events()
        else:
            self._documents[-1].metadata[key] = self._value()

    def _value(self) -> Any:
        stream, size = self._stream, 1024
        while True:
            data = stream.peek(size)
            at_end = len(data) < size
            # A value left open must not swallow the events that follow it.
            events = None if self._documents[-1].has_events else _EVENTS_KEY.search(data)
            text = decode_text(data[: events.end()] if events else data)
            try:
                value, end, repairs = repair.read_value(text, 0, check_unicode=True)
            except repair.IncompleteError as error:
                if events or (at_end and error.damaged):
                    raise repair.BeyondRepairError from None
                if at_end:
                    raise _EndOfFileError from None
            else:
                # What follows a string decides where it ends, so that must be in view too.
                if at_end or events or len(text) - end > 256:
                    report(repairs, text, stream.offset, self._diagnostics)
                    stream.advance(byte_offset(text, end))
                    return value
            if size > limits.MAX_EVENT_BYTES:
                raise oversized("value", stream.offset)
            size = min(size * 4, limits.MAX_EVENT_BYTES + 1)

    def _resume(self) -> str | None:
        """Skip to the next "key" of the top level or, once they have begun, the next "event"."""
        stream, size = self._stream, 1024
        while data := stream.peek(size):
            for match in _RESUME.finditer(data):
                if match["key"] or self._documents[-1].has_events:
                    kind = "key" if match["key"] else "event"
                    stream.advance(match.start(kind))
                    return kind
            stream.advance(len(data) if len(data) < size else size - 256)
            size = min(size * 4, 1 << 20)
            stream.next_byte()
        return None
