"""One rank's dependency graph, reduced to the stretches between its communication."""

import math
from dataclasses import dataclass
from enum import IntEnum
from typing import Any, NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Floats, Ints, groups, is_any, lookup, sum_by, take
from tracegraph.core.base.intervals import union
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.host_collectives import host_collectives
from tracegraph.core.derived.selection import Scope
from tracegraph.core.model.server_steps import forward_passes
from tracegraph.core.model.trace import Trace
from tracegraph.core.replay.graph.structure import Edge
from tracegraph.core.replay.rank import Change, Replay, row_scales
from tracegraph.core.replay.reduction import longest_paths, without_chains
from tracegraph.core.semantics.host import Purpose
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.core.semantics.serving import batch_of


class Part(IntEnum):
    """What a rank spends its own time on. Without a device, ops are its compute."""

    COMPUTE = 0
    MEMORY = 1
    DATA_LOADING = 2
    HOST = 3
    OTHER = 4  # latency, waits that were not matched to anything, and what is unexplained


# A fix can move the longest path from the host to the device or back, so all three are kept.
_PATHS = (list(Part), [Part.COMPUTE, Part.MEMORY], [Part.DATA_LOADING, Part.HOST])
_WAITS = (Cause.SYNC, Cause.HOST_COMMUNICATION, Cause.PROFILER)


class Stretches(NamedTuple):
    """Edges between kept nodes."""

    source: Ints
    target: Ints
    parts_ns: Ints  # a column for each `Part`


@dataclass(frozen=True, eq=False, kw_only=True)
class Skeleton:
    """Node 0 is the trace's start. The collectives' own time is left out, for the job to put in."""

    time_ns: Ints
    window: Ints  # of each node
    recorded: Stretches
    changed: Stretches | None  # under a what-if's change
    transfer_scale: Floats | None  # what that change leaves of each collective's transfer
    collective_nodes: Ints  # 3 rows, for each instance: its start, when it blocks, its end; or -1
    opening: int  # the node that opens the first window
    closing: Ints  # the node that closes each window
    iteration: Ints  # each window's marker number, or -1
    complete: Ints  # the windows to judge
    wall_ns: Ints
    totals_ns: Ints  # a row for each window, and a column for each `Part`, on the path or not
    # A row for each window: the number of kernels or ops, and their inputs' elements.
    amounts: Floats


def _collective_nodes(replay: Replay, rows: Ints) -> Ints:
    graph, trace = replay.graph, replay.trace
    work = lookup(graph.work, rows)
    nodes = np.array(
        [take(each, work) for each in (graph.work_start, graph.work_start, graph.work_end)]
    )
    on_host = trace.on_host[rows]
    nodes[:, on_host] = graph.collective_nodes[:, lookup(host_collectives(trace), rows[on_host])]
    return nodes


def _stretch_parts(replay: Replay, rows: Ints, nodes: Ints) -> Ints:
    """The `Part` of each stretch of each edge, or -1 for the time of these collectives."""
    trace, graph, stretches = replay.trace, replay.graph, replay.parts
    cause, on_thread = replay.host_cause, replay.on_thread
    kind = take(trace.kind, stretches.row, Kind.NONE)
    is_op = on_thread & (cause == Cause.HOST_OP) & (not trace.devices)
    is_op &= take(trace.purpose, stretches.row, Purpose.NONE) != Purpose.COLLECTIVE_CALL
    tests = [
        is_op | (kind == Kind.COMPUTE),
        kind == Kind.MEMORY,
        on_thread & (cause == Cause.DATA_LOADING),
        on_thread & ~is_any(cause, _WAITS),
    ]
    part = np.select(tests, [Part.COMPUTE, Part.MEMORY, Part.DATA_LOADING, Part.HOST], Part.OTHER)
    part[(graph.kind[stretches.edge] == Edge.WORK) & np.isin(stretches.row, rows)] = -1
    hosted, lane = np.flatnonzero(trace.on_host[rows]), graph.lane[graph.target[stretches.edge]]
    for number, at in groups(trace.lane_id[rows[hosted]]):
        blocked = union(*graph.time_ns[nodes[1:, hosted[at]]])
        own = np.flatnonzero(on_thread & (lane == number))
        part[own[blocked.length_within(stretches.start[own], stretches.end[own]) > 0]] = -1
    return part


def _node_windows(replay: Replay) -> Ints:
    """Work counts for the iteration that owns it, and a thread's time for the marker it is in."""
    graph, model = replay.graph, replay.model
    last = len(model.end_ns) - 1
    window = np.minimum(np.searchsorted(model.end_ns, graph.time_ns), last)
    if len(graph.marker_start) == len(model.end_ns):
        on_thread = graph.lane >= 0
        opened = np.searchsorted(graph.time_ns[graph.marker_start], graph.time_ns[on_thread])
        window[on_thread] = np.clip(opened - 1, 0, last)
    position = model.steps.position[graph.work]
    for nodes in (graph.work_start, graph.work_end):
        window[nodes[position >= 0]] = position[position >= 0]
    return window


def _elements(dims: Any) -> float:
    """Of an op's input tensors. 0 if they are lists of tensors, or no shapes at all."""
    try:
        return float(sum(math.prod(map(float, shape)) for shape in dims if shape) if dims else 0)
    except (TypeError, ValueError, OverflowError):
        return 0


def _amounts(trace: Trace, position: Ints, size: int) -> Floats:
    if trace.devices:
        rows: Ints = np.flatnonzero(trace.kind == Kind.COMPUTE)
        ops = trace.op[rows]
    else:
        rows = ops = trace.rows(Role.OP)
    dims, inside = trace.arg("input_dims"), position[rows] >= 0
    _, first, variant = np.unique(dims.codes(ops), return_index=True, return_inverse=True)
    elements = np.array([_elements(value) for value in dims.values(ops[first])], float)[variant]
    elements, window = np.where(np.isfinite(elements), elements, 0), position[rows][inside]
    amounts = np.column_stack(
        [np.bincount(window, weights, size) for weights in (None, elements[inside])]
    ).astype(float)
    # Kernels in a graph have no shapes, but a server's step names its batch.
    for row in forward_passes(trace).tolist():
        if position[row] >= 0 and (batch := batch_of(trace.name(row))):
            amounts[position[row], 1] += batch.token_count or batch.request_count or 0
    return amounts


class _Reducer:
    """The graph, with one more node for each window, that all which closes the window leads to."""

    def __init__(self, replay: Replay, rows: Ints) -> None:
        self.replay, graph, model = replay, replay.graph, replay.model
        self.nodes = _collective_nodes(replay, rows)
        self.part = _stretch_parts(replay, rows, self.nodes)
        self.closing = len(graph.time_ns) + np.arange(len(model.end_ns))
        closer, window = model.closers
        if not model.steps.is_marked:
            closer = np.setdiff1d(closer, graph.source)  # the rest lead to these
            window = 0 * closer
        order = np.argsort(window, kind="stable")
        self.source = np.append(graph.source, closer[order])
        self.target = np.append(graph.target, self.closing[window[order]])
        last = model.last_nodes(graph.time_ns)
        self.time_ns = np.append(graph.time_ns, np.maximum.accumulate(graph.time_ns[last]))
        self.opening = int(graph.marker_start[0]) if len(graph.marker_start) else 0
        self.is_kept = np.zeros(len(self.time_ns), bool)
        for kept in (0, graph.marker_start, last, self.closing, self.nodes[self.nodes >= 0]):
            self.is_kept[kept] = True

    def edge_parts(self, scale: Floats | int) -> Ints:
        stretches, own = self.replay.parts, self.part >= 0
        left = np.rint((stretches.end - stretches.start) * scale).astype(np.int64)
        cell = stretches.edge[own] * len(Part) + self.part[own]
        return sum_by(cell, left[own], len(self.source) * len(Part)).reshape(-1, len(Part))

    def paths(self, parts_ns: Ints, edges: Ints, may_keep_more: bool) -> Ints:
        *ends, own = without_chains(
            self.source[edges], self.target[edges], parts_ns[edges], self.is_kept
        )
        source, target = (nodes.tolist() for nodes in ends)
        found = [
            longest_paths(
                source, target, own, own[:, counted].sum(1), self.is_kept, may_keep_more and not at
            )
            for at, counted in enumerate(_PATHS)
        ]
        is_new = [(b != found[0]).any(1) for b in found[1:]]
        return np.concatenate(
            [found[0], *(b[new] for b, new in zip(found[1:], is_new, strict=True))]
        )

    def stretches(self, paths: Ints, number: Ints) -> Stretches:
        """`number` is each kept node's place among those."""
        (source, target), closing = number[paths[:, :2].T], number[self.closing]
        in_turn = np.zeros((len(closing), len(Part)), np.int64)
        return Stretches(
            np.concatenate([source, [0], closing[:-1]]),
            np.append(target, closing),
            np.concatenate([paths[:, 2:], in_turn]),
        )


def skeleton(scope: Scope, rows: Ints, change: Change | None = None) -> Skeleton:
    """`rows` are the collectives."""
    replay = Replay(scope)
    reducer, graph, size = _Reducer(replay, rows), replay.graph, len(replay.model.end_ns)
    parts_ns, edges = reducer.edge_parts(1), np.arange(len(reducer.source))
    recorded, changed, transfer_scale = reducer.paths(parts_ns, edges, True), None, None
    number = np.cumsum(reducer.is_kept) - 1
    if change is not None:
        if change.no_host_syncs:
            edges = np.setdiff1d(edges, np.flatnonzero(is_any(graph.kind, (Edge.SYNC, Edge.POLL))))
        changed = reducer.stretches(
            reducer.paths(reducer.edge_parts(replay.scales(change)), edges, False), number
        )
        transfer_scale = row_scales(scope.trace, change)[rows] * (not change.no_communication)
    window = np.append(_node_windows(replay), np.arange(size))
    return Skeleton(
        time_ns=reducer.time_ns[reducer.is_kept],
        window=window[reducer.is_kept],
        recorded=reducer.stretches(recorded, number),
        changed=changed,
        transfer_scale=transfer_scale,
        collective_nodes=take(number, reducer.nodes),
        opening=int(number[reducer.opening]),
        closing=number[reducer.closing],
        iteration=scope.steps.index,
        complete=scope.complete,
        wall_ns=replay.model.end_ns - replay.model.start_ns,
        totals_ns=np.column_stack(
            [sum_by(window[reducer.target], part, size) for part in parts_ns.T]
        ),
        amounts=_amounts(scope.trace, scope.steps.position, size),
    )
