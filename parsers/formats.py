"""Hand a byte stream to the reader of its format."""

from contextlib import closing

from tracegraph.core.diagnostics import Diagnostics, TraceWarning
from tracegraph.core.errors import NotATraceError, ReadError
from tracegraph.core.model import Trace
from tracegraph.parsers import sniff
from tracegraph.parsers.chrome_json import read_json, read_json_header
from tracegraph.parsers.draft import Header
from tracegraph.parsers.options import ReadOptions
from tracegraph.parsers.sources import Source
from tracegraph.parsers.stream import ByteStream

# Traces pack about this well. It decides only whether workers start at once.
TYPICAL_PACKING = 12


def _recognise(stream: ByteStream, source: Source, diagnostics: Diagnostics) -> str:
    head = stream.peek(sniff.HEAD_BYTES)
    if not head and diagnostics.warnings():
        raise ReadError("the compressed data is cut or damaged, and none of it unpacks.")
    kind = sniff.recognise(head, source.name)
    if kind in ("zip", "tar"):
        raise NotATraceError("this is an archive. To read it, name its file on the command line.")
    return kind


def read_stream(
    stream: ByteStream, source: Source, options: ReadOptions, diagnostics: Diagnostics
) -> list[Trace]:
    kind = _recognise(stream, source, diagnostics)
    if kind == "candle":
        from tracegraph.parsers.readers import candle

        return candle.read(stream, options.args, diagnostics)
    if kind == "sqlite":
        from tracegraph.parsers.readers import databases

        return databases.read(stream, source, options.args, diagnostics)
    packed = not source.name.endswith((".json", ".jsonl"))
    expected_bytes = source.total_bytes * (TYPICAL_PACKING if packed else 1)
    return read_json(stream, options, diagnostics, expected_bytes)


def read_header(source: Source, options: ReadOptions) -> tuple[Header, tuple[TraceWarning, ...]]:
    """What a file says ahead of its events, without reading on."""
    diagnostics = Diagnostics()
    with closing(source.blocks(diagnostics, options.max_unpacked_bytes)) as blocks:
        stream = ByteStream(blocks)
        kind = _recognise(stream, source, diagnostics)
        if kind == "candle":
            from tracegraph.parsers.readers import candle

            header = candle.read_header(stream, diagnostics)
        elif kind == "sqlite":
            from tracegraph.parsers.readers import databases

            header = databases.read_header(stream, source)
        else:
            header = read_json_header(stream, diagnostics)
    return header, diagnostics.warnings()
