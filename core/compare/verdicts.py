"""The verdict on a metric. It has regressed if any view of its samples shows that.

- The median: the typical step is past the limit, and a rank test confirms it.
- The mean: the run as a whole is, by more than hiccups and the baseline's noise explain.
- The minimum: for samples too scattered for either, even the quickest step is far slower.

Each view grows with every sample of the new side, and takes its margin from the baseline alone.
So a slower run never gets a better verdict, and no run regresses against itself.
"""

import math
from collections import Counter
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Floats, lower_median
from tracegraph.core.compare import likeness, metrics, noise, series
from tracegraph.core.compare.baseline import Baseline
from tracegraph.core.compare.metrics import MEAN, MIN, Metric
from tracegraph.core.compare.rules import Allowance
from tracegraph.core.compare.series import Samples, Series
from tracegraph.core.compare.statistics import (
    IMPROVED,
    INCONCLUSIVE,
    MIN_SAMPLES,
    REGRESSED,
    UNCHANGED,
    WORST_FIRST,
    Judgement,
    judge,
)

# Noise only ever adds time. It does not explain that a step's least time grew by this share more
# than the limit. Parts of a step can be tiny and erratic, so this is only for the whole.
MOST_NOISE_SHARE = 1 / 3
_WHOLE_STEP = (metrics.WALL, metrics.BUSY, metrics.BUSY_WITHOUT_COMMUNICATION, "iteration.host")


class View(NamedTuple):
    """Both sides by one statistic."""

    statistic: str
    base: float
    new: float
    judgement: Judgement


def _typical(
    base: Baseline,
    sides: tuple[Samples, Samples],
    metric: Metric,
    allowance: Allowance,
    either_way: bool,
) -> View:
    """Judge by the metric's own statistic, which is the median unless a rule names another."""
    before, after = sides
    judgement = judge(
        before.values,
        after.values,
        allowance.over(before.value),
        after.statistic,
        repeatable=metric.is_count,
        either_way=either_way,
    )
    is_within_spread = after.value - before.value <= allowance.spread * before.value
    if judgement.verdict == REGRESSED and (
        is_within_spread or series.is_like_a_run_of(base, after, metric)
    ):
        judgement = Judgement(
            verdict=INCONCLUSIVE, p_value=judgement.p_value, interval=judgement.interval
        )
    return View(metric.statistic, before.value, after.value, judgement)


def _means(runs: Series) -> Floats:
    return np.array([run.mean() for run in runs])


def _by_mean(before: Series, after: Series, allowance: Allowance) -> View:
    """The baseline's worst hiccup is taken out of it, and excuses only one as large in the new run."""
    hiccups = list(map(noise.worst_hiccup, before))
    steady = [noise.less_hiccups(run, [ns]) for run, ns in zip(before, hiccups, strict=True)]
    is_cold = noise.is_outlier(_means(steady))
    warm = [run for run, cold in zip(steady, is_cold, strict=True) if not cold]
    # The new side may have as large a share of cold runs.
    warm_count = len(after) - len(after) * int(is_cold.sum()) // len(before)
    steps, run_size = np.concatenate(warm), sum(map(len, before)) / len(before)

    def new_mean(forgiven: list[float], as_in_base: float = 0) -> float:
        runs = [
            noise.less_hiccups(run, forgiven + [as_in_base] * max(round(len(run) / run_size), 1))
            for run in after
        ]
        return float(np.median(np.sort(_means(runs))[:warm_count]))

    base = float(np.median(_means(warm)))
    margin = max(noise.chance_growth(steps, sum(map(len, after))), allowance.spread * base)
    if len(before) >= MIN_SAMPLES:
        margin = max(margin, noise.chance_growth(_means(warm), len(after)))
    least = new_mean(noise.usual_hiccups(lower_median(steps)), max(hiccups))
    if least - base > max(allowance.over(base), margin):
        # The plain means are what the run lost, unless a hiccup in the baseline hides that.
        old, now = float(_means(before).mean()), float(_means(after).mean())
        shown = (old, now) if now - old > allowance.over(old) else (base, least)
        return View(MEAN, *shown, Judgement(verdict=REGRESSED))
    most = new_mean([math.inf])
    verdict = INCONCLUSIVE if most - base > allowance.over(base) else UNCHANGED
    return View(MEAN, base, most, Judgement(verdict=verdict))


def _by_period(before: Series, after: Series, allowance: Allowance) -> View | None:
    """Where the baseline has a heavy step in every so many, the samples are whole rounds of them."""
    periods = Counter(filter(None, map(noise.period_of_heavy_steps, before)))
    if not periods:
        return None
    period = periods.most_common(1)[0][0]
    old, now = (
        np.concatenate([run[: len(run) // period * period] for run in runs])
        .reshape(-1, period)
        .mean(axis=1)
        for runs in (before, after)
    )
    if len(now) < 2:
        return None  # one round cannot be told from a hiccup
    base, new = float(np.median(old)), lower_median(now)
    margin = noise.chance_growth(noise.without_outliers(old), len(now))
    grew = new - base > max(allowance.over(base), margin)
    return View(MEAN, base, new, Judgement(verdict=REGRESSED if grew else UNCHANGED))


def _by_total(before: Series, after: Series, allowance: Allowance) -> View:
    """Judge by plain means. A stall that multiplies a run's time or is in every run is no hiccup."""
    old, now = _means(before), _means(after)
    base, new = float(old.mean()), float(now.mean())
    is_far_longer = allowance.is_of_whole_run and new > noise.MOST_HICCUP_RATIO * base
    is_in_each_run = min(len(old), len(now)) >= MIN_SAMPLES and now.min() > old.max()
    grew = new - base > allowance.over(base) and (is_far_longer or is_in_each_run)
    return View(MEAN, base, new, Judgement(verdict=REGRESSED if grew else UNCHANGED))


def _undisturbed(runs: Series) -> float:
    """A typical step, if slow ones are disturbances: the lower quartile, though never the quickest
    step alone. Or the median without the slowest step or run, where that is less."""
    steps = np.sort(np.concatenate(runs))
    quicker_runs = sorted(runs, key=lambda run: float(np.median(run)))[:-1] or runs
    rests = (steps[: max(len(steps) - 1, 1)], np.concatenate(quicker_runs))
    quartile = steps[: max(len(steps) // 4, 1) + 1][-1]
    return float(min(quartile, *map(np.median, rests)))


def _by_minimum(before: Series, after: Series, allowance: Allowance) -> View:
    """The median must lie as far above a typical step, so that one quick step in the baseline fails nothing."""
    old, now = (np.sort(np.concatenate(runs)) for runs in (before, after))
    pairs = ((old[0], now[0]), (_undisturbed(before), np.median(now)))
    share = max(MOST_NOISE_SHARE, allowance.spread)
    grew = all(base > 0 and new - base > allowance.over(base) + share * base for base, new in pairs)
    verdict = REGRESSED if grew else UNCHANGED
    return View(MIN, float(old[0]), float(now[0]), Judgement(verdict=verdict))


def deciding_view(
    base: Baseline,
    new: Baseline,
    sides: tuple[Samples, Samples],
    metric: Metric,
    allowance: Allowance,
    either_way: bool,
) -> View:
    """The first view with the worst verdict. `sides` are the samples from `series.for_change`.

    With `either_way`, a fall is looked for as a rise is.
    """
    views = [_typical(base, sides, metric, allowance, either_way)]
    # A mean over only the last iterations would miss rare work that the other side's includes.
    is_cut = metric.table is not None and any(map(likeness.lacks_early_names, (base, new)))
    if metric.is_judged_by_mean and not is_cut:
        before, after = (series.series(side, metric) or () for side in (base, new))
        views.append(_by_mean(before, after, allowance))
        views += filter(None, [_by_period(before, after, allowance)])
        if metric.name in _WHOLE_STEP:
            views.append(_by_total(before, after, allowance))
            views.append(_by_minimum(before, after, allowance))
        if either_way and views[0].judgement.verdict == UNCHANGED:
            reverse = _by_mean(after, before, allowance)
            if reverse.judgement.verdict == REGRESSED:
                views.append(View(MEAN, reverse.new, reverse.base, Judgement(verdict=IMPROVED)))
    return min(views, key=lambda view: WORST_FIRST.index(view.judgement.verdict))


def mean_for_budget(runs: Series, metric: Metric, limit: float) -> float | None:
    """A typical run's mean time without its hiccups, or the rate that follows from that."""
    is_rate = metric.name in (metrics.TOKEN_RATE, metrics.MFU)
    if not (metric.is_judged_by_mean and limit > 0 and (is_rate or metric.unit == "ns")):
        return None
    if is_rate:
        runs, limit = [1 / run.clip(np.finfo(np.float32).tiny) for run in runs], 1 / limit
    steady = [noise.less_hiccups(run, noise.usual_hiccups(limit)) for run in runs]
    mean, total = float(np.median(_means(steady))), float(_means(runs).mean())
    mean = total if total > noise.MOST_HICCUP_RATIO * limit else mean
    return 1 / mean if is_rate else mean
