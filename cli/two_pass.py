"""Look at every trace first, then come back to some, without holding them all in memory."""

from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Generic, TypeVar

from tracegraph.cli import pipeline
from tracegraph.cli.options import Reading
from tracegraph.core.base.errors import ReadError
from tracegraph.core.model.trace import Trace
from tracegraph.parsers.io.discovery import Discovery
from tracegraph.parsers.run.batch import Entry
from tracegraph.parsers.run.reading import read_source

R = TypeVar("R")


def _first_pass(function: Callable[[Trace], R], keep: bool, trace: Trace) -> tuple[R, Trace | None]:
    return function(trace), trace if keep else None


class TwoPass(Generic[R]):
    def __init__(
        self,
        found: Discovery,
        reading: Reading,
        function: Callable[[Trace], R],
        args: Iterable[str] = (),
    ) -> None:
        self._sources = {source.path: source for source in found.sources}
        self._options = pipeline.read_options(reading, args)
        # A single file is not worth reading twice, and a pipe cannot be.
        keep = len(found.sources) == 1 and reading.scheduler is None
        keep |= any(source.size_bytes is None for source in found.sources)
        both = pipeline.read(
            found, reading, partial(_first_pass, function, keep), args, by_file=not keep
        )
        self._kept = {(entry.path, entry.rank): entry.result[1] for entry in both.entries}
        self.batch = both.mapped(lambda pair: pair[0])

    def trace(self, entry: Entry[R]) -> Trace:
        if (kept := self._kept[entry.path, entry.rank]) is not None:
            return kept
        for trace in read_source(self._sources[entry.path], self._options):
            if trace.rank == entry.rank:
                return trace
        raise ReadError(f"{entry.path}: it changed while it was being read.")

    def __iter__(self) -> Iterator[tuple[Entry[R], Trace]]:
        for entry in self.batch.entries:
            yield entry, (trace := self.trace(entry))
            trace.forget()
