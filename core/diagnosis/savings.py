"""What a fix would save in a step, by replaying the dependency graph."""

from dataclasses import replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Ints, lookup, median
from tracegraph.core.derived.selection import Scope
from tracegraph.core.diagnosis.evidence import command_line
from tracegraph.core.model.series import series_of
from tracegraph.core.replay.rank import Change, Replay

# A larger trace is cut down to a few typical iterations first, so that `analyze` stays fast.
MAX_ROWS, TYPICAL_ITERATIONS = 150_000, 3
# Beyond this, even those few are left to `what-if`.
MAX_EXCERPT_ROWS = 1_000_000
# A fix is not worth naming if it saves less than this share of a step.
LEAST_SAVING_SHARE = 0.02


class Saving(NamedTuple):
    saved_ns: int
    command: str  # the `what-if` that predicts it


def _typical_run(scope: Scope) -> Ints:
    """Consecutive complete iterations whose times are nearest the median."""
    start, end = scope.windows(scope.complete)
    # A server's steps of one phase can lie far apart, and all between them would be replayed too.
    apart_ns = np.append(start[1:] - end[:-1], 0)
    distance = np.abs(end - start - median(end - start)) + apart_ns
    of_runs = np.convolve(distance, np.ones(TYPICAL_ITERATIONS), "valid")
    first = int(of_runs.argmin())
    return scope.complete[first : first + TYPICAL_ITERATIONS]


def _excerpt(scope: Scope, windows: Ints) -> tuple[Scope, Ints]:
    """These iterations as a trace of their own, behind those whose work they still wait for."""
    trace, steps = scope.trace, scope.steps
    markers = steps.markers
    first = max(int(np.searchsorted(steps.end_ns, markers.opens_ns[windows[0]])) - 1, 0)
    markers = markers.at(np.arange(first, windows[-1] + 1))
    low, high = markers.opens_ns[0], markers.owns_until_ns[-1]
    kept = (trace.start_ns >= low) & (
        trace.start_ns < np.where(trace.on_host, high, steps.end_ns[windows[-1]])
    )
    launched = np.flatnonzero(trace.launch >= 0)
    kept[launched] = kept[trace.launch[launched]]
    kept[markers.row] = True
    rows = np.flatnonzero(kept)
    excerpt = trace.subset(rows)
    assert steps.source is not None
    series = series_of(excerpt, replace(markers, row=lookup(rows, markers.row)), steps.source)
    selection = replace(scope.selection, iterations=None, phase=None)
    return Scope(excerpt, selection, series), windows - first


class Savings:
    def __init__(self, scope: Scope) -> None:
        self._scope = scope
        steps = scope.steps
        is_long = len(scope.trace) > MAX_ROWS and len(scope.complete) > TYPICAL_ITERATIONS
        self._run = (
            _typical_run(scope) if is_long and scope.trace.on_host[steps.row].all() else None
        )

    @cached_property
    def _replay(self) -> Replay | None:
        scope, windows = (
            (self._scope, None) if self._run is None else _excerpt(self._scope, self._run)
        )
        return Replay(scope, windows) if len(scope.trace) <= MAX_EXCERPT_ROWS else None

    def of(self, fix: Change) -> Saving | None:
        if self._replay is None or self._replay.held_back_ns:
            return None
        options = fix.options()
        if self._run is not None:
            numbers = self._scope.steps.index[self._run]
            options += ["--iterations", f"{numbers.min()}-{numbers.max()}"]
        outcome = self._replay.run(fix)
        if self._replay.is_too_good(fix, median(outcome.walls_ns)):
            return None
        saved_ns = self._replay.saved_ns(outcome)
        return Saving(saved_ns, command_line(self._scope, "what-if", *options))
