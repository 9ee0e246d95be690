"""Predict a whole job's step time after a change."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from tracegraph.core.analyses.job.changes import JobChange, require_matches
from tracegraph.core.analyses.job.critical_path import RankTime, path_by_rank
from tracegraph.core.analyses.job.straggler import find_straggler
from tracegraph.core.base.arrays import Bools, median, percent
from tracegraph.core.base.errors import UsageError
from tracegraph.core.base.results import RANKED
from tracegraph.core.derived.selection import Selection
from tracegraph.core.diagnosis.what_if import asked_change, find_match
from tracegraph.core.job.matching import Job
from tracegraph.core.job.presence import ranges_text
from tracegraph.core.job.summary import summarise
from tracegraph.core.model.trace import Trace
from tracegraph.core.replay.job import Edit, JobGraph
from tracegraph.core.replay.peers import Peers
from tracegraph.core.replay.skeleton import Part

SHOWN_RANKS = 3


@dataclass(frozen=True, kw_only=True)
class JobScenario:
    change: str
    predicted_ns: int
    saved_ns: int
    saved_pct: float
    path_ranks: tuple[RankTime, ...]  # the ranks with the most of the new critical path


@dataclass(frozen=True, kw_only=True)
class JobWhatIf:
    """Medians over the steps, each as long as on its slowest rank."""

    rank_count: int
    iteration_count: int
    recorded_ns: int
    predicted_ns: int  # under the given change; without one, the replay of the job as it is
    change: str | None
    scenarios: tuple[JobScenario, ...] = field(metadata=RANKED)
    notes: tuple[str, ...]


def _traces_of(job: Job, ranks: Sequence[int], option: str) -> Bools:
    if absent := sorted(set(ranks) - set(job.numbers.tolist())):
        present = ranges_text(sorted(set(job.numbers.tolist()) - {-1})) or "unknown"
        raise UsageError(
            f"{option}: there is no rank {ranges_text(absent)}. The ranks are: {present}"
        )
    return np.isin(job.numbers, ranks)


def _edit(peers: Peers, change: JobChange, confined: Bools) -> Edit:
    graph, job = peers.graph, peers.graph.job
    scale, earlier_ns = np.ones((len(graph.closing), len(Part))), None
    if change.fix_ranks:
        fixed = _traces_of(job, change.fix_ranks, "--fix-rank")
        if fixed.all():
            raise UsageError("--fix-rank needs other ranks, to take as the peers")
        fix = peers.fix(fixed & confined)
        scale, earlier_ns = scale if fix.scale is None else fix.scale, fix.earlier_ns
    if change.balance:
        scale[:, Part.COMPUTE] *= peers.balance(scale[:, Part.COMPUTE])
    scale[~confined[graph.window_trace]] = 1
    own = [
        np.ones(s.collective_nodes.shape[1]) if s.transfer_scale is None else s.transfer_scale
        for s in graph.skeletons
    ]
    wanted = np.where(confined[job.trace], np.concatenate(own) / (change.network or 1), 1)
    # A transfer is as quick as its slowest member allows.
    transfer_scale = np.zeros(len(job.trace))
    np.maximum.at(transfer_scale, job.instance, wanted)
    return Edit(scale=scale, earlier_ns=earlier_ns, transfer_scale=transfer_scale[job.instance])


def _scenario(graph: JobGraph, edit: Edit, title: str) -> JobScenario:
    outcome = graph.replay(edit)
    recorded, predicted = (
        median(graph.step_ns(w)) for w in (graph.recorded_wall_ns, outcome.wall_ns)
    )
    return JobScenario(
        change=title,
        predicted_ns=predicted,
        saved_ns=recorded - predicted,
        saved_pct=percent(recorded - predicted, recorded),
        path_ranks=path_by_rank(graph, outcome)[:SHOWN_RANKS],
    )


def _standard_scenarios(peers: Peers) -> Iterator[JobScenario]:
    graph, everyone = peers.graph, np.ones(len(peers.role), bool)
    changes = [JobChange(balance=True), JobChange(network=2)]
    if found := find_straggler(peers).straggler:
        changes.append(JobChange(fix_ranks=tuple(sorted((found.rank, *found.tied_ranks)))))
    for change in changes:
        yield _scenario(graph, _edit(peers, change, everyone), str(change))
    for title, part, factor in (
        ("all compute 2x as fast", Part.COMPUTE, 0.5),
        ("no data loading", Part.DATA_LOADING, 0),
    ):
        if graph.totals_ns[graph.judged, part].any():
            scale = np.ones(graph.totals_ns.shape)
            scale[:, part] = factor
            yield _scenario(graph, Edit(scale=scale), title)


def predict(job: Job, change: JobChange) -> JobWhatIf:
    """The job's summaries must have been made with `change.own`."""
    confined = _traces_of(job, change.on_ranks, "--on-rank") | (not change.on_ranks)
    graph = JobGraph(job, confined)
    peers, title = Peers(graph), str(change)
    if title:
        scenarios = [_scenario(graph, _edit(peers, change, confined), title)]
    else:
        scenarios = sorted(_standard_scenarios(peers), key=lambda scenario: scenario.predicted_ns)
    return JobWhatIf(
        rank_count=len(set(job.numbers.tolist())),
        iteration_count=graph.iteration_count,
        recorded_ns=median(graph.step_ns(graph.recorded_wall_ns)),
        predicted_ns=scenarios[0].predicted_ns
        if title
        else median(graph.step_ns(graph.unchanged.wall_ns)),
        change=title or None,
        scenarios=tuple(scenarios),
        notes=job.doubts,
    )


def job_what_if(
    traces: Iterable[Trace],
    selection: Selection | None = None,
    *,
    fix_rank: int | Iterable[int] = (),
    balance: bool = False,
    network: float | None = None,
    on_rank: int | Iterable[int] = (),
    speedup: Mapping[str, float] | Iterable[tuple[str, float]] = (),
    remove: str | Iterable[str] = (),
    no_host_overhead: bool = False,
    no_data_loading: bool = False,
    no_communication: bool = False,
    no_host_syncs: bool = False,
    python_frames: bool = False,
) -> JobWhatIf:
    """`what_if` for all the ranks of a job together. They must be loaded with args="nccl"."""
    own = asked_change(
        speedup,
        remove,
        python_frames,
        no_host_overhead=no_host_overhead,
        no_data_loading=no_data_loading,
        no_communication=no_communication,
        no_host_syncs=no_host_syncs,
    )
    fixed, confined = (
        (r,) if isinstance(r, int) else tuple(sorted(r)) for r in (fix_rank, on_rank)
    )
    change = JobChange(
        own=own, fix_ranks=fixed, balance=balance, network=network, on_ranks=confined
    )
    listed = [traces] if isinstance(traces, Trace) else list(traces)
    require_matches(
        [find_match(t, pattern, own.python_frames) for pattern, _ in own.speedups] for t in listed
    )
    return predict(Job([summarise(trace, selection, change=own) for trace in listed]), change)
