"""Apply one function to many traces, each where it is read, so that only results travel."""

from collections.abc import Callable, Collection, Iterable
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Generic, TypeVar, cast

from tracegraph.core.base.errors import NotATraceError, TracegraphError
from tracegraph.core.job.presence import run_numbers
from tracegraph.core.model.diagnostics import TraceWarning
from tracegraph.core.model.recording import CaptureMatch
from tracegraph.core.model.trace import Trace
from tracegraph.parsers.io.discovery import Discovery
from tracegraph.parsers.io.options import Progress, ReadOptions
from tracegraph.parsers.io.sources import Source
from tracegraph.parsers.run import executors
from tracegraph.parsers.run.reading import read_source
from tracegraph.parsers.run.skipping import RankFilter
from tracegraph.parsers.sidecars.registry import SidecarAnalyses

R = TypeVar("R")
S = TypeVar("S")

# Less than this, packed, is read sooner than workers start.
PARALLEL_FROM_BYTES = 1 << 20
MAX_DEFAULT_WORKERS = 32


@dataclass(frozen=True)
class Entry(Generic[R]):
    """One trace's result. Traces that share a rank are runs 0, 1, 2... in order of path."""

    path: str
    rank: int | None
    warnings: tuple[TraceWarning, ...]
    result: R
    world_size: int | None = None
    run: int = 0
    capture: CaptureMatch | None = None
    is_sidecar: bool = False  # given in place of a trace


@dataclass
class Batch(Generic[R]):
    entries: list[Entry[R]] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # path and reason
    failed: list[tuple[str, str]] = field(default_factory=list)
    other_ranks: list[int | None] = field(default_factory=list)  # found, but not asked for

    def mapped(self, function: Callable[[R], S]) -> "Batch[S]":
        entries = [replace(cast(Entry[S], e), result=function(e.result)) for e in self.entries]
        return Batch(entries, self.skipped, self.failed, self.other_ranks)

    @classmethod
    def of_error(cls, source: Source, error: TracegraphError) -> "Batch[R]":
        if source.discovered and isinstance(error, NotATraceError):
            return cls(skipped=[(source.path, str(error))])
        return cls(failed=[(source.path, str(error))])

    @classmethod
    def join(cls, found: Discovery, parts: Iterable["Batch[R]"]) -> "Batch[R]":
        """In rank order, with the runs numbered."""
        batch = cls([], list(found.skipped), list(found.failed))
        for part in parts:
            batch.entries += part.entries
            batch.skipped += part.skipped
            batch.failed += part.failed
            batch.other_ranks += part.other_ranks
        batch.entries.sort(key=lambda entry: (entry.rank is None, entry.rank))
        runs = run_numbers(entry.rank for entry in batch.entries)
        batch.entries = [replace(e, run=run) for e, run in zip(batch.entries, runs, strict=True)]
        return batch


def _one(
    source: Source,
    options: ReadOptions,
    function: Callable[[Trace], R],
    sidecars: SidecarAnalyses[R],
    ranks: RankFilter | None,
    progress: Progress | None = None,
) -> Batch[R]:
    batch: Batch[R] = Batch()
    try:
        if sidecars:
            from tracegraph.parsers.io.pipes import peekable

            source = peekable(source)
        for sidecar, analysis in sidecars.items():
            if sidecar.recognises(source):
                result = analysis(sidecar.read(source))
                return Batch([Entry(source.path, None, (), result, is_sidecar=True)])
        if ranks is not None and (others := ranks.other_ranks(source, options)):
            if progress is not None:
                progress(source.total_bytes)
            return Batch(other_ranks=[*others])
        for trace in read_source(source, options, progress):
            if ranks is None or trace.rank in ranks.wanted:
                result = function(trace)
                batch.entries.append(
                    Entry(
                        trace.path,
                        trace.rank,
                        trace.warnings,
                        result,
                        trace.world_size,
                        capture=trace.capture,
                    )
                )
            else:
                batch.other_ranks.append(trace.rank)
            trace.forget()
    except TracegraphError as error:
        return Batch.of_error(source, error)
    return batch


def map_traces(
    found: Discovery,
    options: ReadOptions,
    function: Callable[[Trace], R],
    *,
    sidecars: SidecarAnalyses[R] | None = None,
    ranks: Collection[int] | None = None,
    scheduler: str | None = None,
    progress: Progress | None = None,
    by_file: bool = True,
) -> Batch[R]:
    """One file that fails does not lose the others. `function` must be picklable if `by_file`."""
    sources, jobs = found.sources, options.workers(MAX_DEFAULT_WORKERS)
    sizes = [source.total_bytes for source in sources]
    can_travel = by_file and all(source.size_bytes is not None for source in sources)
    # One file much larger than the rest is better spread over the workers by itself.
    worthwhile = jobs > 1 and sum(sizes) >= max(PARALLEL_FROM_BYTES, 1.5 * max(sizes, default=0))
    executor: executors.Executor = executors.in_process
    if scheduler is not None and can_travel:
        executor, options = executors.dask_cluster(scheduler), replace(options, jobs=1)
    elif can_travel and worthwhile:
        executor, options = executors.local_workers(jobs), replace(options, jobs=1)
    here = executor is executors.in_process
    wanted = None if ranks is None else RankFilter.of(ranks, sources)
    tasks = [
        partial(_one, source, options, function, sidecars or {}, wanted, progress if here else None)
        for source in sources
    ]
    parts = {}
    with closing(executor(tasks)) as results:
        for index, part in results:
            parts[index] = part
            if progress is not None and not here:
                progress(sizes[index])
    return Batch.join(found, (parts[index] for index in range(len(tasks))))
