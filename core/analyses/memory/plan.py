"""A plan as the user gets it: replayed, and grouped by the places in the model to change."""

from collections import defaultdict

import numpy as np

from tracegraph.core.analyses.memory.evictions import Eviction, Stretch
from tracegraph.core.analyses.memory.graph import TensorGraph
from tracegraph.core.analyses.memory.ledger import host_window, host_windows
from tracegraph.core.analyses.memory.places import Places
from tracegraph.core.analyses.memory.planner import Planner
from tracegraph.core.analyses.memory.replay import replay
from tracegraph.core.analyses.memory.request import Request
from tracegraph.core.analyses.memory.results import Plan, PlannedEviction, PlannedModule
from tracegraph.core.analyses.memory.timeline import binned
from tracegraph.core.analyses.memory.usage import peaks_of
from tracegraph.core.base.arrays import INT_MAX, INT_MIN, Ints, percent
from tracegraph.core.derived.selection import Scope

# An iteration this close to the peak stands for it, if only that one has an execution trace.
NEAR_PEAK = 0.99


def peak_stretch(scope: Scope, graph: TensorGraph) -> tuple[Stretch, int | None]:
    """The iteration that holds the peak, and its number. The whole selection if none does."""
    whole = Stretch.of(graph, host_window(scope), (scope.start_ns, scope.end_ns))
    if not scope.iteration_count:
        return whole, None
    chosen, peak = scope.chosen, int(whole.level.max())
    peaks, (start, end) = peaks_of(graph.ledger, scope, chosen), host_windows(scope, chosen)
    if peaks.max() < peak:
        return whole, None
    low, high = graph.edges.covered_ns if graph.edges else (INT_MIN, INT_MAX)
    seen = 2 * (np.minimum(end, high) - np.maximum(start, low)) > end - start
    is_complete = np.isin(chosen, scope.complete)
    best = int(np.lexsort((-chosen, is_complete, peaks, seen & (peaks >= NEAR_PEAK * peak)))[-1])
    window = int(scope.steps.start_ns[chosen[best]]), int(scope.steps.end_ns[chosen[best]])
    stretch = Stretch.of(graph, (int(start[best]), int(end[best])), window)
    return stretch, int(scope.steps.index[chosen[best]])


def _regions(places: Places, evictions: list[Eviction]) -> list[tuple[int, int, list[Eviction]]]:
    """The runs of nodes to checkpoint, with the tensors that each one drops."""
    spans = [(*places.region(e.gap, e.recipe), e) for e in evictions if e.recipe]
    regions: list[tuple[int, int, list[Eviction]]] = []
    for first, last, eviction in sorted(spans, key=lambda span: span[:2]):
        if regions and first <= regions[-1][1]:
            opened, closed, members = regions.pop()
            members.append(eviction)
            regions.append((opened, max(closed, last), members))
        else:
            regions.append((first, last, [eviction]))
    return regions


def _modules(graph: TensorGraph, places: Places, evictions: list[Eviction]) -> list[PlannedModule]:
    groups: dict[tuple[str, str, str | None, str | None], list[Eviction]] = defaultdict(list)
    for first, last, members in _regions(places, evictions):
        groups["recompute", *places.span(first, last)] += members
    for each in evictions:
        if each.recipe is None:
            module = places.module(graph.tensors.producer[each.gap.tensor])
            groups["swap", module, None, None].append(each)
    modules = [
        PlannedModule(
            action=action,
            module=module,
            first=first_call,
            last=last_call,
            tensor_count=sum(len(each.gap.tensors) for each in members),
            size_bytes=sum(each.gap.size for each in members),
            recompute_ns=sum(e.recipe.cost_ns for e in members if e.recipe)
            if action == "recompute"
            else None,
        )
        for (action, module, first_call, last_call), members in groups.items()
    ]
    return sorted(modules, key=lambda row: -row.size_bytes)


def _row(graph: TensorGraph, places: Places, eviction: Eviction) -> PlannedEviction:
    recipe, producer = eviction.recipe, graph.tensors.producer[eviction.gap.tensor]
    return PlannedEviction(
        action="recompute" if recipe else "swap",
        module=places.module(producer),
        op=places.op(producer),
        tensor_count=len(eviction.gap.tensors),
        size_bytes=eviction.gap.size,
        evicted_ns=int(graph.points.host_ns[eviction.gone]),
        restored_ns=int(graph.points.host_ns[eviction.back]),
        recompute_ns=recipe.cost_ns if recipe else None,
        recomputed_ops=tuple(places.op(step.node) for step in recipe.steps) if recipe else None,
        transfer_ns=None if recipe else eviction.transfer_ns,
    )


def make_plan(
    scope: Scope, graph: TensorGraph, request: Request, bins: Ints
) -> tuple[Plan, list[int | None]]:
    """The plan, and the bytes that it leaves in each of the timeline's bins."""
    stretch, iteration = peak_stretch(scope, graph)
    planner = Planner(
        stretch, request.strategy, request.link_bytes_per_second, request.allow_stalls
    )
    evictions = sorted(planner.plan(request.limit_bytes), key=lambda each: each.gap.leave)
    after, places = replay(stretch, evictions), planner.places
    rows = [_row(graph, places, each) for each in evictions]
    recorded_ns = stretch.end_ns - stretch.start_ns
    plan = Plan(
        **vars(request),
        iteration=iteration,
        fits=after.peak_bytes <= request.limit_bytes,
        is_optimistic=graph.edges is None,
        recorded_peak_bytes=int(stretch.level.max()),
        predicted_peak_bytes=after.peak_bytes,
        saved_bytes=int(stretch.level.max()) - after.peak_bytes,
        excess_bytes=max(after.peak_bytes - request.limit_bytes, 0),
        recorded_ns=recorded_ns,
        predicted_ns=after.time_ns,
        added_ns=after.time_ns - recorded_ns,
        added_pct=percent(after.time_ns - recorded_ns, recorded_ns),
        recompute_ns=after.recompute_ns,
        stall_ns=after.stall_ns,
        swapped_bytes=sum(each.gap.size for each in evictions if each.recipe is None),
        recomputed_bytes=sum(each.gap.size for each in evictions if each.recipe),
        modules=tuple(_modules(graph, places, evictions)),
        evictions=tuple(sorted(rows, key=lambda row: -row.size_bytes)),
    )
    times = graph.points.host_ns[stretch.first + 1 : stretch.last]
    inside = (bins[1:] > times.min(initial=INT_MAX)) & (bins[:-1] <= times.max(initial=INT_MIN))
    levels = zip(binned(bins, times, after.level), inside.tolist(), strict=True)
    return plan, [level if is_inside else None for level, is_inside in levels]
