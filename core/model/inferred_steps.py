"""Iterations for a trace that marks none. Where the evidence is weak there are none."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, groups, is_any, median, run_ends, take
from tracegraph.core.base.nesting import nearest
from tracegraph.core.base.periods import whole_period
from tracegraph.core.base.symbols import intern
from tracegraph.core.model.markers import Markers, Source, outermost_markers
from tracegraph.core.model.passes import (
    backward_passes,
    in_backward,
    optimizer_slices,
    optimizer_steps,
)
from tracegraph.core.model.recording import Recording
from tracegraph.core.semantics.calls import SYNCS
from tracegraph.core.semantics.copies import Direction
from tracegraph.core.semantics.host import Purpose, is_module_frame
from tracegraph.core.semantics.markers import NAMES_A_LAYER, NAMES_A_STEP, without_numbers
from tracegraph.core.semantics.roles import Role

# A repetition that only its pattern shows must occur this often.
MIN_REPEATS = 3
# Steps are alike if the numbers of their launches, or ops, differ by no more than this share.
ALIKE_SHARE = 0.1
# An annotation spans the steps if it holds this share of the launches from its first to its last.
SPANNED_SHARE = 0.9
# How many optimizers a step may call in turn, and how many annotations are tried.
MAX_OPTIMIZERS, MAX_CANDIDATES = 8, 50
# A period of fewer distinct kernels is more likely a loop inside a step.
MIN_DISTINCT_KERNELS = 4


class _Events:
    """What the program did, in order: the kernels by their launches, or without any, the ops."""

    def __init__(self, trace: Recording) -> None:
        work = trace.launched_work()
        rows, calls = (work, trace.launch[work]) if work.size else (trace.rows(Role.OP),) * 2
        order = np.lexsort((trace.start_ns[rows], trace.start_ns[calls]))
        self.trace, self.row, self.call = trace, rows[order], calls[order]
        self.time_ns, self.name = trace.start_ns[self.call], trace.name_id[self.row]

    def counts(self, bounds_ns: Ints) -> Ints:
        return np.diff(np.searchsorted(self.time_ns, bounds_ns))

    def repeat_between(self, bounds_ns: Ints) -> bool:
        """Whether as much happens from each bound to the next, and nothing new outside them.

        A model's layers repeat too, but its embedding and its head then lie outside.
        """
        counts = self.counts(bounds_ns)
        first, stop = np.searchsorted(self.time_ns, bounds_ns[[0, -1]])
        outside = np.append(self.name[:first], self.name[stop:])
        return _are_alike(counts) and bool(np.isin(outside, self.name[first:stop]).all())


def _are_alike(counts: Ints) -> bool:
    usual = median(counts)
    return usual > 0 and bool((np.abs(counts - usual) <= ALIKE_SHARE * usual).all())


def closing_markers(trace: Recording, rows: Ints) -> Markers:
    """Steps that end with these slices. Optimizers that take turns in a step close it once."""
    backward = backward_passes(trace).start_ns
    if backward.size:
        passes_before = np.searchsorted(backward, trace.start_ns[rows])
        if passes_before[0] != passes_before[-1]:
            rows = rows[run_ends(passes_before)]
    counts = _Events(trace).counts(trace.end_ns[rows])
    for turns in range(1, min(MAX_OPTIMIZERS, len(counts) // 2) + 1):
        names = trace.name_id[rows]
        if (names[turns:] == names[:-turns]).all() and all(
            _are_alike(counts[turn::turns]) for turn in range(turns)
        ):
            rows = rows[(len(rows) - 1) % turns :: turns]
            break
    return Markers.spanning(trace, rows, np.arange(len(rows))).owning_what_precedes()


def _by_optimizer(trace: Recording) -> Markers | None:
    rows = optimizer_steps(trace)
    if rows.size < 2:
        return None
    # An optimizer can be hooked into the backward pass, and then steps once for each parameter.
    rows = outermost_markers(trace, rows[~in_backward(trace, rows)])
    backward = backward_passes(trace).start_ns
    passes_before = np.searchsorted(backward, trace.start_ns[rows])
    if rows.size < 2 or (backward.size and passes_before[0] == passes_before[-1]):
        return None
    markers = closing_markers(trace, rows)
    # A pause after the update, as for logging or garbage collection, is still that step's.
    others = trace.rows(Role.ANNOTATION, Role.OP, Role.RUNTIME)
    others = others[~trace.lie_in(others, optimizer_slices(trace)[0])]
    others = others[
        (trace.lane_id[others] == trace.lane_id[rows[0]]) | (trace.role[others] == Role.RUNTIME)
    ]
    begins = np.append(np.sort(trace.start_ns[others]), trace.window_ns)
    closes = markers.closes_ns.copy()
    closes[:-1] = np.minimum(begins[np.searchsorted(begins, closes[:-1])], closes[1:])
    return replace(markers, closes_ns=closes, owns_until_ns=closes).owning_what_precedes()


def _inside_one_call(trace: Recording, rows: Ints) -> bool:
    """Whether one call of an op or a module holds several of these, which are then its parts."""
    is_call = trace.role == Role.OP
    is_call[trace.rows_named(is_module_frame, Role.PYTHON)] = True
    is_outer = is_call & (take(nearest(trace.parent, is_call), trace.parent) < 0)
    call = nearest(trace.parent, is_outer)[rows]
    return bool(((call[1:] == call[:-1]) & (call[1:] >= 0)).any())


def _of_annotation(events: _Events, rows: Ints) -> Markers | None:
    trace = events.trace
    markers = Markers.spanning(trace, rows, np.arange(len(rows)))
    start = markers.opens_ns
    within = events.time_ns[(events.time_ns >= start[0]) & (events.time_ns < markers.closes_ns[-1])]
    spans = within.size > 0 and np.mean(markers.owner_at(within) >= 0) >= SPANNED_SHARE
    # A name such as "train_step" is evidence in itself, so set-up may lie outside it.
    is_named = (
        spans and trace.named(NAMES_A_STEP, rows[:1])[0] and 2 * within.size > len(events.row)
    )
    if not (is_named or events.repeat_between(start)) or _inside_one_call(trace, rows):
        return None
    if spans:
        return markers
    closes = np.append(start[1:], max(markers.closes_ns[-1], trace.end_ns[events.call[-1]]))
    return replace(
        markers.owning_what_follows(), closes_ns=closes, spans=False, is_cut_by_size=True
    )


def _by_annotation(trace: Recording) -> Markers | None:
    rows = trace.rows(Role.ANNOTATION)
    rows = rows[np.isin(trace.purpose[rows], (Purpose.NONE, Purpose.DATA_LOADING))]
    if len(rows) < MIN_REPEATS:
        return None
    ids, at = np.unique(trace.name_id[rows], return_inverse=True)
    stem = intern(without_numbers(trace.names[index]) for index in ids.tolist())[1][at]
    candidates = [rows[members] for _, members in groups(stem) if len(members) >= MIN_REPEATS]
    candidates.sort(key=lambda members: -int(trace.duration_ns[members].sum()))
    events, series = _Events(trace), []
    for members in candidates[:MAX_CANDIDATES] if len(events.row) else ():
        outer = outermost_markers(trace, members)
        on_one_thread = (trace.lane_id[members] == trace.lane_id[members[0]]).all()
        if on_one_thread and len(outer) >= MIN_REPEATS and (one := _of_annotation(events, outer)):
            if one.spans:
                return one
            series.append(one)
    # Of the parts of a step, the first is the best place to cut.
    return min(series, key=lambda markers: markers.opens_ns[0], default=None)


def _by_backward(trace: Recording) -> Markers | None:
    _, end, rows = backward_passes(trace)
    if len(rows) < MIN_REPEATS or not _Events(trace).repeat_between(end):
        return None
    markers = Markers.spanning(trace, rows, np.arange(len(rows)))
    return replace(markers, closes_ns=end, owns_until_ns=end).owning_what_precedes()


def _meets_the_host(events: _Events) -> Bools:
    """For each launch, whether it moves data to or from the host, or a sync follows it."""
    trace = events.trace
    meets = is_any(trace.copy_direction[events.row], (Direction.HtoD, Direction.DtoH))
    before = np.searchsorted(events.time_ns, trace.start_ns[trace.calls(*SYNCS)]) - 1
    meets[before[before >= 0]] = True
    return meets


def _by_launch_period(trace: Recording) -> Markers | None:
    if not trace.devices or not (trace.launch >= 0).any():
        return None
    events = _Events(trace)
    period = whole_period(events.name, MIN_REPEATS)
    if period is None or len(np.unique(events.name[:period])) < MIN_DISTINCT_KERNELS:
        return None
    count = len(events.name) // period
    # Equal layers also have a period, but a step takes input from the host or gives it a result.
    meets = _meets_the_host(events)[: count * period].reshape(count, period)
    if not meets[:-1].any(axis=1).all():
        return None
    first = 0
    if len(events.name) % period:
        # The recording cut a step. Steps then begin after the host's longest pause.
        pauses = np.diff(events.time_ns, prepend=events.time_ns[0])[: count * period]
        first = int(np.median(pauses.reshape(count, period), axis=0).argmax())
    rows = events.call[first::period]
    opens = trace.start_ns[np.where(trace.op[rows] >= 0, trace.op[rows], rows)]
    if (np.diff(opens) <= 0).any() or _inside_one_call(trace, rows):
        return None
    closes = np.append(opens[1:], trace.end_ns[events.call[-1]])
    markers = Markers.spanning(trace, rows, np.arange(len(rows)))
    markers = replace(markers, opens_ns=opens, closes_ns=closes, spans=False, is_cut_by_size=True)
    return markers.owning_what_follows()


_BY_REPETITION: dict[Source, Callable[[Recording], Markers | None]] = {
    Source.ANNOTATION: _by_annotation,
    Source.BACKWARD: _by_backward,
    Source.LAUNCH_PERIOD: _by_launch_period,
}


def _is_one_step(trace: Recording) -> bool:
    """Whether what repeats can only be micro-batches or layers: there is one update, or most
    layers are named only once or twice."""
    updates = optimizer_steps(trace)
    if updates.size and not in_backward(trace, updates).all():
        return True
    calls = np.bincount(trace.name_id[trace.select(NAMES_A_LAYER, Role.ANNOTATION, Role.PYTHON)])
    return bool(calls.any()) and median(calls[calls > 0]) < MIN_REPEATS


def inferred_markers(trace: Recording) -> tuple[Markers, Source] | None:
    """The markers from the first method of inference that finds any, and that method."""
    if markers := _by_optimizer(trace):
        return markers, Source.OPTIMIZER
    for source, find in () if _is_one_step(trace) else _BY_REPETITION.items():
        if markers := find(trace):
            return markers, source
    return None
