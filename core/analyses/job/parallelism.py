"""How a job is split: its pipeline's stages and bubble, and what its groups look like."""

from collections import defaultdict
from dataclasses import dataclass

import numpy as np

from tracegraph.core.base.arrays import Ints, factorize, groups, percent
from tracegraph.core.job.matching import Job
from tracegraph.core.job.stages import transfers
from tracegraph.core.replay.peers import Peers
from tracegraph.core.replay.skeleton import Part
from tracegraph.core.semantics.collectives import POINT_TO_POINT, Operation, parallelism_in_name

REDUCTIONS = (Operation.ALL_REDUCE, Operation.REDUCE_SCATTER)
# Gradients are reduced in the backward pass. A group that reduces this often earlier splits layers.
EARLY_REDUCTION_SHARE = 0.15
# A group that never moves more than this carries losses, norms and barriers.
SMALL_BYTES = 4096


@dataclass(frozen=True, kw_only=True)
class Stage:
    """Per iteration, as medians over its ranks."""

    stage: int
    ranks: tuple[int, ...]
    compute_ns: int
    bubble_ns: int  # the rest of the step, less the exposed transfers of its collectives
    bubble_pct: float


@dataclass(frozen=True, kw_only=True)
class Pipeline:
    slowest_stage: int
    microbatch_count: int
    bubble_pct: float  # the mean over the stages
    ideal_bubble_pct: float  # (p - 1) / (m + p - 1)
    stages: tuple[Stage, ...]


@dataclass(frozen=True, kw_only=True)
class Parallelism:
    kind: str  # "data", "tensor", "pipeline", "expert", "other" or "unknown"
    group_count: int | None
    group_size: int | None
    exposed_communication_ns: int  # per iteration, as the mean over the ranks that take part


def pipeline(peers: Peers) -> Pipeline | None:
    graph, job, by_stage = peers.graph, peers.graph.job, list(peers.stages())
    if not by_stage:
        return None
    compute = peers.per_step(peers.figures)[:, Part.COMPUTE]
    wall = peers.per_step(graph.recorded_wall_ns.astype(float))
    collectives = np.flatnonzero(job.judged & ~job.is_operation(POINT_TO_POINT))
    moving = job.per_step_ns(collectives, np.minimum(job.transfer_ns, job.exposed_ns))
    bubble = np.maximum(wall - compute - moving, 0)
    stages = tuple(
        Stage(
            stage=number,
            ranks=tuple(sorted(set(job.numbers[traces].tolist()))),
            compute_ns=round(np.median(compute[traces])),
            bubble_ns=round(np.median(bubble[traces])),
            bubble_pct=percent(np.median(bubble[traces]), np.median(wall[traces])),
        )
        for number, traces in enumerate(by_stage)
    )
    sender, receiver = (job.trace[rows] for rows in transfers(job))
    is_first_hop = (peers.stage[sender] == 0) & (peers.stage[receiver] == 1)
    sent = np.bincount(sender[is_first_hop], minlength=len(job.ranks)) / job.step_counts
    microbatches = max(round(np.median(sent[by_stage[0]])), 1)
    return Pipeline(
        slowest_stage=max(stages, key=lambda stage: stage.compute_ns).stage,
        microbatch_count=microbatches,
        bubble_pct=round(float(np.mean([stage.bubble_pct for stage in stages])), 2),
        ideal_bubble_pct=percent(len(stages) - 1, microbatches + len(stages) - 1),
        stages=stages,
    )


def _looks_like(job: Job, rows: Ints, stage: Ints, is_early: Ints) -> str:
    """`rows` are the collectives of one group, or its transfers."""
    indexes, index = np.unique(job.collective[rows], return_inverse=True)
    kinds = [job.collectives[at] for at in indexes.tolist()]
    stages = np.unique(stage[job.trace[rows]])
    if not job.is_known[rows[0]]:
        return "unknown"
    if kinds[0].operation in POINT_TO_POINT:
        return "pipeline" if stages.max() >= 0 else "other"
    if named := parallelism_in_name(f"{kinds[0].group} {kinds[0].description}"):
        return named
    if len(stages) > 1 or all(
        k.size_bytes is not None and k.size_bytes <= SMALL_BYTES for k in kinds
    ):
        return "other"
    operation = np.array([kind.operation for kind in kinds])[index]
    if (
        2 * job.transfer_ns[rows[operation == Operation.ALL_TO_ALL]].sum()
        > job.transfer_ns[rows].sum()
    ):
        return "expert"
    reductions = rows[np.isin(operation, REDUCTIONS)]
    if not reductions.size:
        return "other"
    is_exposed = 2 * job.exposed_ns[reductions].sum() >= job.duration_ns[reductions].sum()
    return (
        "tensor" if is_exposed and is_early[reductions].mean() >= EARLY_REDUCTION_SHARE else "data"
    )


def parallelism(job: Job, stage: Ints) -> tuple[Parallelism, ...]:
    """The groups by what they look like, the most exposed first."""
    rows, is_early = np.flatnonzero(job.judged), job.column("is_early")
    if not rows.size or len(job.ranks) < 2:
        return ()
    named = job.numbered("group", "members")
    group, _ = factorize(named, job.is_operation(POINT_TO_POINT), job.is_known)
    by_kind = defaultdict(list)
    for _, at in groups(group[rows]):
        by_kind[_looks_like(job, rows[at], stage, is_early)].append(rows[at])
    kinds = []
    for kind, members in by_kind.items():
        own = np.concatenate(members)
        sizes = {job.collectives[job.collective[each[0]]].group_size for each in members}
        exposed = job.per_step_ns(own, job.exposed_ns)[np.unique(job.trace[own])]
        has_groups = kind != "unknown" and None not in sizes
        kinds.append(
            Parallelism(
                kind=kind,
                group_count=len(members) if has_groups else None,
                group_size=sizes.pop() if has_groups and len(sizes) == 1 else None,
                exposed_communication_ns=int(exposed.mean()),
            )
        )
    return tuple(sorted(kinds, key=lambda entry: -entry.exposed_communication_ns))
