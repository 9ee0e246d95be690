"""Take the effect of their sizes out of a server's step times. Else it would hide any change."""

from collections.abc import Callable, Iterator
from dataclasses import replace

import numpy as np

from tracegraph.core.base.arrays import Floats, lower_median
from tracegraph.core.compare import pairing
from tracegraph.core.compare.baseline import Baseline
from tracegraph.core.compare.metrics import METRICS


class _Sized:
    """A side with the work and size of each step, which are the same for all its metrics."""

    def __init__(self, side: Baseline) -> None:
        self.side, kinds = side, side.step_kinds
        self.work = np.array([f"{kind.phase} {kind.speculates}" for kind in kinds])
        self.sizes = np.array([kind.size or 0 for kind in kinds], float)


def _times(side: Baseline, name: str) -> Floats:
    return np.concatenate([run.metrics[name] for run in side.runs]).astype(float)


def _time_metrics(*sides: Baseline) -> Iterator[str]:
    for name, info in METRICS.items():
        if info.unit == "ns" and all(name in run.metrics for side in sides for run in side.runs):
            yield name


def _with_times(side: Baseline, times: dict[str, Floats]) -> Baseline:
    runs, first = [], 0
    for run in side.runs:
        own = {k: np.rint(ns[first : first + run.size]).astype(np.int64) for k, ns in times.items()}
        runs.append(replace(run, metrics=run.metrics | own))
        first += run.size
    return replace(side, runs=tuple(runs))


def _curve(sizes: Floats, times: Floats, is_smooth: bool) -> Callable[[Floats], Floats]:
    """A step's time by its size: through each known size, or with `is_smooth` on one line."""
    intercept, slope = pairing.resistant_line(sizes, times)
    slope = max(slope, 0)
    if is_smooth:
        return lambda wanted: intercept + slope * wanted
    known = np.unique(sizes)
    medians = [lower_median(times[sizes == size]) for size in known]
    return lambda wanted: (
        np.interp(wanted, known, medians) + slope * (wanted - wanted.clip(known[0], known[-1]))
    )


def _usual_times(known: _Sized, steps: _Sized, name: str, may_smooth: bool) -> Floats:
    """What these steps took in `known`, by their phases and sizes."""
    times, usual = _times(known.side, name), np.zeros(len(steps.sizes))
    for each in np.unique(steps.work):
        alike, own = known.work == each, steps.work == each
        is_smooth = may_smooth and len(np.unique(known.sizes[alike])) >= pairing.SIZES_TO_FIT
        usual[own] = _curve(known.sizes[alike], times[alike], is_smooth)(steps.sizes[own])
    return usual


def scaled(base: Baseline, new: Baseline, known: Baseline) -> tuple[Baseline, Baseline]:
    """Each time as it would be at the median size, so that every step counts the same."""
    before, after = {}, {}
    reference, *sides = map(_Sized, (known, base, new))
    for name in _time_metrics(known, new):
        old, now = (_usual_times(reference, side, name, may_smooth=True) for side in sides)
        if min(old.min(), now.min()) <= 0:  # a line can fall below zero
            old, now = (_usual_times(reference, side, name, may_smooth=False) for side in sides)
        if min(old.min(), now.min()) > 0:
            before[name] = _times(base, name) * np.median(old) / old
            after[name] = _times(new, name) * np.median(old) / now
    return _with_times(base, before), _with_times(new, after)


def shifted(base: Baseline, new: Baseline, known: Baseline) -> tuple[Baseline, Baseline]:
    """Each time as the mean step's, plus what it took beyond the usual. So the total stays."""
    before, after = {}, {}
    reference, *sides = map(_Sized, (known, base, new))
    for name in _time_metrics(known, new):
        old, now = (_usual_times(reference, side, name, may_smooth=False) for side in sides)
        before[name] = _times(base, name) - old + now.mean()
        after[name] = _times(new, name) - now + now.mean()
    return _with_times(base, before), _with_times(new, after)
