"""A SQLite file, opened read-only, with its columns selected by name."""

import copy
import os
import re
import sqlite3
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, closing, contextmanager
from itertools import chain
from pathlib import Path, PurePath
from typing import Any
from urllib.parse import quote

import numpy as np

from tracegraph.core.base.arrays import Ints
from tracegraph.core.base.errors import ReadError
from tracegraph.parsers.io.sources import Source
from tracegraph.parsers.io.stream import ByteStream

MAGIC = b"SQLite format 3\0"
ABSENT = -1

Columns = dict[str, Ints]


def _plain(name: str) -> str:
    """Versions of one exporter write both allocationTime and allocation_time."""
    return name.replace("_", "").lower()


def _quoted(name: str) -> str:
    return '"' + name.replace('"', '""') + '"'


class Database:
    """An absent table has no rows. An absent column is empty, unless it is marked "name!"."""

    def __init__(self, connection: sqlite3.Connection) -> None:
        self._connection = connection
        listed = connection.execute("SELECT name FROM sqlite_master WHERE type = 'table'")
        self._tables = {name.lower() for (name,) in listed if isinstance(name, str)}
        self._filter: tuple[str, Any] | None = None
        self._prefix = self._suffix = ""

    def has(self, table: str) -> bool:
        return table.lower() in self._tables

    def suffixes(self, prefix: str) -> list[str]:
        """What follows `prefix` in the names of the tables that start with it."""
        return sorted(name[len(prefix) :] for name in self._tables if name.startswith(prefix))

    def only(self, column: str, value: Any) -> "Database":
        """The same, without the rows that have another value in this column."""
        narrowed = copy.copy(self)
        narrowed._filter = _plain(column), value
        return narrowed

    def within(self, prefix: str, suffix: str) -> "Database":
        """The same, selecting from tables by what stands between these in their names."""
        narrowed = copy.copy(self)
        narrowed._prefix, narrowed._suffix = prefix, suffix
        return narrowed

    def _select(self, table: str, names: str, form: str, absent: str) -> Iterator[tuple[Any, ...]]:
        table = self._prefix + table + self._suffix
        if not self.has(table):
            return iter(())
        listed = self._connection.execute(f"PRAGMA table_info({_quoted(table)})")
        present = {_plain(row[1]): _quoted(row[1]) for row in listed}
        selected = []
        for name in names.split():
            column = present.get(_plain(name.rstrip("!")))
            if column is None and name.endswith("!"):
                raise ReadError(
                    f"its table {table} has no column {name[:-1]}. "
                    "Export it again, or as another format."
                )
            selected.append(absent if column is None else form.format(column))
        # Without this, SQLite may answer from an index, and two selections would not line up.
        query = f"SELECT {', '.join(selected)} FROM {_quoted(table)} NOT INDEXED"
        if self._filter is not None and (column := present.get(self._filter[0])):
            return self._connection.execute(f"{query} WHERE {column} = ?", self._filter[1:])
        return self._connection.execute(query)

    def rows(self, table: str, names: str) -> list[tuple[Any, ...]]:
        """Values as they are stored, for small tables and for text. None where absent."""
        form = "CASE typeof({0}) WHEN 'blob' THEN NULL ELSE {0} END"
        return list(self._select(table, names, form, "NULL"))

    def ints(self, table: str, names: str) -> Columns:
        """Integer columns, even if stored as text. ABSENT stands for anything else."""
        form = f"CASE WHEN CAST({{0}} AS NUMERIC) = {{0}} THEN CAST({{0}} AS INTEGER) ELSE {ABSENT} END"
        keys = [name.rstrip("!") for name in names.split()]
        values = np.fromiter(
            chain.from_iterable(self._select(table, names, form, str(ABSENT))), np.int64
        )
        return dict(zip(keys, values.reshape(-1, len(keys)).T, strict=True))

    def blobs(self, table: str, name: str) -> Iterator[tuple[int, bytes]]:
        """The values of a binary column, each with the position of its row."""
        values = self._select(table, name, "CAST({0} AS BLOB)", "NULL")
        return ((at, blob) for at, (blob,) in enumerate(values) if blob)

    def texts(self, table: str, names: str) -> dict[int, str]:
        """A table of ids and their text."""
        rows = self.rows(table, names)
        return {id_: str(text) for id_, text in rows if type(id_) is int and text is not None}


def save(stream: ByteStream, path: str) -> None:
    with open(path, "wb") as file:
        while block := stream.read(1 << 20):
            file.write(block)


def file_uri(path: PurePath) -> str:
    """SQLite refuses a URI that names a server, so a UNC path's goes into the URI's path."""
    if not path.drive.startswith("\\\\"):
        return path.as_uri()
    # `realpath` can give a path the prefix that lifts Windows' limit on its length.
    plain = re.sub(r"^//\?/(UNC/)?", lambda match: "//" if match[1] else "/", path.as_posix())
    return "file://" + quote(plain, safe="/:")


def _uri(path: str) -> str:
    # Even a reader makes files beside a database in WAL mode, unless it is declared immutable.
    log = Path(f"{os.path.realpath(path)}-wal")
    pending = log.is_file() and log.stat().st_size > 0
    return file_uri(Path(path)) + ("?mode=ro" if pending else "?mode=ro&immutable=1")


@contextmanager
def open_database(stream: ByteStream, source: Source) -> Iterator[Database]:
    """A packed or piped database is first unpacked to a temporary file."""
    try:
        with ExitStack() as stack:
            path = source.file
            if not source.is_stored_as(MAGIC):
                folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tracegraph-"))
                path = os.path.join(os.path.abspath(folder), "trace.db")
                save(stream, path)
            connection = stack.enter_context(closing(sqlite3.connect(_uri(path), uri=True)))
            connection.text_factory = lambda data: data.decode("utf-8", "replace")
            connection.execute("PRAGMA trusted_schema = OFF")
            yield Database(connection)
    except (sqlite3.Error, UnicodeError) as error:
        raise ReadError(
            f"the database is cut, damaged or in use ({error}). Export it again."
        ) from None
    except OSError as error:
        raise ReadError(
            f"the database cannot be unpacked: {error.strerror or error}. "
            "Unpack it yourself, or set TMPDIR to a folder with room."
        ) from None
