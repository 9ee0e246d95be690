"""Which ranks a job's critical path runs through."""

from collections.abc import Iterable
from dataclasses import dataclass, field

import numpy as np

from tracegraph.core.analyses.critical_path import CauseTime
from tracegraph.core.base.arrays import Floats, percent
from tracegraph.core.base.results import RANKED
from tracegraph.core.derived.selection import Selection
from tracegraph.core.job.matching import Job
from tracegraph.core.model.trace import Trace
from tracegraph.core.replay.job import PATH_PARTS, JobGraph, Outcome


@dataclass(frozen=True, kw_only=True)
class RankTime:
    """A rank's time on the path, as the mean over the steps."""

    rank: int | None
    time_ns: int
    share_pct: float
    by_cause: tuple[CauseTime, ...]


@dataclass(frozen=True, kw_only=True)
class JobPath:
    """Means over the steps, each as long as on its slowest rank."""

    rank_count: int
    iteration_count: int
    wall_ns: int
    by_cause: tuple[CauseTime, ...]
    ranks: tuple[RankTime, ...] = field(metadata=RANKED)
    notes: tuple[str, ...]


def _causes(parts_ns: Floats) -> tuple[CauseTime, ...]:
    found = (
        CauseTime(cause=cause, time_ns=round(time_ns), share_pct=percent(time_ns, parts_ns.sum()))
        for cause, time_ns in zip(PATH_PARTS, parts_ns.tolist(), strict=True)
    )
    return tuple(
        sorted((each for each in found if each.time_ns > 0), key=lambda each: -each.time_ns)
    )


def path_by_rank(graph: JobGraph, outcome: Outcome) -> tuple[RankTime, ...]:
    """The largest share first."""
    numbers, rank = np.unique(graph.job.numbers, return_inverse=True)
    parts_ns = np.zeros((len(numbers), len(PATH_PARTS)))
    np.add.at(parts_ns, rank[graph.window_trace], graph.path_ns(outcome) / graph.step_count)
    time_ns = parts_ns.sum(1)
    return tuple(
        RankTime(
            rank=None if numbers[at] < 0 else int(numbers[at]),
            time_ns=round(time_ns[at]),
            share_pct=percent(time_ns[at], time_ns.sum()),
            by_cause=_causes(parts_ns[at]),
        )
        for at in np.argsort(-time_ns, kind="stable")[: np.count_nonzero(time_ns >= 1)].tolist()
    )


def job_path(job: Job) -> JobPath:
    graph = JobGraph(job)
    return JobPath(
        rank_count=len(set(job.numbers.tolist())),
        iteration_count=graph.iteration_count,
        wall_ns=int(graph.step_ns(graph.recorded_wall_ns).mean()),
        by_cause=_causes(graph.path_ns(graph.unchanged).sum(0) / graph.step_count),
        ranks=path_by_rank(graph, graph.unchanged),
        notes=job.doubts,
    )


def job_critical_path(traces: Iterable[Trace], selection: Selection | None = None) -> JobPath:
    """`critical_path` through all the ranks of a job. They must be loaded with args="nccl"."""
    return job_path(Job.of(traces, selection))
