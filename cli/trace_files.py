"""A command's trace files, for the questions that the core answers for a trace or a whole job."""

import glob
import os
from collections.abc import Callable, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

from tracegraph.cli import pipeline
from tracegraph.cli.options import Reading
from tracegraph.core.job.traces import Traces
from tracegraph.core.model.trace import Trace
from tracegraph.parsers.run.inputs import InputFiles
from tracegraph.parsers.run.results import R, Results

# A printed command lists at most this many paths, if a glob can stand for more.
LISTED_PATHS = 4


def _call(function: Callable[[Trace, bool], R], is_one_of_several: bool, trace: Trace) -> R:
    return function(trace, is_one_of_several or trace.shares_its_file)


def _briefly(paths: Sequence[str]) -> Sequence[str]:
    """Many paths as the glob that a shell expanded, if it finds just these."""
    if len(paths) <= LISTED_PATHS:
        return paths
    start = os.path.commonprefix(paths)
    end = os.path.commonprefix([path[len(start) :][::-1] for path in paths])[::-1]
    pattern = f"{glob.escape(start)}*{glob.escape(end)}"
    return [pattern] if sorted(glob.glob(pattern)) == sorted(paths) else paths


class TraceFiles(Traces):
    """`comes_back` says that they will be read more than once, which a pipe must be kept for."""

    def __init__(self, inputs: InputFiles, reading: Reading, comes_back: bool = False) -> None:
        self._inputs, self._reading, self._comes_back = inputs, reading, comes_back
        self.results: Results[Any] = Results()

    def map(self, function: Callable[[Trace, bool], R]) -> list[R]:
        inputs, earlier = self._inputs, self.results
        call = partial(_call, function, len(inputs.sources) > 1)
        if kept := [entry.kept_trace for entry in earlier.entries if entry.kept_trace is not None]:
            return list(map(call, kept))
        if earlier.entries:
            # What could not be read has been reported, and is not tried again.
            readable = {entry.path for entry in earlier.entries}
            sources = [source for source in inputs.sources if source.path in readable]
            inputs = replace(inputs, sources=sources, skipped=[], failed=[])
        self.results = pipeline.read(
            inputs, self._reading, call, comes_back=self._comes_back, quietly=bool(earlier.entries)
        )
        self.results.skipped += earlier.skipped
        self.results.failed += earlier.failed
        return [entry.result for entry in self.results.entries]

    def arguments(self) -> Sequence[str]:
        ranks = [word for text in self._reading.rank or () for word in ("--rank", text)]
        return [*_briefly(self._inputs.paths), *ranks]

    def with_results(self, results: Sequence[R]) -> Results[R]:
        """The files' entries, with one of these results each."""
        remaining = iter(results)
        return self.results.mapped(lambda _: next(remaining))
