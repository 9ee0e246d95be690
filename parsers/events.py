"""The events of one recording as columns, before any producer's meaning is given to them."""

import sys
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import count
from typing import Any

import numpy as np

from tracegraph.core.args import ArgColumn, concatenate
from tracegraph.core.arrays import Bools, Ints
from tracegraph.parsers.columns import Chunk, Signature, label
from tracegraph.parsers.times import NO_TIME


@dataclass
class Document:
    """One top-level JSON value: its keys other than the events, and the events in chunks."""

    metadata: dict[str, Any] = field(default_factory=dict)
    chunks: list[Chunk] = field(default_factory=list)
    has_events: bool = False
    offset: int = 0
    # Chunks repeat each other's strings. Sharing them keeps memory flat on a large file.
    signatures: defaultdict[tuple[str, ...], int] = field(
        default_factory=lambda: defaultdict(count().__next__)
    )
    counts: list[tuple[Ints, Ints]] = field(default_factory=list)  # of signatures, per chunk

    def add(self, chunk: Chunk) -> None:
        number = np.fromiter(map(self.signatures.__getitem__, chunk.signatures), np.int32)
        self.counts.append((number, chunk.counts))
        chunk.signatures, chunk.signature = [], number[chunk.signature]
        for name, column in chunk.args.items():
            if column.table is not None:
                table = tuple(map(sys.intern, column.table))
                chunk.args[name] = ArgColumn(column.key, column.rows, column.data, table)
        self.chunks.append(chunk)


@dataclass
class Events:
    metadata: dict[str, Any]
    signatures: list[Signature]
    counts: Counter[str]  # by phase and category
    signature: Ints
    start_ns: Ints
    duration_ns: Ints
    args: dict[str, ArgColumn]

    @classmethod
    def merge(cls, documents: Sequence[Document], shifts_ns: Sequence[int]) -> "Events":
        """Join documents, moving each in time by its shift. Their chunks are used up."""
        numbers: dict[Signature, int] = {}
        by_type: Counter[str] = Counter()
        signature: list[Ints] = [np.empty(0, np.int32)]
        start: list[Ints] = [np.empty(0, np.int64)]
        duration: list[Ints] = [np.empty(0, np.int64)]
        args: dict[str, list[ArgColumn]] = defaultdict(list)
        metadata: dict[str, Any] = {}
        size = 0
        for document, shift in zip(documents, shifts_ns, strict=True):
            metadata = document.metadata | metadata
            own = [Signature(*fields) for fields in document.signatures]
            number = np.array([numbers.setdefault(found, len(numbers)) for found in own], np.int32)
            totals = np.zeros(len(own), np.int64)
            for ids, counts in document.counts:
                np.add.at(totals, ids, counts)
            for found, total in zip(own, totals.tolist(), strict=True):
                if found.phase:
                    by_type[f"{found.phase} {found.category}".strip()] += total
            document.chunks.reverse()
            while document.chunks:
                chunk = document.chunks.pop()
                signature.append(number[chunk.signature])
                if shift:
                    chunk.start_ns[chunk.start_ns != NO_TIME] += shift
                start.append(chunk.start_ns)
                duration.append(chunk.duration_ns)
                for name, part in chunk.args.items():
                    args[name].append(ArgColumn(part.key, part.rows + size, part.data, part.table))
                size += len(chunk.signature)
        columns = {name: concatenate(args.pop(name)) for name in sorted(args)}
        join = np.concatenate
        return cls(
            metadata, list(numbers), by_type, join(signature), join(start), join(duration), columns
        )

    def arg(self, name: str) -> ArgColumn:
        return self.args.get(name) or ArgColumn.empty(name)

    def where(self, test: Callable[[Signature], object]) -> Bools:
        """Which events have a signature that passes the test."""
        return np.array([bool(test(s)) for s in self.signatures], bool)[self.signature]

    @cached_property
    def categories(self) -> frozenset[str]:
        return frozenset(s.category for s in self.signatures)

    def _lane_names(self, event_name: str) -> dict[tuple[str, str], str]:
        column = self.arg("name")
        rows = column.rows[self.where(lambda s: s[0] == "M" and s.name == event_name)[column.rows]]
        # Some writers repeat a lane's name for every event on it. The last one stands.
        ids, last = np.unique(self.signature[rows][::-1], return_index=True)
        names = column.values(rows[::-1][last])
        return {self.signatures[i][3:]: label(n) for i, n in zip(ids, names, strict=True)}

    @cached_property
    def process_names(self) -> dict[str, str]:
        return {pid: name for (pid, _), name in self._lane_names("process_name").items()}

    @cached_property
    def thread_names(self) -> dict[tuple[str, str], str]:
        return self._lane_names("thread_name")
