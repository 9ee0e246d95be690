"""A baseline: one or more runs of a job, each as per-iteration samples."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import compress

import numpy as np

from tracegraph.core.analyses.compare.callers import Callers, scaled_sum
from tracegraph.core.analyses.compare.kinds import KindPatterns, format_1_patterns
from tracegraph.core.analyses.compare.metrics import BUSY, COUNTS, KERNELS, PEAK, WALL
from tracegraph.core.analyses.compare.samples import (
    CHOSEN_MARKERS,
    RankSamples,
    StepKind,
    rank_samples,
)
from tracegraph.core.analyses.compare.tables import NameTable, divide_up, mean_over_ranks
from tracegraph.core.analyses.job.presence import missing_ranks, run_numbers
from tracegraph.core.analyses.throughput import Workload
from tracegraph.core.base.arrays import Bools, Ints
from tracegraph.core.base.errors import UsageError
from tracegraph.core.derived.selection import Selection
from tracegraph.core.model.meaning import with_communication
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.accelerators import UNKNOWN

VERSION = 2
# Under the first rules an iteration was only what a marker spans, and none was inferred.
STEP_RULES = 2
# No rule names a stall, so the file can leave out the shortest ones. Nor need it list every marker.
MAX_STALL_NAMES, MAX_STEP_NAMES = 100, 20
# A job is as slow, and as short of memory, as its worst rank. Everything else is a mean.
WORST_RANK = (WALL, "iteration.host", PEAK)


@dataclass(frozen=True, eq=False, kw_only=True)
class Run:
    ranks: tuple[int, ...]
    iterations: tuple[int, ...] | None
    damage: tuple[str, ...]
    peak_bytes: int | None = None  # also outside the complete iterations
    flops_coverage_pct: int | None = None  # of kernel time, on the rank with the least
    metrics: dict[str, Ints]
    tables: dict[str, NameTable]  # each covers the last samples; from format 2 on, all of them
    callers: dict[str, Callers] = field(default_factory=dict)  # not stored in the file
    step_kinds: tuple[StepKind, ...] | None = None  # of a server

    def only(self, chosen: Bools) -> "Run":
        """The chosen iterations alone."""
        return replace(
            self,
            iterations=tuple(compress(self.iterations or (), chosen)),
            step_kinds=tuple(compress(self.step_kinds or (), chosen)),
            metrics={name: values[chosen] for name, values in self.metrics.items()},
            tables={key: table.only(chosen) for key, table in self.tables.items()},
        )

    @property
    def size(self) -> int:
        return len(self.metrics[WALL])


@dataclass(frozen=True, eq=False, kw_only=True)
class Baseline:
    """Several accelerator types or models are joined by " + "."""

    version: int = VERSION  # the format that it was recorded in, which tells what it lacks
    accelerator_type: str
    accelerator_model: str | None
    world_size: int | None
    device_count: int  # in one trace
    step_marker: str | None
    step_source: str | None = None
    step_names: tuple[str, ...] = ()
    communication: tuple[str, ...]
    not_communication: tuple[str, ...] = ()
    runs: tuple[Run, ...]
    step_rules: int = STEP_RULES
    # Of traces, where it differs: the same with only what their markers span. Not stored.
    as_marked: "Baseline | None" = None

    @property
    def accelerator(self) -> str:
        unnamed = (
            "no known accelerator" if self.accelerator_type == UNKNOWN else self.accelerator_type
        )
        return self.accelerator_model or unnamed

    @property
    def has_iterations(self) -> bool:
        return self.runs[0].iterations is not None

    @property
    def has_device_time(self) -> bool:
        return all(BUSY in run.metrics for run in self.runs)

    @property
    def damage(self) -> tuple[str, ...]:
        """Why its figures may be too low. An accelerator without any work was not recorded."""
        found = {code for run in self.runs for code in run.damage}
        expected = self.accelerator_type != UNKNOWN or any(BUSY in r.metrics for r in self.runs)
        if expected and not self.has_device_time:
            found.add("no_device_timing")
        return tuple(sorted(found))

    @property
    def ranks(self) -> tuple[int, ...]:
        return tuple(sorted({rank for run in self.runs for rank in run.ranks}))

    @property
    def missing_ranks(self) -> tuple[int, ...]:
        """The ranks of the job that some run lacks."""
        recorded = {run.ranks for run in self.runs if run.ranks}
        return tuple(
            sorted({r for ranks in recorded for r in missing_ranks(ranks, self.world_size)})
        )

    @property
    def flops_coverage_pct(self) -> int | None:
        return _least(run.flops_coverage_pct for run in self.runs)

    @property
    def kind_patterns(self) -> KindPatterns:
        """The patterns under which a trace's kernels have the kinds that were recorded here."""
        if self.version > 1:
            return KindPatterns(self.communication, self.not_communication)
        names = (name for run in self.runs for name in run.tables["kernel"].names)
        return format_1_patterns(names, self.communication)

    def means(self, table: str, key: str) -> dict[str, float]:
        """Each name's mean per iteration. Unlike medians, these add up to the total."""
        means: dict[str, float] = defaultdict(float)
        for run in self.runs:
            for name, mean in run.tables[table].means(key).items():
                means[name] += mean / len(self.runs)
        return dict(means)


def _least(values: Iterable[int | None]) -> int | None:
    return min((value for value in values if value is not None), default=None)


def _common_samples(ranks: Sequence[RankSamples]) -> tuple[tuple[int, ...] | None, list[Ints]]:
    """The iterations that are complete on every rank, and where each rank has them."""
    first = ranks[0].iterations
    if first is None or len(ranks) == 1:
        return first, [np.arange(len(rank.metrics[WALL])) for rank in ranks]
    places = [{index: i for i, index in enumerate(rank.iterations or ())} for rank in ranks]
    common = [index for index in places[0] if all(index in place for place in places)]
    if common:
        return tuple(common), [np.array([place[i] for i in common]) for place in places]
    count = min(map(len, places))  # ranks that number their steps differently
    return first[:count], [np.arange(count)] * len(ranks)


def _over_ranks(name: str, values: Ints) -> Ints:
    """`values` has a row for each rank."""
    if name in WORST_RANK:
        worst: Ints = values.max(0)
        return worst
    # Format 1 rounded the number of kernels down, and its files must still compare.
    if name in COUNTS and name != KERNELS:
        # Divided first, since the FLOPs of a large job add up to more than 64 bits.
        quotient, remainder = np.divmod(values, len(values))
        count: Ints = quotient.sum(0) + divide_up(remainder.sum(0), len(values))
        return count
    mean: Ints = values.sum(0) // len(values)
    return mean


def _run(ranks: Sequence[RankSamples]) -> Run:
    iterations, places = _common_samples(ranks)
    metrics = {
        name: _over_ranks(
            name, np.array([r.metrics[name][at] for r, at in zip(ranks, places, strict=True)])
        )
        for name in ranks[0].metrics
        if all(name in rank.metrics for rank in ranks)
    }
    tables = {
        key: mean_over_ranks([rank.tables[key] for rank in ranks], places)
        for key in ranks[0].tables
    }
    tables["host"] = tables["host"].largest("time", MAX_STALL_NAMES)
    damage = {code for rank in ranks for code in rank.damage}
    if len({BUSY in rank.metrics for rank in ranks}) > 1:
        damage.add("no_device_timing")
    return Run(
        ranks=tuple(sorted(rank.rank for rank in ranks if rank.rank is not None)),
        iterations=iterations,
        damage=tuple(sorted(damage)),
        peak_bytes=max(rank.peak_bytes or 0 for rank in ranks) if PEAK in metrics else None,
        flops_coverage_pct=_least(rank.flops_coverage_pct for rank in ranks),
        metrics=metrics,
        tables=tables,
        step_kinds=(kinds := ranks[0].step_kinds) and tuple(kinds[at] for at in places[0].tolist()),
        callers={
            kind: scaled_sum((rank.callers[kind] for rank in ranks), len(ranks))
            for kind in ranks[0].callers
        },
    )


def combine(
    ranks: Sequence[RankSamples],
    communication: Iterable[str] = (),
    not_communication: Iterable[str] = (),
) -> Baseline:
    """Distinct ranks are one job. A rank that comes again belongs to the next run."""
    communication, not_communication = tuple(communication), tuple(not_communication)
    as_marked = None
    if any(rank.as_marked for rank in ranks):
        marked = [rank.as_marked or rank for rank in ranks]
        with suppress(UsageError):
            as_marked = replace(combine(marked, communication, not_communication), step_rules=1)
    if len({rank.iterations is None for rank in ranks}) != 1:
        if as_marked is not None:
            return as_marked  # steps could be inferred in only some of the traces
        raise UsageError(
            "some of these traces have iterations and some have none, so they do not compare"
            if ranks
            else "no trace was given"
        )
    sizes = {rank.world_size for rank in ranks} - {None}
    if len(sizes) > 1:
        raise UsageError("these traces have different world sizes. Give the traces of one job.")
    jobs = defaultdict(list)
    for rank, run in zip(ranks, run_numbers(rank.rank for rank in ranks), strict=True):
        jobs[run].append(rank)
    models = sorted({rank.accelerator_model or "" for rank in ranks} - {""})
    sources = {rank.step_source for rank in ranks}
    return Baseline(
        accelerator_type=" + ".join(sorted({rank.accelerator_type for rank in ranks})),
        accelerator_model=" + ".join(models) or None,
        world_size=next(iter(sizes), None),
        device_count=max(rank.device_count for rank in ranks),
        step_marker=ranks[0].step_marker,
        step_source=CHOSEN_MARKERS if CHOSEN_MARKERS in sources else ranks[0].step_source,
        step_names=tuple(sorted({n for rank in ranks for n in rank.step_names})[:MAX_STEP_NAMES]),
        communication=communication,
        not_communication=not_communication,
        runs=tuple(map(_run, jobs.values())),
        as_marked=as_marked,
    )


Side = Baseline | Trace | Iterable[Trace]


def measured_like(
    traces: Side, selection: Selection | None, other: Side | None, workload: Workload | None = None
) -> Baseline:
    """Where the other side is a baseline, its step marker and patterns are used again."""
    if isinstance(traces, Baseline):
        return traces
    selection = selection or Selection()
    patterns = KindPatterns()
    if isinstance(other, Baseline):
        selection = replace(selection, step_marker=selection.step_marker or other.step_marker)
        patterns = other.kind_patterns
    listed = [traces] if isinstance(traces, Trace) else traces
    ranks = [
        rank_samples(with_communication(trace, *patterns), selection, workload) for trace in listed
    ]
    return combine(ranks, *patterns)


def baseline(traces: Side, selection: Selection | None = None) -> Baseline:
    """The baseline of a trace, or of the traces of a job and its repeated runs."""
    return measured_like(traces, selection, None)
