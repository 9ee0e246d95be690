"""Read a SQLite file through the producer whose tables it has."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from tracegraph.core.base.errors import NotATraceError
from tracegraph.parsers.build.draft import Draft, Header
from tracegraph.parsers.build.reader import TraceFile
from tracegraph.parsers.io.sqlite import Database, open_database


class DatabaseProducer(Protocol):
    """A module that knows one profiler's tables."""

    def matches(self, database: Database) -> bool: ...

    def header(self, database: Database, file: TraceFile) -> Header: ...

    def read(self, database: Database, file: TraceFile, draft: Draft) -> None: ...


@dataclass(frozen=True)
class DatabaseReader:
    producers: Sequence[DatabaseProducer]

    def _producer(self, database: Database) -> DatabaseProducer:
        for producer in self.producers:
            if producer.matches(database):
                return producer
        raise NotATraceError(
            "this SQLite database is not a trace that can be read. Those are Nsight Systems "
            "exports, rocprofv3's rocpd, Ascend's exported databases and its step_trace.db."
        )

    def read_header(self, file: TraceFile) -> Header:
        with open_database(file.stream, file.source) as database:
            return self._producer(database).header(database, file)

    def read(self, file: TraceFile) -> list[Draft]:
        with open_database(file.stream, file.source) as database:
            producer = self._producer(database)
            draft = Draft(producer.header(database, file), file.diagnostics)
            producer.read(database, file, draft)
        return [draft]
