"""One dependency graph for a whole job: the ranks' skeletons, joined at their communication."""

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, distinct_count, factorize
from tracegraph.core.job.matching import Job
from tracegraph.core.replay.meetings import join_ranks
from tracegraph.core.replay.skeleton import Skeleton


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
    `source` and `target` are in the topological `order` of the edges.
    """

    def __init__(self, job: Job) -> None:
        self.job = job
        self.skeletons = [rank for rank in job.ranks if isinstance(rank, Skeleton)]
        self._lay_out()
        self._join()
        self.judged, self.step = self._steps()
        self.step_count = int(self.step.max()) + 1

    def column(self, name: str) -> Ints:
        return np.concatenate([getattr(own, name) for own in self.skeletons])

    def _lay_out(self) -> None:
        job, skeletons = self.job, self.skeletons
        nodes, windows = (
            np.array([len(getattr(s, name)) for s in skeletons]) for name in ("time_ns", "closing")
        )
        self.origin, self.first_window = 1 + np.cumsum(nodes) - nodes, np.cumsum(windows) - windows
        self.window_trace = np.repeat(np.arange(len(windows)), windows)
        self.closing = self.column("closing") + self.origin[self.window_trace]
        self.opening = self.origin + [own.opening for own in skeletons]
        self.recorded_wall_ns, self.iteration = self.column("wall_ns"), self.column("iteration")
        self.totals_ns, self.amounts = self.column("totals_ns"), self.column("amounts")
        zero, component = (
            np.array([r.zero_ns for r in job.ranks]) - job.clocks.offset_ns,
            job.clocks.component,
        )
        earliest = zero.copy()
        np.minimum.at(earliest, component, zero)
        self.start_ns = zero - earliest[component]
        self._time_ns = np.append(0, self.column("time_ns") + np.repeat(self.start_ns, nodes))
        self._window = np.append(0, self.column("window") + np.repeat(self.first_window, nodes))

    def _join(self) -> None:
        """The edges: the ranks' own, then the links between them, then those that start each."""
        job, time_ns = self.job, self._time_ns
        nodes = np.concatenate([own.collective_nodes for own in self.skeletons], axis=1)
        nodes = np.where(nodes >= 0, nodes + self.origin[job.trace], -1)
        self.links, met_ns = join_ranks(job, nodes, time_ns)
        counts = np.array([len(own.source) for own in self.skeletons])
        self.first_edge, self.own_count = np.cumsum(counts) - counts, int(counts.sum())
        shift = np.repeat(self.origin, counts)
        source = np.concatenate([self.column("source") + shift, self.links.source, 0 * self.origin])
        target = np.concatenate([self.column("target") + shift, self.links.target, self.origin])
        ends = np.concatenate([target[: self.own_count], nodes[2, self.links.row], self.origin])
        self.edge_window = self._window[ends]
        self.time_ns = np.append(time_ns, met_ns)
        place = _topological_order(source, target, self.time_ns)
        forward = np.flatnonzero(place[source] < place[target])
        self.order = forward[np.argsort(place[target[forward]], kind="stable")]
        self.source, self.target = source[self.order], target[self.order]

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

    def step_ns(self, wall_ns: Ints | Bools) -> Ints:
        """From a time for each window to one for each step: that of its slowest rank."""
        longest = np.zeros(self.step_count, np.int64)
        np.maximum.at(longest, self.step, wall_ns[self.judged])
        return longest
