"""Turn one batch of text into columns: the task that a worker runs."""

from typing import Any, NamedTuple, Protocol

from tracegraph.core.model.args import ArgRequest
from tracegraph.core.model.diagnostics import Diagnostics, TraceWarning
from tracegraph.parsers.build.times import InexactError
from tracegraph.parsers.chrome.boundaries import first_boundary
from tracegraph.parsers.chrome.columns import Chunk, ChunkBuilder
from tracegraph.parsers.chrome.libraries import Parse, parse_events
from tracegraph.parsers.chrome.salvage import byte_offset, report, salvage

# The objects made from this much text stay in the processor's cache until they are freed.
PIECE_BYTES = 48 << 10
# Only one giant event makes a piece this large, and orjson reserves many times its input.
MAX_FAST_BYTES = 8 << 20


class TextBatch(NamedTuple):
    data: bytes  # it begins between two events, and may end anywhere
    offset: int
    lines: bool
    final: bool


class Decoded(NamedTuple):
    chunks: list[Chunk]
    used_bytes: int
    closed: bool
    warnings: tuple[TraceWarning, ...]
    python_bytes: int  # of those used, how many became Python objects on the way


class PieceDecoder(Protocol):
    """Makes chunks of the pieces of one batch, which it is given in order."""

    def add_text(self, piece: bytes, lines: bool) -> bool:
        """False, with nothing added, unless the piece is whole and valid events."""

    def add_events(self, events: list[Any]) -> None: ...

    def finish(self) -> list[Chunk]: ...


class LibraryDecoder:
    """Decodes with orjson or ijson. To be `exact` it leaves every piece to the slow path."""

    def __init__(self, parse: Parse, request: ArgRequest, exact: bool) -> None:
        self._parse, self._builder = parse, ChunkBuilder(request, exact)

    def add_text(self, piece: bytes, lines: bool) -> bool:
        if self._builder.exact or len(piece) > MAX_FAST_BYTES:
            return False
        events = parse_events(piece, self._parse, lines)
        if events is not None:
            self._builder.add(events)
        return events is not None

    def add_events(self, events: list[Any]) -> None:
        self._builder.add(events)

    def finish(self) -> list[Chunk]:
        return [self._builder.finish()]


def decode_batch(parse: Parse, batch: TextBatch, request: ArgRequest) -> Decoded:
    try:
        return decode_pieces(batch, LibraryDecoder(parse, request, exact=False))
    except InexactError:
        return decode_pieces(batch, LibraryDecoder(parse, request, exact=True))


def decode_pieces(batch: TextBatch, decoder: PieceDecoder) -> Decoded:
    """Piece by piece, so that damage slows down only the piece that it is in."""
    data, offset, lines, final = batch
    diagnostics, start, size, closed = Diagnostics(), 0, PIECE_BYTES, False
    while start < len(data) and not closed:
        end = first_boundary(data, start + size, lines) or len(data)
        piece, last = data[start:end], end == len(data)
        if decoder.add_text(piece, lines):
            start = end
            continue
        salvaged = salvage(piece, lines, final and last)
        report(salvaged.repairs, salvaged.text, offset + start, diagnostics)
        decoder.add_events(salvaged.events)
        start, closed = start + byte_offset(salvaged.text, salvaged.end), salvaged.closed
        if last:
            break
        if start < end:  # a wrong guess, and in such text the next may be wrong too
            size = len(data)
    return Decoded(decoder.finish(), start, closed, diagnostics.warnings(), python_bytes=start)
