"""Shrink a dependency graph to some of its nodes, keeping the longest paths between them."""

from collections.abc import Sequence

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, join

# So that the result stays linear, a node is kept too if more kept nodes than this lead to it...
MAX_SOURCES = 12
# ...or if it branches, and this many of them have filled such a node already.
MAX_SPENT_SOURCES = 3
_LANE_BYTES = 8


def _packed(lanes: Ints) -> list[int]:
    """Each row as one integer. Adding them adds every column, and the last column orders them."""
    data, size = lanes.astype("<u8").tobytes(), lanes.shape[1] * _LANE_BYTES
    return [int.from_bytes(data[at : at + size], "little") for at in range(0, len(data), size)]


def without_chains(
    source: Ints, target: Ints, parts_ns: Ints, is_kept: Bools
) -> tuple[Ints, Ints, Ints]:
    """The edges, with each node that has a single way in replaced by where that way begins."""
    is_link = (np.bincount(target, minlength=len(is_kept)) == 1) & ~is_kept
    inner = is_link[target]
    head, behind_ns = np.arange(len(is_kept)), np.zeros((len(is_kept), parts_ns.shape[1]), np.int64)
    head[target[inner]], behind_ns[target[inner]] = source[inner], parts_ns[inner]
    while (moving := np.flatnonzero(is_link[head])).size:
        behind_ns[moving] += behind_ns[head[moving]]
        head[moving] = head[head[moving]]
    source = source[~inner]
    return head[source], target[~inner], parts_ns[~inner] + behind_ns[source]


def longest_paths(
    source: Sequence[int],
    target: Sequence[int],
    parts_ns: Ints,
    length_ns: Ints,
    is_kept: Bools,
    may_keep_more: bool,
) -> Ints:
    """Edges come in order of target. `length_ns` decides which path is the longest.

    Returns a row for each pair of kept nodes that a path joins directly: the two nodes, and the
    sum of `parts_ns` along the longest one. Nodes that it keeps as well are marked in `is_kept`.
    """
    weights, kept = _packed(np.column_stack([parts_ns, length_ns])), is_kept.tolist()
    branches, spent = (np.bincount(source, minlength=len(kept)) > 1).tolist(), set[int]()
    is_open = (~is_kept & may_keep_more).tolist()  # whether it may yet be kept
    reach: list[dict[int, int] | None] = [None] * len(kept)
    for before, node, weight in zip(source, target, weights, strict=True):
        sources = reach[before]
        if is_open[before] and sources and len(sources) >= MAX_SPENT_SOURCES:
            is_open[before] = False
            is_spent = branches[before] and len(spent.intersection(sources)) >= MAX_SPENT_SOURCES
            if is_spent or len(sources) > MAX_SOURCES:
                kept[before] = is_kept[before] = True
                spent.update(sources)
        best = reach[node]
        if kept[before]:
            sources = {before: 0}
        elif sources is None:
            continue
        if best is None:
            reach[node] = {origin: length + weight for origin, length in sources.items()}
            continue
        for origin, length in sources.items():
            if length + weight > best.get(origin, -1):
                best[origin] = length + weight
    paths = [
        (origin, node, length)
        for node in np.flatnonzero(is_kept).tolist()
        for origin, length in (reach[node] or {}).items()
    ]
    width = parts_ns.shape[1] + 1
    data = b"".join(path[2].to_bytes(width * _LANE_BYTES, "little") for path in paths)
    sums = np.frombuffer(data, "<i8").reshape(-1, width)[:, :-1]
    return np.column_stack([np.array([path[:2] for path in paths], np.int64).reshape(-1, 2), sums])


class Reduction:
    """A graph's kept nodes, and an edge for each pair of them that a path joins directly.

    Each of `measures` lists the columns of `parts_ns` by whose sum a path can be the longest.
    """

    def __init__(
        self,
        source: Ints,
        target: Ints,
        is_kept: Bools,
        parts_ns: Ints,
        measures: Sequence[Sequence[int]],
    ) -> None:
        self._graph, self.is_kept = (source, target), is_kept
        paths, count = self._paths(parts_ns, measures, np.ones(len(source), bool), True)
        self.source, self.target = paths[:count, :2].T
        self.recorded = self._by_edge(paths)

    def edited(
        self, parts_ns: Ints, measures: Sequence[Sequence[int]], is_present: Bools
    ) -> tuple[Ints, Ints]:
        """The longest paths under other weights: the edge of each, and its parts."""
        return self._by_edge(self._paths(parts_ns, measures, is_present, False)[0])

    def _paths(
        self,
        parts_ns: Ints,
        measures: Sequence[Sequence[int]],
        is_present: Bools,
        may_keep_more: bool,
    ) -> tuple[Ints, int]:
        """The first measure's paths and their number, then those that differ by the others."""
        source, target = (nodes[is_present] for nodes in self._graph)
        source, target, own = without_chains(source, target, parts_ns[is_present], self.is_kept)
        ends, kept = (source.tolist(), target.tolist()), self.is_kept
        first = longest_paths(*ends, own, own[:, measures[0]].sum(1), kept, may_keep_more)
        others = (longest_paths(*ends, own, own[:, m].sum(1), kept, False) for m in measures[1:])
        differing = [paths[(paths != first).any(1)] for paths in others]
        return np.concatenate([first, *differing]), len(first)

    def _by_edge(self, paths: Ints) -> tuple[Ints, Ints]:
        size = len(self.is_kept)
        edge = join(self.source * size + self.target, paths[:, 0] * size + paths[:, 1])
        return edge, paths[:, 2:].copy()
