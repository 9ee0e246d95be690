"""Compare a server's steps only with steps of the same phase and of a like size."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tracegraph.core.analyses.compare import pairing
from tracegraph.core.analyses.compare.baseline import Baseline, Run
from tracegraph.core.analyses.compare.metrics import METRICS
from tracegraph.core.analyses.compare.pairing import Steps
from tracegraph.core.analyses.compare.statistics import MIN_SAMPLES
from tracegraph.core.base.arrays import median, percent
from tracegraph.core.base.units import plural

# Each verdict is a chance of a false alarm, so a phase's rarer batch sizes share one.
MAX_SIZES_APART = 3
# The mix has changed if a phase's share of the steps moved by this many percentage points.
CHANGED_MIX_PCT = 5
NOTHING_ALIKE = (
    "different batches: no step has one of its phase, size and context on the other side"
)


class Stratum(NamedTuple):
    """Both sides, cut down to steps that are alike. `batch_size` is None for several or unknown."""

    phase: str | None
    batch_size: int | None
    base: Baseline
    new: Baseline


class _Group(NamedTuple):
    """The places of a stratum's steps on each side."""

    phase: str
    size: int | None
    base: list[int]
    new: list[int]
    is_fitted: bool = False  # whether their times are put on the level of one size


@dataclass(frozen=True, kw_only=True)
class MixRow:
    """How many steps of a phase each side ran."""

    phase: str
    base_count: int
    new_count: int
    base_pct: float
    new_pct: float
    uncompared_count: int  # of the new side's, for want of a like step in the base


def _steps(side: Baseline) -> Steps:
    return dict(enumerate(kind for run in side.runs for kind in run.step_kinds or ()))


def has_phases(*sides: Baseline) -> bool:
    return all(run.step_kinds for side in sides for run in side.runs)


def _only(side: Baseline, places: Sequence[int]) -> Baseline:
    sizes = [run.size for run in side.runs]
    by_run = np.split(np.isin(np.arange(sum(sizes)), places), np.cumsum(sizes)[:-1])
    runs = (run.only(at) for run, at in zip(side.runs, by_run, strict=True) if at.any())
    return replace(side, runs=tuple(runs))


def _of_phase(steps: Steps, phase: str, less: Container[int] = ()) -> Steps:
    return {at: kind for at, kind in steps.items() if kind.phase == phase and at not in less}


def _can_fit(steps: Steps) -> bool:
    sizes = {kind.size for kind in steps.values()}
    return len(sizes) >= pairing.SIZES_TO_FIT and None not in sizes


def _groups(base: Baseline, new: Baseline, exact: bool) -> Iterator[_Group]:
    """For each phase its commonest batch sizes, and then the rest in pairs."""
    before, after = _steps(base), _steps(new)
    before, after = (
        pairing.with_like_context(before, after),
        pairing.with_like_context(after, before),
    )
    places = pairing.by_work(before), pairing.by_work(after)
    common = Counter(
        {k: min(len(at), len(places[1][k])) for k, at in places[0].items() if k in places[1]}
    )
    for phase, _ in Counter(kind.phase for kind in before.values()).most_common():
        ranked = [kind for kind, _ in common.most_common() if kind.phase == phase]
        apart = [kind for kind in ranked[:MAX_SIZES_APART] if common[kind] >= MIN_SAMPLES]
        for kind in apart:
            yield _Group(phase, kind.size, places[0][kind], places[1][kind])
        rest = [
            _of_phase(side, phase, {at for kind in apart for at in own[kind]})
            for side, own in zip((before, after), places, strict=True)
        ]
        near = pairing.FITTED_NEAR_SHARE if _can_fit(rest[0]) else pairing.NEAR_SHARE
        old, now = pairing.paired(rest[0], rest[1], 0 if exact else near)
        kinds = {
            k._replace(context=None) for k in (*map(before.get, old), *map(after.get, now)) if k
        }
        if len(kinds) == 1:
            yield _Group(phase, (kind := kinds.pop()).size, places[0][kind], places[1][kind])
        elif kinds:
            yield _Group(phase, None, old, now, _can_fit(rest[0]))


def _levelled(base: Baseline, new: Baseline) -> tuple[Baseline, Baseline]:
    """Each time as it would be at the median size. Else the sizes' spread would hide any change."""
    sizes = [kind.size or 0 for kind in _steps(base).values()]
    lines = {
        name: pairing.resistant_line(sizes, np.concatenate([r.metrics[name] for r in base.runs]))
        for name, info in METRICS.items()
        if info.unit == "ns" and all(name in run.metrics for run in (*base.runs, *new.runs))
    }

    def level(run: Run) -> Run:
        size, metrics = (
            np.array([kind.size or 0 for kind in run.step_kinds or ()]),
            dict(run.metrics),
        )
        for name, (intercept, slope) in lines.items():
            if (
                slope > 0
                and intercept + slope * min(sizes) * (1 - 2 * pairing.FITTED_NEAR_SHARE) > 0
            ):
                factor = (intercept + slope * median(sizes)) / (intercept + slope * size)
                metrics[name] = np.rint(metrics[name] * factor).astype(np.int64)
        return replace(run, metrics=metrics)

    before, after = (replace(side, runs=tuple(map(level, side.runs))) for side in (base, new))
    return before, after


def in_equal_mix(base: Baseline, new: Baseline) -> tuple[Baseline, Baseline] | None:
    """Both sides with as many steps of each kind. None if they have no kind in common."""
    old, now = [], []
    for group in _groups(base, new, exact=False):
        count = min(len(group.base), len(group.new))
        old += pairing.spread(group.base, count)
        now += pairing.spread(group.new, count)
    return (_only(base, old), _only(new, now)) if old else None


def strata(base: Baseline, new: Baseline, exact: bool = False) -> Iterator[Stratum]:
    """`exact` is for counts, which must agree exactly, and so need steps of the very same size."""
    if not has_phases(base, new):
        yield Stratum(None, None, base, new)
        return
    for group in _groups(base, new, exact):
        sides = _only(base, group.base), _only(new, group.new)
        yield Stratum(group.phase, group.size, *(_levelled(*sides) if group.is_fitted else sides))


def mix(base: Baseline, new: Baseline) -> tuple[MixRow, ...]:
    if not has_phases(base, new):
        return ()
    before, after = (Counter(kind.phase for kind in _steps(side).values()) for side in (base, new))
    compared: Counter[str] = Counter()
    for group in _groups(base, new, exact=False):
        compared[group.phase] += len(group.new)
    return tuple(
        MixRow(
            phase=phase,
            base_count=before[phase],
            new_count=after[phase],
            base_pct=percent(before[phase], before.total()),
            new_pct=percent(after[phase], after.total()),
            uncompared_count=after[phase] - compared[phase],
        )
        for phase in sorted(before + after)
    )


def size_notes(base: Baseline, new: Baseline) -> Iterator[str]:
    before, after = (
        {k.phase for k in _steps(side).values() if k.size is None} for side in (base, new)
    )
    if unsized := sorted(before & after):
        yield (
            f"the names of {' and '.join(unsized)} steps give no token count, so they are compared "
            "as if both sides had the same prompts"
        )


def mix_notes(rows: tuple[MixRow, ...]) -> Iterator[str]:
    if moved := [row for row in rows if abs(row.new_pct - row.base_pct) >= CHANGED_MIX_PCT]:
        shares = ", ".join(f"{r.phase} {r.base_pct:.0f}% to {r.new_pct:.0f}%" for r in moved)
        yield f"the mix of steps changed, which is not judged: {shares}"
    if alone := [row for row in rows if row.uncompared_count]:
        counts = ", ".join(f"{r.uncompared_count:,} of {r.new_count:,} {r.phase}" for r in alone)
        yield f"steps without one of a like size and context in the base are not compared: {counts}"


def stratum_text(phase: str | None, batch_size: int | None) -> str:
    """As "decode, 32 requests"."""
    if phase is None or batch_size is None:
        return phase or ""
    return f"{phase}, {plural(batch_size, 'request' if phase == 'decode' else 'token')}"
