"""Read one side of a comparison: traces, or a baseline file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import partial
from pathlib import Path
from typing import Any

from tracegraph.cli import pipeline, streams
from tracegraph.cli.options import Filters, Reading, UnsplitReading
from tracegraph.core.analyses.compare import refusals
from tracegraph.core.analyses.compare.baseline import Baseline, combine
from tracegraph.core.analyses.compare.samples import NO_SLICES, RankSamples, rank_samples
from tracegraph.core.analyses.throughput import Workload
from tracegraph.core.base.errors import ReadError, UsageError
from tracegraph.parsers.io import sniff
from tracegraph.parsers.io.discovery import Discovery
from tracegraph.parsers.io.pipes import peekable
from tracegraph.parsers.io.sources import STDIN, Source
from tracegraph.parsers.run.batch import Batch
from tracegraph.parsers.run.reading import rank_in_name
from tracegraph.parsers.sidecars.baselines import is_baseline, load_baseline, read_baseline
from tracegraph.parsers.sidecars.config import Config


@dataclass
class SideReader:
    filters: Filters
    reading: Reading
    targets: Sequence[Path | None]
    whole_jobs: bool = False  # whether a rank that is missing by accident is an error
    workload: Workload | None = None

    def __post_init__(self) -> None:
        self._batches: list[Batch[RankSamples]] = []
        self._pipes: dict[str, Source] = {}  # that were looked into, and hold a trace

    def follow(self, settings: Config | Baseline) -> None:
        """Measure traces as a config file or a baseline says, unless that is decided already."""
        marker = self.filters.step_marker or settings.step_marker
        self.filters = replace(self.filters, step_marker=marker)
        if isinstance(settings, Baseline):
            added, excluded = settings.kind_patterns
            if _has_unsplit_files(settings, picks_ranks=bool(self.reading.rank)):
                self.reading = UnsplitReading(**vars(self.reading))
        else:
            added, excluded = settings.communication, settings.not_communication
        self.reading = replace(
            self.reading,
            communication=self.reading.communication or list(added),
            not_communication=self.reading.not_communication or list(excluded),
        )

    def stored(self, path: str, required: bool = False) -> Baseline | None:
        """The baseline at `path`, if that is what it is."""
        if path != STDIN and not os.path.exists(path):
            return load_baseline(path) if required else None
        if os.path.isdir(path):
            return None
        try:
            source = peekable(Source.of_file(path))
            if required and not source.head(1):
                raise ReadError("the baseline is empty. Check the command that should give it.")
            holds_baseline = is_baseline(source)
        except ReadError as error:
            raise ReadError(f"{path}: {error}") from None
        for target in self.targets:
            streams.check_target(target, [path])
        if not holds_baseline:
            if source.size_bytes is None:
                self._pipes[path] = source
            return None
        found = read_baseline(source)
        self.follow(found)
        return found

    def measure(self, paths: Sequence[str], base: Baseline | None = None) -> Baseline:
        """A comparison of part of a job would mislead, so any unreadable trace ends it."""
        if len(paths) == 1 and paths[0] in self._pipes:
            found = Discovery([self._pipes.pop(paths[0])])
        else:
            found = pipeline.find(paths, *self.targets)
        sample = partial(rank_samples, selection=self.filters.selection, workload=self.workload)
        batch = pipeline.read(found, self.reading, sample)
        pipeline.finish(self.reading, batch)
        self._require_no_lost_trace(found, batch)
        self._batches.append(batch)
        ranks = [entry.result for entry in batch.entries]
        try:
            side = combine(
                ranks, self.reading.communication or (), self.reading.not_communication or ()
            )
        except UsageError as error:
            raise UsageError(f"{' '.join(paths)}: {error}") from None
        if self.whole_jobs and not _is_one_choice(paths, found, side):
            wanted = pipeline.wanted_ranks(self.reading) or refusals.expected_ranks(base, side)
            refusals.require_ranks(side, paths[0] if len(paths) == 1 else "the input", wanted)
        return side

    def _require_no_lost_trace(self, found: Discovery, batch: Batch[RankSamples]) -> None:
        """Other commands pass over what is no trace. Here that must not be where one should be."""
        for entry in batch.entries:
            if NO_SLICES in entry.result.damage:
                raise ReadError(f"{entry.path}: it has no slices to compare. Record it again.")
        wanted = pipeline.wanted_ranks(self.reading)
        present = {entry.rank for entry in batch.entries}
        sources = {source.path: source for source in found.sources}
        for path, why in batch.skipped:
            rank = rank_in_name(path)
            if wanted is not None and rank is not None and rank not in wanted:
                continue
            is_only_file_of_rank = rank is not None and rank not in present
            head = sources[path].head(sniff.HEAD_BYTES) if path in sources else b""
            if sniff.should_be_a_trace(path, head, why, is_only_file_of_rank):
                raise ReadError(f"{path}: {why} Without it, the comparison would be incomplete.")

    def warnings_dict(self) -> dict[str, Any]:
        return pipeline.warnings_dict(*self._batches)


def _has_unsplit_files(base: Baseline, picks_ranks: bool) -> bool:
    """Whether a file of several processes would be one trace in it, as 0.1.0 recorded them all."""
    is_one_trace = [len(run.ranks) <= 1 for run in base.runs]
    if base.device_count > 1:
        return any(is_one_trace)
    return all(is_one_trace) and not picks_ranks


def _is_one_choice(paths: Sequence[str], found: Discovery, side: Baseline) -> bool:
    """One named file, or named runs of one rank. A directory or a glob is meant to be the job."""
    are_named = not any(source.discovered for source in found.sources)
    are_named &= all(path == STDIN or os.path.exists(path) for path in paths)
    return are_named and (len(found.sources) == 1 or len(side.ranks) == 1)
