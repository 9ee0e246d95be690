"""Compare a server's steps only with steps of the same phase and batch size."""

from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tracegraph.core.analyses.compare.baseline import Baseline
from tracegraph.core.analyses.compare.samples import StepKind
from tracegraph.core.analyses.compare.statistics import MIN_SAMPLES
from tracegraph.core.base.arrays import Bools, percent
from tracegraph.core.base.units import plural

# Each verdict is a chance of a false alarm, so a phase's rarer batch sizes share one.
MAX_SIZES_APART = 3
# The mix has changed if a phase's share of the steps moved by this many percentage points.
CHANGED_MIX_PCT = 5
NOTHING_ALIKE = "different batches: no phase and batch size occurs on both sides"


class Stratum(NamedTuple):
    """Both sides, cut down to steps that are alike. `batch_size` is None for several or unknown."""

    phase: str | None
    batch_size: int | None
    base: Baseline
    new: Baseline


@dataclass(frozen=True, kw_only=True)
class MixRow:
    """How many steps of a phase each side ran."""

    phase: str
    base_count: int
    new_count: int
    base_pct: float
    new_pct: float
    uncompared_count: int  # of the new side's, for want of such a batch size in the base


def _counts(side: Baseline) -> Counter[StepKind]:
    return Counter(kind for run in side.runs for kind in run.step_kinds or ())


def has_phases(*sides: Baseline) -> bool:
    return all(run.step_kinds for side in sides for run in side.runs)


def _only(side: Baseline, choose: Callable[[list[StepKind]], Bools]) -> Baseline:
    """`choose` is given the steps of all the runs together."""
    chosen = choose([kind for run in side.runs for kind in run.step_kinds or ()])
    by_run = np.split(chosen, np.cumsum([run.size for run in side.runs])[:-1])
    runs = (run.only(at) for run, at in zip(side.runs, by_run, strict=True) if at.any())
    return replace(side, runs=tuple(runs))


def _with_counts(side: Baseline, wanted: Counter[StepKind]) -> Baseline:
    """So many steps of each kind, spread evenly over those that the side has."""

    def choose(kinds: list[StepKind]) -> Bools:
        places: dict[StepKind, list[int]] = {kind: [] for kind in wanted}
        for at, kind in enumerate(kinds):
            places.get(kind, []).append(at)
        chosen = np.zeros(len(kinds), bool)
        for kind, count in wanted.items():
            spread = (2 * np.arange(count) + 1) * len(places[kind]) // (2 * count)
            chosen[np.array(places[kind])[spread]] = True
        return chosen

    return _only(side, choose)


def in_equal_mix(base: Baseline, new: Baseline) -> tuple[Baseline, Baseline] | None:
    """Both sides with as many steps of each kind. None if they have no kind in common."""
    common = _counts(base) & _counts(new)
    return (_with_counts(base, common), _with_counts(new, common)) if common else None


def strata(base: Baseline, new: Baseline) -> Iterator[Stratum]:
    """For each phase its commonest batch sizes, and then the rest in an equal mix."""
    if not has_phases(base, new):
        yield Stratum(None, None, base, new)
        return
    counts = _counts(base), _counts(new)
    common = counts[0] & counts[1]
    for phase in dict.fromkeys(kind.phase for kind, _ in common.most_common()):
        ranked = [kind for kind, _ in common.most_common() if kind.phase == phase]
        apart = [kind for kind in ranked[:MAX_SIZES_APART] if common[kind] >= MIN_SAMPLES]
        if len(ranked) == len(apart) + 1:
            apart = ranked
        for kind in apart:
            before, after = (
                _with_counts(side, Counter({kind: own[kind]}))
                for side, own in zip((base, new), counts, strict=True)
            )
            yield Stratum(phase, kind.size, before, after)
        if rest := Counter({kind: common[kind] for kind in ranked[len(apart) :]}):
            yield Stratum(phase, None, _with_counts(base, rest), _with_counts(new, rest))


def mix(base: Baseline, new: Baseline) -> tuple[MixRow, ...]:
    if not has_phases(base, new):
        return ()
    before, after = _counts(base), _counts(new)
    found = []
    for phase in sorted({kind.phase for kind in before + after}):
        old, now = (sum(n for kind, n in c.items() if kind.phase == phase) for c in (before, after))
        found.append(
            MixRow(
                phase=phase,
                base_count=old,
                new_count=now,
                base_pct=percent(old, before.total()),
                new_pct=percent(now, after.total()),
                uncompared_count=sum(
                    n for kind, n in after.items() if kind.phase == phase and kind not in before
                ),
            )
        )
    return tuple(found)


def mix_notes(rows: tuple[MixRow, ...]) -> Iterator[str]:
    if moved := [row for row in rows if abs(row.new_pct - row.base_pct) >= CHANGED_MIX_PCT]:
        shares = ", ".join(f"{r.phase} {r.base_pct:.0f}% to {r.new_pct:.0f}%" for r in moved)
        yield f"the mix of steps changed, which is not judged: {shares}"
    if alone := [row for row in rows if row.uncompared_count]:
        counts = ", ".join(f"{r.uncompared_count:,} of {r.new_count:,} {r.phase}" for r in alone)
        yield f"steps of a batch size that the base lacks are not compared: {counts}"


def stratum_text(phase: str | None, batch_size: int | None) -> str:
    """As "decode, 32 requests"."""
    if phase is None or batch_size is None:
        return phase or ""
    return f"{phase}, {plural(batch_size, 'request' if phase == 'decode' else 'token')}"
