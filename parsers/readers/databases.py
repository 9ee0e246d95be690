"""Tell which profiler wrote a database, from its tables."""

from collections.abc import Callable
from typing import NamedTuple

from tracegraph.core.args import ArgRequest
from tracegraph.core.diagnostics import Diagnostics
from tracegraph.core.errors import NotATraceError
from tracegraph.core.model import Trace
from tracegraph.parsers.draft import Draft, Header
from tracegraph.parsers.readers import ascend_db, nsight, step_trace
from tracegraph.parsers.readers.sqlite import Database, open_database
from tracegraph.parsers.sources import Source
from tracegraph.parsers.stream import ByteStream


class Reader(NamedTuple):
    matches: Callable[[Database], bool]
    header: Callable[[Database, Source], Header]
    read: Callable[[Database, Source, Draft, ArgRequest], Trace]


READERS = tuple(
    Reader(module.matches, module.header, module.read) for module in (nsight, ascend_db, step_trace)
)


def _reader(database: Database) -> Reader:
    for reader in READERS:
        if reader.matches(database):
            return reader
    raise NotATraceError(
        "this SQLite database is not a trace that can be read. Those are Nsight Systems exports, "
        "Ascend's exported databases and its step_trace.db."
    )


def read_header(stream: ByteStream, source: Source) -> Header:
    with open_database(stream, source) as database:
        return _reader(database).header(database, source)


def read(
    stream: ByteStream, source: Source, request: ArgRequest, diagnostics: Diagnostics
) -> list[Trace]:
    with open_database(stream, source) as database:
        reader = _reader(database)
        draft = Draft(reader.header(database, source), diagnostics)
        return [reader.read(database, source, draft, request)]
