"""A plan as the user gets it: replayed, and grouped by the places in the model to change."""

from collections import defaultdict
from dataclasses import dataclass, field
from os.path import commonprefix

import numpy as np

from tracegraph.core import context
from tracegraph.core.arrays import INT_MAX, INT_MIN, Ints, factorize, percent
from tracegraph.core.memory import owners
from tracegraph.core.memory.edges import Edges
from tracegraph.core.memory.evictions import Eviction, Stretch
from tracegraph.core.memory.graph import Graph
from tracegraph.core.memory.ledger import host_window, host_windows
from tracegraph.core.memory.planner import Planner
from tracegraph.core.memory.replay import replay
from tracegraph.core.memory.timeline import binned
from tracegraph.core.memory.usage import peaks_of
from tracegraph.core.results import RANKED
from tracegraph.core.selection import Scope

STRATEGIES = ("both", "swap", "recompute")
# About what PCIe 3.0 x16 carries to pinned memory.
DEFAULT_BANDWIDTH = 12 << 30
# An iteration this close to the peak stands for it, if only that one has an execution trace.
NEAR_PEAK = 0.99


@dataclass(frozen=True)
class Request:
    limit_bytes: int
    strategy: str
    link_bytes_per_second: int
    allow_stalls: bool


@dataclass(frozen=True)
class PlannedTensor:
    action: str  # "swap" or "recompute"
    module: str
    op: str  # that made it
    size_bytes: int
    evicted_ns: int  # in the recording's time
    restored_ns: int
    recompute_ns: int | None
    recomputed_ops: tuple[str, ...] | None
    transfer_ns: int | None  # one way


@dataclass(frozen=True)
class PlannedModule:
    """Where to offload, or to checkpoint the calls from `first` to `last` inside `module`."""

    action: str
    module: str
    first: str | None
    last: str | None
    tensor_count: int
    size_bytes: int
    recompute_ns: int | None


@dataclass(frozen=True)
class Plan:
    limit_bytes: int
    strategy: str
    link_bytes_per_second: int
    allow_stalls: bool
    iteration: int | None  # the one that was planned; None for the whole selection
    fits: bool
    is_optimistic: bool  # accesses are unknown, so the gaps are upper bounds
    recorded_peak_bytes: int
    predicted_peak_bytes: int  # if it does not fit, the lowest that was reached
    recorded_ns: int
    predicted_ns: int
    added_ns: int
    added_pct: float
    recompute_ns: int
    stall_ns: int
    swapped_bytes: int
    recomputed_bytes: int
    modules: tuple[PlannedModule, ...] = field(metadata=RANKED)
    tensors: tuple[PlannedTensor, ...] = field(metadata=RANKED)


def peak_stretch(scope: Scope, graph: Graph, edges: Edges | None) -> tuple[Stretch, int | None]:
    """The iteration that holds the peak, and its number. The whole selection if none does."""
    whole = Stretch.of(graph, host_window(scope), (scope.start_ns, scope.end_ns))
    if not len(scope.steps):
        return whole, None
    chosen, peak = scope.chosen, int(whole.level.max())
    peaks, (start, end) = peaks_of(graph.ledger, scope, chosen), host_windows(scope, chosen)
    if peaks.max() < peak:
        return whole, None
    low, high = edges.covered_ns if edges else (INT_MIN, INT_MAX)
    seen = 2 * (np.minimum(end, high) - np.maximum(start, low)) > end - start
    is_whole = np.isin(chosen, scope.whole_steps)
    best = int(np.lexsort((is_whole, peaks, seen & (peaks >= NEAR_PEAK * peak)))[-1])
    window = tuple(int(times[0]) for times in scope.windows(chosen[best : best + 1]))
    stretch = Stretch.of(graph, (int(start[best]), int(end[best])), (window[0], window[1]))
    return stretch, int(scope.steps.index[chosen[best]])


class _Places:
    """Names for a graph's nodes."""

    def __init__(self, stretch: Stretch) -> None:
        nodes = stretch.graph.nodes
        self._trace, self._rows = stretch.graph.ledger.trace, nodes.row
        self._names, self._id = owners.module_labels(self._trace, self._rows)
        # Each node's number among the forward calls of its op in its module, or 0 if it is alone.
        inside = np.flatnonzero((nodes.begin > stretch.first) & (nodes.begin < stretch.last))
        inside = inside[~owners.in_backward(self._trace, nodes.row[inside])]
        group, _ = factorize(self._id[inside], self._trace.name_id[nodes.row[inside]])
        count, order = np.bincount(group), np.argsort(group, kind="stable")
        number = np.arange(len(order)) - (np.cumsum(count) - count)[group[order]] + 1
        self._number = np.zeros(len(nodes.row), np.int64)
        self._number[inside[order]] = number * (count[group[order]] > 1)

    def _call(self, node: int) -> str:
        return f"{self.op(node)} #{self._number[node]}" if self._number[node] else self.op(node)

    def op(self, node: int) -> str:
        return self._trace.name(self._rows[node])

    def module(self, node: int) -> str:
        return self._names[int(self._id[node])]

    def span(self, first: int, last: int) -> tuple[str, str, str]:
        """The innermost module around two nodes, and the call in it that holds each."""
        paths = [
            [] if (name := self.module(node)) == context.NO_MODULE else name.split("/")
            for node in (first, last)
        ]
        shared = list(commonprefix(paths))
        ends = [
            path[len(shared)] if len(path) > len(shared) else self._call(node)
            for path, node in zip(paths, (first, last), strict=True)
        ]
        return "/".join(shared) or context.NO_MODULE, ends[0], ends[1]


def _regions(evictions: list[Eviction]) -> list[tuple[int, int, list[Eviction]]]:
    """The runs of nodes to checkpoint, with the tensors that each one drops.

    A checkpoint drops a tensor only if it also holds the last forward op that reads it.
    """
    spans = [(e.recipe.steps[0].node, e.gap.last_node, e) for e in evictions if e.recipe]
    regions: list[tuple[int, int, list[Eviction]]] = []
    for first, last, eviction in sorted(spans, key=lambda span: span[:2]):
        if regions and first <= regions[-1][1]:
            opened, closed, members = regions.pop()
            members.append(eviction)
            regions.append((opened, max(closed, last), members))
        else:
            regions.append((first, last, [eviction]))
    return regions


def _modules(graph: Graph, places: _Places, evictions: list[Eviction]) -> list[PlannedModule]:
    groups: dict[tuple[str, str, str | None, str | None], list[Eviction]] = defaultdict(list)
    for first, last, members in _regions(evictions):
        groups["recompute", *places.span(first, last)] += members
    for each in evictions:
        if each.recipe is None:
            module = places.module(graph.tensors.producer[each.gap.tensor])
            groups["swap", module, None, None].append(each)
    found = [
        PlannedModule(
            *key,
            len(members),
            sum(each.gap.size for each in members),
            sum(e.recipe.cost_ns for e in members if e.recipe) if key[0] == "recompute" else None,
        )
        for key, members in groups.items()
    ]
    return sorted(found, key=lambda row: -row.size_bytes)


def _tensor(graph: Graph, places: _Places, eviction: Eviction) -> PlannedTensor:
    recipe, producer = eviction.recipe, graph.tensors.producer[eviction.gap.tensor]
    return PlannedTensor(
        "recompute" if recipe else "swap",
        places.module(producer),
        places.op(producer),
        eviction.gap.size,
        int(graph.points.host_ns[eviction.gone]),
        int(graph.points.host_ns[eviction.back]),
        recipe.cost_ns if recipe else None,
        tuple(places.op(step.node) for step in recipe.steps) if recipe else None,
        None if recipe else eviction.transfer_ns,
    )


def make_plan(
    scope: Scope, graph: Graph, edges: Edges | None, request: Request, bins: Ints
) -> tuple[Plan, list[int | None]]:
    """The plan, and the bytes that it leaves in each of the timeline's bins."""
    stretch, iteration = peak_stretch(scope, graph, edges)
    planner = Planner(
        stretch, request.strategy, request.link_bytes_per_second, request.allow_stalls
    )
    evictions = sorted(planner.plan(request.limit_bytes), key=lambda each: each.gap.leave)
    after, places = replay(stretch, evictions), _Places(stretch)
    tensors = [_tensor(graph, places, each) for each in evictions]
    recorded_ns = stretch.end_ns - stretch.start_ns
    plan = Plan(
        limit_bytes=request.limit_bytes,
        strategy=request.strategy,
        link_bytes_per_second=request.link_bytes_per_second,
        allow_stalls=request.allow_stalls,
        iteration=iteration,
        fits=after.peak_bytes <= request.limit_bytes,
        is_optimistic=not graph.has_edges,
        recorded_peak_bytes=int(stretch.level.max()),
        predicted_peak_bytes=after.peak_bytes,
        recorded_ns=recorded_ns,
        predicted_ns=after.time_ns,
        added_ns=after.time_ns - recorded_ns,
        added_pct=percent(after.time_ns - recorded_ns, recorded_ns),
        recompute_ns=after.recompute_ns,
        stall_ns=after.stall_ns,
        swapped_bytes=sum(each.gap.size for each in evictions if each.recipe is None),
        recomputed_bytes=sum(each.gap.size for each in evictions if each.recipe),
        modules=tuple(_modules(graph, places, evictions)),
        tensors=tuple(sorted(tensors, key=lambda tensor: -tensor.size_bytes)),
    )
    times = graph.points.host_ns[stretch.first + 1 : stretch.last]
    inside = (bins[1:] > times.min(initial=INT_MAX)) & (bins[:-1] <= times.max(initial=INT_MIN))
    levels = zip(binned(bins, times, after.level), inside.tolist(), strict=True)
    return plan, [level if is_inside else None for level, is_inside in levels]
