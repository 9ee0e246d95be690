"""Walk a graph back from the end of each window, and say what the path's time was spent on."""

from collections.abc import Sequence
from enum import IntEnum
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Ints, groups, is_any, mask_of, take
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.host import Pieces
from tracegraph.core.derived.selection import Scope
from tracegraph.core.model.clocks import MAX_LATENCY_NS
from tracegraph.core.replay.graph.build import build_graph
from tracegraph.core.replay.graph.structure import Edge
from tracegraph.core.semantics.calls import CallKind
from tracegraph.core.semantics.roles import Kind, Role


class PathCause(IntEnum):
    DEVICE_COMPUTE = 0
    COMMUNICATION = 1
    MEMORY = 2
    LAUNCH_DELAY = 3
    HOST_OP = 4
    PYTHON = 5
    DATA_LOADING = 6
    UNEXPLAINED = 7


_OF_KIND = {
    Kind.COMPUTE: PathCause.DEVICE_COMPUTE,
    Kind.COMMUNICATION: PathCause.COMMUNICATION,
    Kind.MEMORY: PathCause.MEMORY,
}
_OF_HOST = {
    Cause.DATA_LOADING: PathCause.DATA_LOADING,
    Cause.PYTHON: PathCause.PYTHON,
    Cause.LAUNCH_OVERHEAD: PathCause.LAUNCH_DELAY,
    Cause.HOST_COMMUNICATION: PathCause.COMMUNICATION,
}
_OTHER_NAMES = ("(launch latency)", "(between kernels)", "(no recorded cause)")


class Stretches(NamedTuple):
    """What edges consist of, in order of edge and time."""

    edge: Ints
    start: Ints
    end: Ints
    row: Ints  # the work, or the innermost host slice; or -1
    cause: Ints
    label: Ints  # into `StepGraph.names`

    def where(self, at: Ints) -> "Stretches":
        return Stretches(*(column[at] for column in self))


class StepGraph:
    """A trace's graph, with the windows of one series of iterations on it."""

    def __init__(self, scope: Scope) -> None:
        self.trace, self.steps = scope.trace, scope.steps
        self.host = scope.host
        self.graph = build_graph(scope.host, scope.steps.markers)
        self.names = (*scope.host.names, *_OTHER_NAMES)
        self.start_ns, self.end_ns = scope.windows(np.arange(len(scope.steps)))

    @staticmethod
    def of(scope: Scope) -> "StepGraph":
        key = ("graph", scope.selection.step_marker, scope.steps.model, scope.steps.is_marked)
        return scope.trace.memo(key, lambda: StepGraph(scope))

    @cached_property
    def closers(self) -> tuple[Ints, Ints]:
        """The nodes that a window lasts at least until, each with its window."""
        graph = self.graph
        if not self.steps.is_marked:
            return np.arange(len(graph.time_ns)), np.zeros(len(graph.time_ns), np.int64)
        position = self.steps.position[graph.work]
        by_launch = (self.trace.launch[graph.work] >= 0) | (len(graph.marker_end) == 0)
        owned = (position >= 0) & by_launch
        hosted = np.flatnonzero(self.trace.on_host[self.steps.row])
        return np.append(graph.marker_end, graph.work_end[owned]), np.append(
            hosted, position[owned]
        )

    def last_nodes(self, time_ns: Ints) -> Ints:
        """For each window, the node that closes it under these times; the origin if none does."""
        node, window = self.closers
        order = np.lexsort((node, time_ns[node]))
        last = np.zeros(len(self.end_ns), np.int64)
        last[window[order]] = node[order]
        return last

    @cached_property
    def lag_ns(self) -> Ints:
        """How much later each window ends as recorded than in the graph, which has the host's clock."""
        graph = self.graph
        recorded = graph.time_ns.copy()
        recorded[graph.work_end] = self.trace.end_ns[graph.work]
        recorded_end, end = (
            np.maximum.accumulate(t[self.last_nodes(t)]) for t in (recorded, graph.time_ns)
        )
        lag: Ints = np.minimum(recorded_end - end, np.maximum(self.start_ns, 0))
        return lag

    def walk(
        self, deciding: Ints, time_ns: Ints, start_ns: Ints, windows: Ints
    ) -> tuple[Ints, Ints]:
        """The edges of each window's path, last first, and the window of each."""
        source, time, decided = self.graph.source.tolist(), time_ns.tolist(), deciding.tolist()
        last = self.last_nodes(time_ns)
        edges: list[int] = []
        counts = []
        for node, start in zip(last[windows].tolist(), start_ns[windows].tolist(), strict=True):
            before = len(edges)
            while node and time[node] > start:
                edges.append(decided[node])
                node = source[decided[node]]
            counts.append(len(edges) - before)
        return np.array(edges, np.int64), np.repeat(windows, counts)

    def stretches(self, edges: Ints, start: Ints, end: Ints) -> Stretches:
        """Cut edges into stretches with one cause. `edge` is a position in `edges`."""
        trace, graph, host = self.trace, self.graph, self.host
        kind, row = graph.kind[edges], graph.row[edges]
        along = (kind == Edge.THREAD) | (kind == Edge.WAITED)
        threaded, other = np.flatnonzero(along), np.flatnonzero(~along & (end > start))
        parts = []
        for lane, at in groups(graph.lane[graph.target[edges[threaded]]]):
            pieces = host.on_lane(lane, start[threaded[at]], end[threaded[at]])
            parts.append(pieces._replace(source=threaded[at][pieces.source]))
        doing = Pieces.join(parts)
        of_host = np.array([_OF_HOST.get(cause, PathCause.HOST_OP) for cause in Cause])
        of_kind = np.array([_OF_KIND.get(each, PathCause.UNEXPLAINED) for each in Kind])

        kind, row = kind[other], np.where(kind[other] == Edge.WORK, row[other], -1)
        usual = graph.weight_ns[edges[other]] <= MAX_LATENCY_NS
        # The delay includes host time where an op or an enqueue stands for the launch, or it blocks.
        launch = take(trace.launch, graph.row[edges[other]])
        call_kind = take(trace.call_kind, launch, CallKind.NONE)
        by_op = is_any(call_kind, (CallKind.NONE, CallKind.ENQUEUE))
        by_op |= (call_kind == CallKind.KERNEL_LAUNCH) & trace.blocking[launch]
        cause = of_kind[take(trace.kind, row, Kind.NONE)]
        latency, between, unknown = range(len(host.names), len(self.names))
        label = take(trace.name_id, row, unknown)
        launched = (kind == Edge.LAUNCH) & (usual | by_op)
        queued = is_any(kind, (Edge.STREAM, Edge.EVENT)) & usual
        cause[launched | queued] = PathCause.LAUNCH_DELAY
        label[launched], label[queued] = latency, between
        host_cause = of_host[host.cause(doing.row)]
        # Of the runtime's calls, only those that launch something are part of the launch delay.
        launches = mask_of(trace.launch[trace.rows(Role.WORK)], len(trace) + 1)
        host_cause[(host_cause == PathCause.LAUNCH_DELAY) & ~launches[doing.row]] = (
            PathCause.HOST_OP
        )
        return Stretches(
            *Pieces.join([doing, Pieces(other, start[other], end[other], row)]),
            np.append(host_cause, cause),
            np.append(host.label(doing.row), label),
        )

    def recorded_path(self, windows: Ints) -> Stretches:
        """Stretches that tile these windows, in order of time. `edge` holds the window."""
        graph = self.graph
        lag = self.lag_ns
        edges, window = self.walk(graph.deciding, graph.time_ns, self.start_ns - lag, windows)
        start = np.maximum(graph.time_ns[graph.source[edges]], (self.start_ns - lag)[window])
        end = np.minimum(graph.time_ns[graph.target[edges]], (self.end_ns - lag)[window])
        path = self.stretches(edges, start, end)
        shift = lag[window[path.edge]]
        path = path._replace(edge=window[path.edge], start=path.start + shift, end=path.end + shift)
        # A window can outlast its last node, as when a thread outside the graph ends it.
        last = self.last_nodes(graph.time_ns)
        reached = np.maximum(graph.time_ns[last] + lag, self.start_ns)[windows]
        short = reached < self.end_ns[windows]
        rest = np.ones(short.sum(), np.int64)
        tail: Sequence[Ints] = (
            *(windows[short], reached[short], self.end_ns[windows][short]),
            *(-rest, PathCause.UNEXPLAINED * rest, (len(self.names) - 1) * rest),
        )
        joined = Stretches(*(np.append(a, b) for a, b in zip(path, tail, strict=True)))
        return joined.where(np.argsort(joined.start, kind="stable"))
