"""Replay the graph under changes. A node happens when its last predecessor allows."""

import math
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import (
    INT_MIN,
    Floats,
    Ints,
    distinct,
    is_any,
    median,
    run_ends,
    sum_by,
    take,
)
from tracegraph.core.base.errors import compile_pattern
from tracegraph.core.base.intervals import union
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.selection import Scope
from tracegraph.core.derived.split import Activity
from tracegraph.core.model.trace import Trace
from tracegraph.core.replay.graph.paths import PathCause, StepGraph
from tracegraph.core.replay.graph.structure import Edge
from tracegraph.core.semantics.host import IN_FLIGHT_LIMIT, NAMES_A_FRAME
from tracegraph.core.semantics.kernels import FAMILY_NAMES
from tracegraph.core.semantics.roles import Kind, Role

# What replaying a CUDA graph takes away. Without a device, ops are the work and stay.
OVERHEAD = (
    Cause.PYTHON,
    Cause.HOST_OP,
    Cause.LAUNCH_OVERHEAD,
    Cause.SYNC,
    Cause.ALLOCATION,
)
_SWITCHES = ("no_host_overhead", "no_data_loading", "no_communication", "no_host_syncs")
# A prediction under this share of the recorded compute time is not believed.
OVERLAP_SHARE = 0.9
# The weight of an edge that a change takes away.
_NO_EDGE = INT_MIN // 2
# From this share of the time, waits that the replay takes for work make its predictions too high.
HELD_BACK_SHARE = 0.1


@dataclass(frozen=True, kw_only=True)
class Change:
    speedups: tuple[tuple[str, float], ...] = ()  # a pattern and its factor; infinite to remove
    python_frames: bool = False  # whether the patterns match Python frames too
    no_host_overhead: bool = False
    no_data_loading: bool = False
    no_communication: bool = False
    no_host_syncs: bool = False
    compute_factor: float = 1

    def __str__(self) -> str:
        words = [
            f"without {pattern}" if math.isinf(factor) else f"{pattern} {factor:g}x as fast"
            for pattern, factor in self.speedups
        ]
        words += [name.replace("_", " ") for name in _SWITCHES if getattr(self, name)]
        if self.compute_factor != 1:
            words.append(f"all compute {self.compute_factor:g}x as fast")
        return ", ".join(words)

    def options(self) -> list[str]:
        """The options of `what-if` that ask for it."""
        words = []
        for pattern, factor in self.speedups:
            words += (
                ["--remove", pattern]
                if math.isinf(factor)
                else ["--speedup", f"{pattern}={factor:g}"]
            )
        switches = (name for name in ("python_frames", *_SWITCHES) if getattr(self, name))
        return words + [f"--{name.replace('_', '-')}" for name in switches]


def matching_rows(trace: Trace, pattern: str, python_frames: bool) -> Ints:
    """The rows that a pattern names, with all that runs inside or is launched by them."""
    compiled = compile_pattern(pattern, "--speedup or --remove")
    if pattern and pattern in FAMILY_NAMES and not python_frames:
        family = np.flatnonzero(trace.family == FAMILY_NAMES.index(pattern))
        if family.size:
            return distinct(np.append(family, trace.select(compiled, Role.WORK)))
    rows = trace.select(compiled, Role.WORK, Role.OP, Role.ANNOTATION)
    if python_frames or NAMES_A_FRAME.search(pattern):
        rows = np.append(rows, trace.select(compiled, Role.PYTHON))
    if not rows.size:
        rows = trace.select(compiled, Role.RUNTIME)
    if not rows.size:
        return rows
    inside = trace.enclosing(rows) >= 0
    return np.flatnonzero(inside | take(inside, trace.caller, False))


def row_scales(trace: Trace, change: Change) -> Floats:
    """What is left of each row's time. One more entry, at the end, stands for no row."""
    of_row = np.ones(len(trace) + 1)
    for pattern, factor in change.speedups:
        of_row[matching_rows(trace, pattern, change.python_frames)] /= factor
    is_compute = trace.kind == Kind.COMPUTE if trace.devices else trace.role == Role.OP
    of_row[:-1][is_compute] /= change.compute_factor
    if change.no_communication:
        of_row[:-1][trace.kind == Kind.COMMUNICATION] = 0
    return of_row


class Outcome(NamedTuple):
    """One replay."""

    walls_ns: Ints  # of the replayed windows
    left_ns: Ints  # of each stretch of each edge
    weight_ns: Ints  # of each edge
    time_ns: Ints  # of each node
    window_edges_ns: Ints  # the first window's start, and every window's end


class Replay:
    """The graph of a scope's trace, judged by `windows`: by default, its complete iterations."""

    def __init__(self, scope: Scope, windows: Ints | None = None) -> None:
        self.scope, self.trace = scope, scope.trace
        self.model = model = StepGraph.of(scope)
        self.graph = graph = model.graph
        self.windows = scope.complete if windows is None else windows
        self.recorded_walls_ns = (model.end_ns - model.start_ns)[self.windows]
        end = graph.time_ns[graph.target]
        self.parts = model.stretches(np.arange(len(end)), end - graph.weight_ns, end)
        self.on_thread = graph.kind[self.parts.edge] == Edge.THREAD
        self.host_cause = scope.host.cause(self.parts.row)

    @cached_property
    def _ends(self) -> tuple[list[int], list[int]]:
        return self.graph.source.tolist(), self.graph.target.tolist()

    def has_host_time(self, cause: Cause) -> bool:
        return bool((self.host_cause[self.on_thread] == cause).any())

    def scales(self, change: Change) -> Floats:
        """What is left of each stretch of each edge."""
        trace, parts, of_row = self.trace, self.parts, row_scales(self.trace, change)
        gone: list[Cause] = []
        if change.no_data_loading:
            gone.append(Cause.DATA_LOADING)
        if change.no_communication:
            gone.append(Cause.HOST_COMMUNICATION)
        if change.no_host_syncs:
            gone.append(Cause.SYNC)
        scale = of_row[parts.row]
        if change.no_host_overhead:
            gone += OVERHEAD if trace.devices else [Cause.PYTHON]
            launch = self.graph.kind[parts.edge] == Edge.LAUNCH
            scale[launch & (parts.cause == PathCause.LAUNCH_DELAY)] = 0
        scale[self.on_thread & is_any(self.host_cause, gone)] = 0
        return scale

    def _times(self, weight_ns: Ints) -> Ints:
        time = [0] * len(self.graph.time_ns)
        for source, target, weight in zip(*self._ends, weight_ns.tolist(), strict=True):
            if (reached := time[source] + weight) > time[target]:
                time[target] = reached
        return np.array(time, np.int64)

    def _window_edges(self, time_ns: Ints, only_faster: bool) -> Ints:
        """The first window's start and every window's end, under these times."""
        model, graph = self.model, self.graph
        opening = graph.marker_start[:1] if len(graph.marker_start) else np.array([0])
        if model.steps.is_marked and not len(graph.marker_start):
            # A marker on a device's own timeline opens with the first work inside it.
            inside = graph.work_start[model.steps.position[graph.work] == 0]
            opening = inside if inside.size else opening
        before, after = (
            np.append(opening[t[opening].argmin()], model.last_nodes(t))
            for t in (graph.time_ns, time_ns)
        )
        reached, reaches = (
            np.maximum.accumulate(t) for t in (graph.time_ns[before], time_ns[after])
        )
        gain = reached - reaches
        if only_faster:
            # A gain that a later iteration gives back only moved the line between two windows.
            gain = np.minimum.accumulate(gain[::-1])[::-1]
        return np.maximum.accumulate(np.append(model.start_ns[:1], model.end_ns) - gain)

    def run(self, change: Change) -> Outcome:
        graph, parts, scale = self.graph, self.parts, self.scales(change)
        left = np.rint((parts.end - parts.start) * scale).astype(np.int64)
        weight = sum_by(parts.edge, left, len(graph.source))
        if change.no_host_syncs:
            weight[(graph.kind == Edge.SYNC) | (graph.kind == Edge.POLL)] = _NO_EDGE
        time = self._times(weight)
        edges = self._window_edges(time, only_faster=bool((scale <= 1).all()))
        return Outcome(np.diff(edges)[self.windows], left, weight, time, edges)

    def saved_ns(self, outcome: Outcome) -> int:
        return median(self.recorded_walls_ns) - median(outcome.walls_ns)

    @cached_property
    def compute_ns(self) -> int:
        """The busiest device's recorded compute time in a window."""
        start, end = self.scope.windows(self.windows)
        compute = (Activity.of(self.trace, device).compute for device in self.scope.timed_devices)
        return max((median(union.length_within(start, end)) for union in compute), default=0)

    @cached_property
    def held_back_ns(self) -> int:
        """The time in which a runtime holds the host back with no sync to show for it, if long."""
        rows = self.trace.select(IN_FLIGHT_LIMIT, Role.ANNOTATION, Role.OP)
        start, end = self.scope.windows(self.windows)
        waits = union(self.trace.start_ns[rows], self.trace.end_ns[rows])
        held_ns = int(waits.length_within(start, end).sum())
        return held_ns if held_ns > HELD_BACK_SHARE * (end - start).sum() else 0

    def is_too_good(self, change: Change, predicted_ns: int) -> bool:
        """Whether the prediction needs kernels that ran one after another to overlap for free."""
        keeps_compute = not change.speedups and change.compute_factor == 1
        return keeps_compute and predicted_ns < OVERLAP_SHARE * self.compute_ns

    def path_causes(self, outcome: Outcome) -> tuple[Ints, Ints]:
        """Stretches of the new critical path: the cause of each, and its time."""
        graph, (_, left, weight, time, edges) = self.graph, outcome
        tight = np.flatnonzero(time[graph.source] + weight == time[graph.target])
        deciding = np.append(-1, tight[run_ends(graph.target[tight])])
        starts = edges[:-1] - self.model.lag_ns
        path, window = self.model.walk(deciding, time, starts, self.windows)
        inside = time[graph.target[path]] - np.maximum(time[graph.source[path]], starts[window])
        share = sum_by(path, inside, len(weight)) / np.maximum(weight, 1)
        return self.parts.cause, np.rint(left * share[self.parts.edge]).astype(np.int64)
