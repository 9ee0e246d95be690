"""One dependency graph for a whole job: the ranks' skeletons, joined at their communication."""

from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import (
    INT_MIN,
    Bools,
    Floats,
    Ints,
    blocks,
    distinct_count,
    factorize,
    groups,
    run_ends,
)
from tracegraph.core.job.matching import Job
from tracegraph.core.replay.meetings import join_ranks
from tracegraph.core.replay.skeleton import Part, Skeleton

# On a path, beside the parts of a rank's own time.
TRANSFER, LATE_START = len(Part), len(Part) + 1
PATH_PARTS = (*(part.name.lower() for part in Part), "transfer", "late_start")


@dataclass(frozen=True, eq=False, kw_only=True)
class Edit:
    """What a replay changes."""

    scale: Floats | None = None  # a row for each window of each trace, a column for each `Part`
    earlier_ns: Ints | None = None  # by how much each trace starts earlier
    transfer_scale: Floats | float = 1  # for each instance


class Outcome(NamedTuple):
    parts_ns: Floats  # of each edge, by `PATH_PARTS`
    weight_ns: Ints
    time_ns: Ints
    wall_ns: Ints  # of each window of each trace


def _topological_order(source: Ints, target: Ints, time_ns: Ints) -> Ints:
    """Each node's place. A cycle, which only a wrong match can make, opens at its earliest node."""
    by_source = np.argsort(source, kind="stable")
    begin = np.searchsorted(source[by_source], np.arange(len(time_ns) + 1)).tolist()
    follower, unmet = (
        target[by_source].tolist(),
        np.bincount(target, minlength=len(time_ns)).tolist(),
    )
    place, count = [-1] * len(time_ns), 0
    for seed in [0, *np.argsort(time_ns, kind="stable").tolist()]:
        ready = [seed]
        while ready:
            if place[node := ready.pop()] >= 0:
                continue
            place[node], count = count, count + 1
            for after in follower[begin[node] : begin[node + 1]]:
                unmet[after] -= 1
                if not unmet[after]:
                    ready.append(after)
    return np.array(place, np.int64)


class JobGraph:
    """Node 0 is the origin. Windows are numbered through all the traces, in their order.

    A step is one iteration of one set of connected ranks, and is as long as on its slowest rank.
    """

    def __init__(self, job: Job, changed: Bools | None = None) -> None:
        """`changed` marks the traces that take part as a what-if changed them."""
        self.job = job
        self.skeletons: list[Skeleton] = [r.skeleton for r in job.ranks if r.skeleton is not None]
        self._lay_out()
        self._join(np.zeros(len(job.ranks), bool) if changed is None else changed)
        self.judged, self.step = self._steps()
        self.step_count = int(self.step.max()) + 1
        # 0 without markers, where each trace is one window.
        self.iteration_count = self.step_count if job.ranks[0].times.iteration_count else 0

    def _column(self, name: str) -> Ints:
        return np.concatenate([getattr(own, name) for own in self.skeletons])

    def _lay_out(self) -> None:
        job, skeletons = self.job, self.skeletons
        nodes, windows = (
            np.array([len(getattr(s, name)) for s in skeletons]) for name in ("time_ns", "closing")
        )
        self.origin, self.first_window = 1 + np.cumsum(nodes) - nodes, np.cumsum(windows) - windows
        self.window_trace = np.repeat(np.arange(len(windows)), windows)
        self.closing = self._column("closing") + self.origin[self.window_trace]
        self.opening = self.origin + [own.opening for own in skeletons]
        self.recorded_wall_ns, self.iteration = self._column("wall_ns"), self._column("iteration")
        self.totals_ns, self.amounts = self._column("totals_ns"), self._column("amounts")
        zero, component = (
            np.array([r.zero_ns for r in job.ranks]) - job.clocks.offset_ns,
            job.clocks.component,
        )
        earliest = zero.copy()
        np.minimum.at(earliest, component, zero)
        self.start_ns = zero - earliest[component]
        self._time_ns = np.append(0, self._column("time_ns") + np.repeat(self.start_ns, nodes))
        self._window = np.append(0, self._column("window") + np.repeat(self.first_window, nodes))

    def _join(self, changed: Bools) -> None:
        job, time_ns = self.job, self._time_ns
        nodes = np.concatenate([own.collective_nodes for own in self.skeletons], axis=1)
        nodes = np.where(nodes >= 0, nodes + self.origin[job.trace], -1)
        links, met_ns = join_ranks(job, nodes, time_ns)
        chosen = [
            own.changed if is_changed and own.changed else own.recorded
            for own, is_changed in zip(self.skeletons, changed, strict=True)
        ]
        source, target, own_ns = map(np.concatenate, zip(*chosen, strict=True))
        shift = np.repeat(self.origin, [len(own.source) for own in chosen])
        edges = len(source), len(links.source), len(self.origin)
        is_own, is_link, is_start = (np.repeat(np.arange(3), edges) == kind for kind in range(3))
        source = np.concatenate([source + shift, links.source, 0 * self.origin])
        target = np.concatenate([target + shift, links.target, self.origin])
        parts_ns = np.zeros((len(source), len(PATH_PARTS)))
        parts_ns[is_own, : len(Part)] = own_ns
        parts_ns[is_link, TRANSFER], parts_ns[is_start, LATE_START] = (
            links.transfer_ns,
            self.start_ns,
        )
        residual, row, window = (np.zeros(len(source), np.int64) for _ in range(3))
        residual[is_link], row[is_link] = links.residual_ns, links.row
        window[~is_link], window[is_link] = (
            self._window[target[~is_link]],
            self._window[nodes[2, links.row]],
        )
        self.time_ns = np.append(time_ns, met_ns)
        place = _topological_order(source, target, self.time_ns)
        kept = np.flatnonzero(place[source] < place[target])
        kept = kept[np.argsort(place[target[kept]], kind="stable")]
        self.source, self.target, self.edge_window = source[kept], target[kept], window[kept]
        self._parts_ns, self._residual_ns, self._row = parts_ns[kept], residual[kept], row[kept]
        self._is_start = is_start[kept]

    def _steps(self) -> tuple[Ints, Ints]:
        """The windows that are complete on all connected traces, and the step of each."""
        component = self.job.clocks.component
        windows = np.concatenate(
            [s.complete + at for s, at in zip(self.skeletons, self.first_window, strict=True)]
        )
        trace = self.window_trace[windows]
        members = np.bincount(component)[component[trace]]
        step, _ = factorize(component[trace], self.iteration[windows])
        is_common = distinct_count(step, trace) == members
        has_common = np.bincount(component[trace], is_common)[component[trace]] > 0
        judged = is_common | ~has_common
        return windows[judged], factorize(step[judged])[0]

    def _times(self, weight_ns: Ints) -> Ints:
        unreached = INT_MIN // 2
        start = np.where(
            np.bincount(self.target, minlength=len(self.time_ns)) > 0, unreached, self.time_ns
        )
        time = start.tolist()
        for block in blocks(len(weight_ns)):
            columns = (self.source[block], self.target[block], weight_ns[block])
            for source, target, weight in zip(
                *(column.tolist() for column in columns), strict=True
            ):
                if (reached := time[source] + weight) > time[target]:
                    time[target] = reached
        return np.array(time, np.int64)

    def replay(self, edit: Edit) -> Outcome:
        parts_ns = self._parts_ns.copy()
        if edit.scale is not None:
            parts_ns[:, : len(Part)] *= edit.scale[self.edge_window]
        if edit.earlier_ns is not None:
            trace = self.window_trace[self.edge_window[self._is_start]]
            parts_ns[self._is_start, LATE_START] -= edit.earlier_ns[trace]
        if len(self.job.trace):
            parts_ns[:, TRANSFER] *= np.broadcast_to(edit.transfer_scale, len(self.job.trace))[
                self._row
            ]
        weight_ns = np.rint(parts_ns.sum(1)).astype(np.int64) + self._residual_ns
        time_ns = self._times(weight_ns)
        gain = self.time_ns - time_ns
        closes = gain[self.closing]
        opens = np.roll(closes, 1)
        opens[self.first_window] = gain[self.opening]
        return Outcome(
            parts_ns, weight_ns, time_ns, np.maximum(self.recorded_wall_ns - closes + opens, 0)
        )

    @cached_property
    def unchanged(self) -> Outcome:
        return self.replay(Edit())

    def step_ns(self, wall_ns: Ints) -> Ints:
        longest = np.zeros(self.step_count, np.int64)
        np.maximum.at(longest, self.step, wall_ns[self.judged])
        return longest

    def steps_with(self, traces: Ints) -> Ints:
        return np.unique(self.step[np.isin(self.window_trace[self.judged], traces)])

    def _paths(self, outcome: Outcome) -> Iterator[tuple[int, float]]:
        """Back from the end of each step on its slowest rank: each edge, and its share in the step."""
        _, weight_ns, time_ns, wall_ns = outcome
        tight = np.flatnonzero(time_ns[self.source] + weight_ns == time_ns[self.target])
        tight = tight[run_ends(self.target[tight])]
        deciding = np.full(len(time_ns), -1)
        deciding[self.target[tight]] = tight
        for _, at in groups(self.step):
            window = self.judged[at[wall_ns[self.judged[at]].argmax()]]
            node = self.closing[window]
            start = time_ns[node] - wall_ns[window]
            while time_ns[node] > start and (edge := int(deciding[node])) >= 0:
                yield edge, min((time_ns[node] - start) / max(weight_ns[edge], 1), 1)
                node = self.source[edge]

    def path_ns(self, outcome: Outcome) -> Floats:
        """The steps' critical paths: a row for each window, and a column for each of `PATH_PARTS`."""
        found = np.zeros((len(self.closing), len(PATH_PARTS)))
        edge, share = np.array([*self._paths(outcome)]).reshape(-1, 2).T
        edges = edge.astype(np.int64)
        np.add.at(found, self.edge_window[edges], outcome.parts_ns[edges] * share[:, None])
        return found
