"""Steps in a history, and what grows from one to the next."""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracegraph.core.analyses.memory.results import Leak, ranked
from tracegraph.core.analyses.memory.usage import GROWTH_MIN_ITERATIONS, steady_rise
from tracegraph.core.analyses.snapshot.owners import Owners
from tracegraph.core.analyses.snapshot.passes import Passes
from tracegraph.core.analyses.snapshot.replay import Replay
from tracegraph.core.base.arrays import Ints, groups, median, no_rows, sum_by
from tracegraph.core.model.snapshot import Annotation
from tracegraph.core.semantics.frames import STEP_ANNOTATIONS, Phase

# A recurring line marks the steps only if its loop takes up this share of the history.
LOOP_SHARE = 0.5
LONGEST_TURN = 4  # times the median, in entries


class StepMarks(NamedTuple):
    moments: Ints  # the same point of each step
    source: str | None


def _annotated(life: Replay, annotations: Sequence[Annotation]) -> Iterator[StepMarks]:
    if life.time_us is None:
        return
    for pattern in STEP_ANNOTATIONS:
        by_name = defaultdict(list)
        for each in annotations:
            if not each.is_start and pattern.match(each.name) and each.time_us >= life.time_us[0]:
                # Steps are numbered in their names, and two optimizers are two series.
                by_name[each.name.rstrip("0123456789")].append(each.time_us)
        for name, times in by_name.items():
            moments = np.unique(np.searchsorted(life.time_us, times, "right"))
            yield StepMarks(moments, f"the annotation {name.rstrip('#')}")


def _recurring(life: Replay, owners: Owners, passes: Passes) -> Iterator[StepMarks]:
    """A line outside any model, since a model's layers recur too.

    Its turns must be about equally long, and each must free blocks and run the model, if there is
    one. Otherwise it could be a loop that loads or updates the weights one by one.
    """
    is_plain = (passes.block_phase == Phase.NONE) & (life.stack > 0) & (life.born >= 0)
    born, stack = life.born[is_plain], life.stack[is_plain]
    turnover = np.sort(life.died[life.born >= 0])
    forward = np.sort(life.born[(passes.block_phase == Phase.FORWARD) & (life.born >= 0)])
    in_each_turn = [turnover, forward] if forward.size else [turnover]
    loops = []
    for number, rows in groups(stack):
        moments = np.sort(born[rows])
        if len(moments) <= GROWTH_MIN_ITERATIONS:
            continue
        is_long = moments[-1] - moments[0] >= LOOP_SHARE * len(life.state.entries)
        is_even = np.diff(moments).max() <= LONGEST_TURN * median(np.diff(moments))
        if (
            is_long
            and is_even
            and all(np.diff(e.searchsorted(moments)).all() for e in in_each_turn)
        ):
            loops.append(StepMarks(moments, f"the recurring line {owners.name(number)}"))
    yield from sorted(loops, key=lambda marks: len(marks.moments))


def find_steps(
    life: Replay, owners: Owners, passes: Passes, annotations: Sequence[Annotation]
) -> StepMarks:
    """Steps from the most reliable source with enough to show growth, else from the one with most."""
    candidates = [
        *_annotated(life, annotations),
        StepMarks(passes.last[passes.phase == Phase.OPTIMIZER], "the optimizer's allocations"),
        StepMarks(passes.last[passes.phase == Phase.BACKWARD], "the backward passes"),
    ]
    if all(len(marks.moments) < GROWTH_MIN_ITERATIONS for marks in candidates):
        candidates += _recurring(life, owners, passes)
    none = StepMarks(no_rows(), None)
    return max(none, *candidates, key=lambda marks: min(len(marks.moments), GROWTH_MIN_ITERATIONS))


class Growth(NamedTuple):
    leak: Leak
    held_bytes: int  # at the last step, by the stacks that grow: also from before the history


def find_growth(life: Replay, owners: Owners, moments: Ints) -> Growth | None:
    peak = int(life.requested_level.max())
    usual = steady_rise(life.requested_level[moments], peak)
    if usual is None:
        return None
    first, last = life.alive(int(moments[0])), life.alive(int(moments[-1]))

    def change(label: Ints, values: Ints, size: int) -> Ints:
        return sum_by(label[last], values[last], size) - sum_by(label[first], values[first], size)

    owner, count = owners.label[life.stack], len(owners.names)
    grown, more = change(owner, life.requested, count), change(owner, np.ones_like(owner), count)
    holders = ranked(owners.names, np.where(grown > 0, more.clip(0), 0), grown.clip(0), peak)
    leak = Leak(per_iteration_bytes=usual, iteration_count=len(moments), holders=holders)
    by_stack = change(life.stack, life.requested, len(owners.stacks))
    held = sum_by(life.stack[last], life.requested[last], len(owners.stacks))
    held[0] = by_stack[0]  # blocks without a stack have nothing in common
    return Growth(leak, int(held[by_stack > 0].sum()))
