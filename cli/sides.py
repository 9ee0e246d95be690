"""Read the sides of a comparison: traces, memory snapshots, or a baseline file."""

import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial
from pathlib import Path
from typing import Any

from tracegraph.cli import pipeline, streams
from tracegraph.cli.options import Filters, Reading, refuse
from tracegraph.cli.snapshot_inputs import snapshots_in
from tracegraph.core.analyses.throughput import Workload
from tracegraph.core.base.errors import ReadError
from tracegraph.core.compare import refusals
from tracegraph.core.compare.baseline import Baseline, KindPatterns
from tracegraph.core.compare.samples import NO_SLICES, RankSamples, rank_samples
from tracegraph.core.compare.sides import Method, Unmeasured, measured, require_one_kind
from tracegraph.core.compare.snapshots import of_snapshots
from tracegraph.core.derived.selection import Selection
from tracegraph.parsers.io.discovery import Discovery
from tracegraph.parsers.io.pipes import peekable
from tracegraph.parsers.io.sources import STDIN, Source
from tracegraph.parsers.run.batch import Batch
from tracegraph.parsers.sidecars.baselines import is_baseline, no_such_baseline, read_baseline
from tracegraph.parsers.sidecars.config import Config


@dataclass(frozen=True, eq=False)
class Files:
    """Traces or snapshots that were found, and are not read yet."""

    paths: Sequence[str]
    found: Discovery
    is_snapshot: bool = False

    @property
    def is_one_choice(self) -> bool:
        """Whether each file was named. A directory or a glob is meant to be a whole job."""
        are_named = not any(source.discovered for source in self.found.sources)
        return are_named and all(path == STDIN or os.path.exists(path) for path in self.paths)


Side = Baseline | Files


@dataclass
class SideReader:
    filters: Filters
    reading: Reading
    targets: Sequence[Path | None]
    config: Config = field(default_factory=Config)
    whole_jobs: bool = False  # whether a rank that is missing by accident is an error
    workload: Workload | None = None

    def __post_init__(self) -> None:
        self._batches: dict[Files, Batch[Any]] = {}

    def open(self, paths: Sequence[str], is_baseline_option: bool = False) -> Side:
        """What lies at `paths`. A baseline file is read at once."""
        path = paths[0]
        if is_baseline_option and path != STDIN and not os.path.exists(path):
            raise no_such_baseline(path)
        if len(paths) == 1 and (path == STDIN or os.path.exists(path)) and not os.path.isdir(path):
            source = self._source(path, is_baseline_option)
            if isinstance(source, Baseline):
                return source
            if source.size_bytes is None:
                pipeline.protect_inputs(Discovery([source]), paths, self.reading, *self.targets)
                return self._files(paths, Discovery([source]))
        found = pipeline.find(paths, self.reading, *self.targets)
        return self._files(paths, found)

    def _source(self, path: str, is_baseline_option: bool) -> Source | Baseline:
        try:
            source = peekable(Source.of_file(path))
            if is_baseline_option and not source.head(1):
                raise ReadError("the baseline is empty. Check the command that should give it.")
            if not is_baseline(source):
                return source
        except ReadError as error:
            raise ReadError(f"{path}: {error}") from None
        for target in self.targets:
            streams.check_target(target, [path])
        return read_baseline(source, pipeline.read_options(self.reading).max_unpacked_bytes)

    def _files(self, paths: Sequence[str], found: Discovery) -> Files:
        snapshots = snapshots_in(found, paths, *self.targets)
        return Files(paths, snapshots or found, is_snapshot=snapshots is not None)

    def method(self, for_snapshots: bool = False) -> Method:
        """Flags outrank the config file, whose step marker and patterns are for traces."""
        config, selection = Config() if for_snapshots else self.config, self.filters.selection
        if selection.leaves_marker_open:
            selection = replace(selection, step_marker=config.step_marker)
        patterns = KindPatterns(
            tuple(self.reading.communication or config.communication),
            tuple(self.reading.not_communication or config.not_communication),
        )
        ranks = pipeline.wanted_ranks(self.reading)
        return Method(selection=selection, patterns=patterns, ranks=ranks)

    def measure(self, *sides: Side, judges_last: bool = False) -> list[Baseline]:
        """Each side as samples, all measured in the same way."""
        require_one_kind(side.is_snapshot for side in sides)
        stored = [side for side in sides if isinstance(side, Baseline)]
        if len(stored) == len(sides):
            refuse("a baseline file", self.reading, "capture", "backend", "scheduler")
        if isinstance(sides[-1], Baseline) and self.workload is not None:
            refuse("a baseline file", self.workload)
        if sides[0].is_snapshot:
            return [self._of_snapshots(side) for side in sides]
        given = [side if isinstance(side, Baseline) else self.unmeasured(side) for side in sides]
        results = measured(given, self.method(), judges_last)
        for side, result in zip(sides, results, strict=True):
            if self.whole_jobs and isinstance(side, Files):
                self._require_whole_job(side, result, next(iter(stored), None))
        return results

    def _of_snapshots(self, side: Side) -> Baseline:
        from tracegraph.cli import snapshots

        if isinstance(side, Baseline):
            snapshots.refuse_options(self.filters, self.reading)
            return measured([side], self.method(for_snapshots=True))[0]
        batch = self._batches[side] = snapshots.read_all(side.found, self.filters, self.reading)
        results, ranks = zip(*((entry.result, entry.rank) for entry in batch.entries), strict=True)
        return of_snapshots(results, ranks)

    def unmeasured(self, files: Files) -> Unmeasured:
        ranks = [word for text in self.reading.rank or () for word in ("--rank", text)]
        captures = [word for path in self.reading.capture or () for word in ("--capture", path)]
        return Unmeasured(
            partial(self._sample, files),
            can_be_read_again=all(each.size_bytes is not None for each in files.found.sources),
            arguments=(*files.paths, *ranks, *captures),
        )

    def reading_with(self, patterns: KindPatterns) -> Reading:
        added, excluded = map(list, patterns)
        return replace(self.reading, communication=added, not_communication=excluded)

    def _sample(
        self, files: Files, selection: Selection, patterns: KindPatterns
    ) -> list[RankSamples]:
        """A comparison of part of a job would mislead, so any unreadable trace ends it."""
        sample = partial(rank_samples, selection=selection, workload=self.workload)
        is_repeat = files in self._batches
        batch = pipeline.read(files.found, self.reading_with(patterns), sample, quietly=is_repeat)
        pipeline.finish(self.reading, batch)
        self._require_no_lost_trace(files.found, batch)
        self._batches[files] = batch
        return [entry.result for entry in batch.entries]

    def _require_whole_job(self, files: Files, side: Baseline, stored: Baseline | None) -> None:
        if files.is_one_choice and (len(files.found.sources) == 1 or len(side.ranks) == 1):
            return
        wanted = pipeline.wanted_ranks(self.reading) or refusals.expected_ranks(stored, side)
        refusals.require_ranks(
            side, files.paths[0] if len(files.paths) == 1 else "the input", wanted
        )

    def _require_no_lost_trace(self, found: Discovery, batch: Batch[RankSamples]) -> None:
        for entry in batch.entries:
            if NO_SLICES in entry.result.damage:
                raise ReadError(f"{entry.path}: it has no slices to compare. Record it again.")
        for path, why in pipeline.lost_traces(found, batch, self.reading):
            raise ReadError(f"{path}: {why} Without it, the comparison would be incomplete.")

    def warnings_dict(self) -> dict[str, Any]:
        return pipeline.warnings_dict(*self._batches.values())
