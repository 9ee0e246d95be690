"""Come back to traces after a first look at them all, without holding them all in memory."""

from collections.abc import Iterator
from typing import Generic

from tracegraph.core.base.errors import ReadError
from tracegraph.core.model.trace import Trace
from tracegraph.parsers.io.options import ReadOptions
from tracegraph.parsers.run.inputs import InputFiles
from tracegraph.parsers.run.reading import read_source
from tracegraph.parsers.run.results import Entry, R, Results


class TwoPass(Generic[R]):
    """`results` are those of the first look, which was taken with `comes_back`."""

    def __init__(self, inputs: InputFiles, options: ReadOptions, results: Results[R]) -> None:
        self._sources = {source.path: source for source in inputs.sources}
        self._options, self.results = options, results

    def trace(self, entry: Entry[R]) -> Trace:
        if entry.kept_trace is not None:
            return entry.kept_trace
        for trace in read_source(self._sources[entry.path], self._options):
            if trace.rank == entry.rank:
                return trace
        raise ReadError(f"{entry.path}: it changed while it was being read.")

    def __iter__(self) -> Iterator[tuple[Entry[R], Trace]]:
        for entry in self.results.entries:
            yield entry, (trace := self.trace(entry))
            trace.forget()
