"""Who holds the job up: follow the waits to their source, and replay the job without the fault."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Bools, Floats, Ints, median, percent
from tracegraph.core.base.results import NamedTime
from tracegraph.core.base.units import format_ns
from tracegraph.core.replay.job import LATE_START, PATH_PARTS, Edit
from tracegraph.core.replay.peers import Peers
from tracegraph.core.replay.skeleton import Part

# A straggler costs the job this share of a step, and half of that in more than half of the steps.
LEAST_COST_SHARE = 0.05
# Ranks are named with it if they have this share of its excess.
TIE_SHARE = 0.75
# A stage is heavy if it has this much more compute than the median one.
LEAST_STAGE_EXCESS = 0.04
# What it does more of is named if that explains this share of its excess on the path.
LEAST_EXCESS_SHARE = 0.15
# It has more work if more kernels or larger inputs explain this share of its extra time.
MORE_WORK_SHARE = 0.3
VARYING, HEAVY_STAGE = "varying", "heavy_stage"
_KINDS = {
    Part.COMPUTE: "slow_device",
    Part.MEMORY: "slow_device",
    Part.DATA_LOADING: "slow_loader",
    Part.HOST: "slow_host",
    Part.OTHER: "unexplained",
    LATE_START: "late_start",
}


@dataclass(frozen=True, kw_only=True)
class Straggler:
    rank: int
    tied_ranks: tuple[int, ...]  # others with the same fault
    kind: str
    cost_ns: int  # per iteration: what the replay saves when these run like their peers
    cost_pct: float
    consistency_pct: float  # the share of iterations in which it costs the job
    iteration_count: int
    more_of: tuple[NamedTime, ...]  # per iteration, beyond its peers' median


class Verdict(NamedTuple):
    straggler: Straggler | None
    imbalance: str | None  # the straggler's kind, or VARYING
    reason: str | None  # why there is no straggler


class _Saving(NamedTuple):
    cost_ns: int
    wall_ns: int
    costly_count: int
    step_count: int

    @property
    def matters(self) -> bool:
        return self.cost_ns >= max(LEAST_COST_SHARE * self.wall_ns, 1)


def _saving(peers: Peers, edit: Edit, traces: Ints) -> _Saving:
    graph = peers.graph
    steps = graph.steps_with(traces)
    before, after = (graph.step_ns(o.wall_ns)[steps] for o in (graph.unchanged, graph.replay(edit)))
    costly = before - after >= LEAST_COST_SHARE / 2 * median(before)
    return _Saving(median(before - after), median(before), int(costly.sum()), len(steps))


def _excess(peers: Peers, edit: Edit, path_ns: Floats) -> tuple[Floats, Floats]:
    """For each window and part: the time that an edit takes away, in all and from the path."""
    assert edit.scale is not None and edit.earlier_ns is not None
    graph, own = peers.graph, slice(len(Part))
    in_all, on_path = np.zeros((2, *path_ns.shape))
    in_all[:, own] = graph.totals_ns * (1 - edit.scale)
    on_path[:, own] = path_ns[:, own] * (1 - edit.scale)
    in_all[graph.first_window, LATE_START] = edit.earlier_ns
    on_path[:, LATE_START] = np.minimum(path_ns[:, LATE_START], in_all[:, LATE_START])
    return in_all, on_path


def _has_more_work(own: Floats, usual: Floats, part: int) -> bool:
    """Both are one trace's `Peers.figures`, per step."""
    extra = (own - usual) / np.maximum(usual, 1)
    return bool(extra[-2:].max() >= MORE_WORK_SHARE * extra[part] > 0)


def _described(
    peers: Peers, chosen: Bools, lead: int, path_ns: Floats
) -> tuple[Straggler, _Saving]:
    """`lead` is the chosen trace that the path runs through most."""
    graph, numbers, is_stage = peers.graph, peers.graph.job.numbers, peers.is_whole_stage(chosen)
    edit, is_own = peers.fix(chosen), chosen[graph.window_trace]
    saving = _saving(peers, edit, np.flatnonzero(chosen))
    in_all, on_path = _excess(peers, edit, path_ns)
    own, usual = (
        peers.per_step(f)[lead] for f in (peers.figures, peers.usual(chosen, is_stage)[0])
    )
    excess, blame = peers.per_step(in_all)[lead], on_path[is_own].sum(0)
    excess[: len(Part)] = (own - usual)[: len(Part)]
    if graph.first_window[lead] not in graph.judged or saving.step_count > 1:
        blame[LATE_START] = 0
    part = int(blame.argmax())
    kind = HEAVY_STAGE if is_stage and part == Part.COMPUTE else _KINDS.get(part, "unexplained")
    if not is_stage and part in (Part.COMPUTE, Part.HOST) and _has_more_work(own, usual, part):
        kind = "more_work"
    more_of = [
        NamedTime(name=PATH_PARTS[at], time_ns=round(excess[at]))
        for at in np.argsort(-blame, kind="stable").tolist()
        if excess[at] > 0 and at != Part.OTHER and blame[at] >= LEAST_EXCESS_SHARE * blame.sum() > 0
    ]
    straggler = Straggler(
        rank=int(numbers[lead]),
        tied_ranks=tuple(sorted(set(numbers[chosen].tolist()) - {numbers[lead]})),
        kind=kind,
        cost_ns=max(saving.cost_ns, 0),
        cost_pct=percent(max(saving.cost_ns, 0), saving.wall_ns),
        consistency_pct=percent(saving.costly_count, saving.step_count),
        iteration_count=saving.step_count,
        more_of=tuple(more_of),
    )
    return straggler, saving


def _odd_ranks(peers: Peers, everyone: Edit, path_ns: Floats) -> tuple[Bools, int] | None:
    """The rank whose excess over its peers fills most of the path, and those with the same excess."""
    graph, numbers = peers.graph, peers.graph.job.numbers
    in_all, on_path = _excess(peers, everyone, path_ns)
    excess, blame = peers.per_step(in_all), np.zeros((len(numbers), len(PATH_PARTS)))
    np.add.at(blame, graph.window_trace, on_path)
    # What only one step has, such as a late start among several, is no steady fault.
    blame = np.minimum(blame, excess * graph.step_count) * (numbers >= 0)[:, None]
    lead = int(blame.sum(1).argmax())
    part = blame[lead].argmax()
    if blame[lead, part] <= 0:
        return None
    is_tied = (excess[:, part] >= TIE_SHARE * excess[lead, part]) & (numbers >= 0)
    is_tied &= peers.component == peers.component[lead]
    # An excess that is only noise would tie ranks whose slow steps are all different ones.
    is_tied &= excess[lead, part] >= LEAST_COST_SHARE / 2 * median(
        graph.recorded_wall_ns[graph.judged]
    )
    return np.isin(numbers, [numbers[lead], *numbers[is_tied]]), lead


def _heavy_stage(peers: Peers, path_ns: Floats) -> tuple[Bools, int] | None:
    """The stage with the most compute, and any that is nearly as far above the others."""
    stages = list(peers.stages())
    if len(stages) < 2:
        return None
    compute = peers.per_step(peers.figures)[:, Part.COMPUTE]
    per_stage = np.array([np.sort(compute[traces])[(len(traces) - 1) // 2] for traces in stages])
    usual = np.sort(per_stage)[(len(stages) - 1) // 2]
    excess = per_stage - usual
    if excess.max() <= LEAST_STAGE_EXCESS * usual:
        return None
    chosen = np.isin(peers.stage, np.flatnonzero(excess >= TIE_SHARE * excess.max()))
    on_path = np.bincount(peers.graph.window_trace, path_ns.sum(1))
    return chosen, int(np.where(chosen, on_path, -1).argmax())


def _is_waited_for(peers: Peers, waiting_ns: Ints, wall_ns: int) -> tuple[Bools, int] | None:
    """A rank with much more compute than its peers, which wait for it, on the path or not."""
    nobody = np.zeros(len(waiting_ns), bool)
    excess = peers.per_step(peers.figures - peers.usual(nobody)[0])[:, Part.COMPUTE]
    lead = int(excess.argmax())
    is_peer = peers.role == peers.role[lead]
    chosen = is_peer & (excess >= TIE_SHARE * excess[lead])
    if excess[lead] < max(LEAST_COST_SHARE * wall_ns, 1) or not (is_peer & ~chosen).any():
        return None
    waited_ns = median(waiting_ns[is_peer & ~chosen]) - waiting_ns[lead]
    return (chosen, lead) if 2 * waited_ns >= excess[lead] else None


ONLY_ONE_RANK = Verdict(None, None, "there is only one rank")


def find_straggler(peers: Peers) -> Verdict:
    graph, job = peers.graph, peers.graph.job
    if len(set(job.numbers.tolist())) < 2:
        return ONLY_ONE_RANK
    if not (job.matched & job.judged).any():
        reason = (
            "no collective can be matched across ranks"
            if len(job.trace)
            else "the traces have no collectives"
        )
        return Verdict(None, None, reason)
    path_ns, nobody = graph.path_ns(graph.unchanged), np.zeros(len(job.ranks), bool)
    everyone = peers.like(*peers.usual(nobody), ~nobody)
    suspects = (_odd_ranks(peers, everyone, path_ns), _heavy_stage(peers, path_ns))
    tried = [_described(peers, *suspect, path_ns) for suspect in suspects if suspect]
    found, saving = max(tried, key=lambda pair: pair[1].cost_ns, default=(None, None))
    if found and saving and saving.matters and 2 * saving.costly_count > saving.step_count:
        return Verdict(found, found.kind, None)
    in_all = _saving(peers, everyone, np.arange(len(job.ranks)))
    if found and saving and in_all.matters and 2 * saving.cost_ns > in_all.cost_ns:
        return Verdict(found, found.kind, None)
    if in_all.matters and in_all.step_count > 1:
        reason = (
            f"a different rank is late from step to step, which costs {format_ns(in_all.cost_ns)} "
            f"({percent(in_all.cost_ns, in_all.wall_ns):.0f}%)"
        )
        return Verdict(None, VARYING, reason)
    if suspect := _is_waited_for(
        peers, job.per_step_ns(job.judged, job.waiting_ns), in_all.wall_ns
    ):
        as_if_on_path = np.zeros(path_ns.shape)
        as_if_on_path[:, Part.COMPUTE] = graph.totals_ns[:, Part.COMPUTE]
        found, _ = _described(peers, *suspect, as_if_on_path)
        return Verdict(found, found.kind, None)
    if found and saving and saving.costly_count and 2 * saving.costly_count <= saving.step_count:
        reason = (
            f"no rank is late in most iterations (rank {found.rank}: {saving.costly_count} of "
            f"{saving.step_count})"
        )
        return Verdict(None, None, reason)
    cost_ns = max(saving.cost_ns, 0) if saving else 0
    share = percent(cost_ns, in_all.wall_ns)
    reason = f"the slowest rank costs the others only {format_ns(cost_ns)} ({share:.1f}%)"
    if not cost_ns:
        reason = "in the median step, no rank costs the others time"
    if not job.matched[job.judged].all():
        reason += ", as far as the collectives could be matched"
    return Verdict(None, None, reason)
