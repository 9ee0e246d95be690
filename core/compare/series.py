"""Choose the samples on which a metric is judged."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from tracegraph.core.base.arrays import Floats
from tracegraph.core.compare import metrics, noise
from tracegraph.core.compare.baseline import Baseline, Run
from tracegraph.core.compare.metrics import BUSY, MAX, MEDIAN, PEAK, Metric
from tracegraph.core.compare.statistics import MIN_SAMPLES, summarise

# A metric's value in every iteration, for each run of a side.
Series = Sequence[Floats]


@dataclass(frozen=True, eq=False, kw_only=True)
class Samples:
    values: Floats
    statistic: str  # the one that gives `value`
    each: str  # what a sample is: "iteration", "run", "trace" or "snapshot"
    only_occurrences: bool  # whether the iterations without such work are left out

    @property
    def value(self) -> float:
        return summarise(self.values, self.statistic)


def matching(run: Run, metric: Metric) -> list[int]:
    """The positions of the names that the metric's pattern finds in its table."""
    assert metric.table is not None and metric.pattern is not None
    names = run.tables[metric.table].names
    return [index for index, name in enumerate(names) if metric.pattern.search(name)]


def occurs(side: Baseline, metric: Metric) -> bool:
    """Whether a name that the metric's pattern finds ran in any of the samples."""
    assert metric.table is not None
    return any(
        run.tables[metric.table].totals("count", matching(run, metric)).any() for run in side.runs
    )


def _rate(run: Run, name: str) -> Floats | None:
    values = run.metrics
    if name == metrics.OVERLAP:
        sent = values.get(metrics.COMMUNICATION)
        if sent is None or not sent.any():
            return None
        exposed = values[metrics.EXPOSED_COMMUNICATION]
        return np.asarray(100 - 100 * exposed[sent > 0] / sent[sent > 0], np.float64)
    amount, scale = (metrics.TOKENS, 1e9) if name == metrics.TOKEN_RATE else (metrics.AT_PEAK, 100)
    if amount not in values:
        return None
    return np.asarray(float(scale) * values[amount] / values[metrics.WALL].clip(1), np.float64)


def _run_series(run: Run, metric: Metric) -> Floats | None:
    """None if the run cannot give the metric. Names that are absent took no time."""
    if metric.table is not None:
        table = run.tables[metric.table]
        on_device = metric.table == "kernel" or "device" in metric.field
        if not (table.names and table.size) or (on_device and BUSY not in run.metrics):
            return None
        return table.totals(metric.field, matching(run, metric))
    if metric.name == metrics.IDLE_SHARE and BUSY in run.metrics:
        idle, busy = run.metrics[metrics.IDLE], run.metrics[BUSY]
        return np.asarray(100 * idle / np.maximum(idle + busy, 1), np.float64)
    if metric.name == metrics.BUSY_WITHOUT_COMMUNICATION and BUSY in run.metrics:
        return np.add(
            run.metrics[metrics.COMPUTE], run.metrics[metrics.EXPOSED_MEMORY], dtype=float
        )
    if metric.name in metrics.RATES:
        return _rate(run, metric.name)
    if metric.name not in run.metrics:
        return None
    values = run.metrics[metric.name].astype(np.float64)
    if metric.name == PEAK and metric.statistic == MAX and run.peak_bytes is not None:
        # Memory runs out wherever the peak is, so one outside the complete iterations counts too.
        values[values.argmax()] = max(values.max(), run.peak_bytes)
    return values


def series(side: Baseline, metric: Metric) -> Series | None:
    per_run = [values for run in side.runs if (values := _run_series(run, metric)) is not None]
    return per_run if len(per_run) == len(side.runs) else None


def _occurring_share(runs: Series) -> float:
    return sum(map(np.count_nonzero, runs)) / sum(map(len, runs))


def _is_occasional(runs: Series, metric: Metric) -> bool:
    """Work in at most half of the iterations has a median of 0, however much it grows.

    An optimizer under gradient accumulation is such work, and so is an evaluation.
    """
    return (metric.table is not None or metric.is_count) and 0 < _occurring_share(runs) <= 0.5


def _occurrences(runs: Series) -> Series:
    return [values[values > 0] for values in runs if values.any()]


def _samples(
    side: Baseline, runs: Series, metric: Metric, by_run: bool, only_occurrences: bool
) -> Samples:
    if by_run:
        values = np.array([summarise(each, metric.statistic) for each in runs])
        return Samples(
            values=values, statistic=MEDIAN, each="run", only_occurrences=only_occurrences
        )
    whole = "snapshot" if side.is_snapshot else "trace"
    return Samples(
        values=np.concatenate(runs),
        statistic=metric.statistic,
        each="iteration" if side.has_iterations else whole,
        only_occurrences=only_occurrences,
    )


def for_budget(side: Baseline, metric: Metric) -> tuple[Samples, Series]:
    """With the runs behind the samples. The side must have the metric.

    A budget on the tail holds for all the iterations, and not only for a typical run's.
    """
    runs = series(side, metric)
    assert runs is not None
    by_run = len(runs) >= MIN_SAMPLES and metric.statistic == MEDIAN
    if is_occasional := _is_occasional(runs, metric):
        runs = _occurrences(runs)
    return _samples(side, runs, metric, by_run, is_occasional), runs


def _frequency_is_the_change(before: Series, after: Series, metric: Metric) -> bool:
    """Whether work moved into every iteration, or out of most without growing in the rest."""
    if _occurring_share(after) == 1:
        return True
    if _occurring_share(before) < 1:
        return False
    values = np.concatenate(after)
    usual = summarise(np.concatenate(before), metric.statistic)
    return not values.any() or summarise(values[values > 0], metric.statistic) <= usual


def _without_cold_runs(before: Series, after: Series) -> tuple[Series, Series]:
    """Pooled with the others, one cold run would move the baseline's median.

    A new side with enough runs to have a cold one too loses as large a share of its slowest steps.
    """
    is_cold = noise.is_outlier(np.array([summarise(run, MEDIAN) for run in before]))
    warm = [run for run, cold in zip(before, is_cold, strict=True) if not cold]
    if len(before) == len(after) and all(map(np.array_equal, before, after)):
        return warm, warm
    if len(after) * is_cold.sum() >= len(before):
        steps = np.sort(np.concatenate(after))
        after = [steps[: math.ceil(len(steps) * sum(map(len, warm)) / sum(map(len, before)))]]
    return warm, after


def _within_iterations(side: Baseline) -> Baseline:
    return replace(side, runs=tuple(replace(run, peak_bytes=None) for run in side.runs))


def for_change(base: Baseline, new: Baseline, metric: Metric) -> tuple[Samples, Samples] | None:
    """None if either side lacks the metric."""
    if metric.name == PEAK and any(run.peak_bytes is None for run in (*base.runs, *new.runs)):
        base, new = _within_iterations(base), _within_iterations(new)
    before, after = series(base, metric), series(new, metric)
    if before is None or after is None:
        return None
    by_run = min(len(before), len(after)) >= MIN_SAMPLES
    all_count = _frequency_is_the_change(before, after, metric)
    was_rare, is_rare = (_is_occasional(runs, metric) and not all_count for runs in (before, after))
    before = _occurrences(before) if was_rare else before
    after = _occurrences(after) if is_rare else after
    if metric.statistic == MEDIAN and not (by_run or metric.is_count):
        before, after = _without_cold_runs(before, after)
    return (
        _samples(base, before, metric, by_run, was_rare),
        _samples(new, after, metric, by_run, is_rare),
    )


def is_like_a_run_of(base: Baseline, new: Samples, metric: Metric) -> bool:
    """Whether pooled iterations are no slower than another run of the base might be.

    The iterations of one run share its luck, so a test on them takes a slow run for a regression.
    A base of several runs shows how slow a run can be with no change. A cold run does not.
    """
    runs = series(base, metric)
    if runs is None or len(runs) < MIN_SAMPLES or new.each == "run" or metric.is_count:
        return False
    runs = _occurrences(runs) if _is_occasional(runs, metric) else runs
    levels = np.array([summarise(run, metric.statistic) for run in runs])
    usual = noise.without_outliers(levels)
    return len(levels) >= MIN_SAMPLES and new.value <= noise.highest_expected(usual)
