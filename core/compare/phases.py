"""Compare a server's steps only with steps of the same phase and of a like size."""

from collections import Counter
from collections.abc import Container, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import percent
from tracegraph.core.base.units import plural
from tracegraph.core.compare import levelling, noise, pairing, series
from tracegraph.core.compare.baseline import Baseline
from tracegraph.core.compare.metrics import WALL, Metric
from tracegraph.core.compare.pairing import Steps
from tracegraph.core.compare.rules import Allowance
from tracegraph.core.compare.statistics import MIN_SAMPLES

# Each verdict is a chance of a false alarm, so a phase's rarer batch sizes share one.
MAX_SIZES_APART = 3
# The mix has changed if a phase's share of the steps moved by this many percentage points.
CHANGED_MIX_PCT = 5
ALL_PHASES = "all"
NOTHING_ALIKE = (
    "different batches: no step has one of its phase, size and context on the other side"
)


class Stratum(NamedTuple):
    """Both sides, cut down to steps that are alike. `batch_size` is None for several or unknown."""

    phase: str | None
    batch_size: int | None
    base: Baseline
    new: Baseline
    peers: Baseline | None = None  # the base's commonest steps, of this phase if it has enough

    def allowance(self, metric: Metric, limit: Allowance) -> Allowance:
        """Steps that are too few to show their own noise may differ as much as their peers do."""
        limit = replace(limit, is_of_whole_run=self.phase in (None, ALL_PHASES))
        counts = self.base.sample_count, self.new.sample_count
        if self.peers is None or metric.is_count or min(counts) >= MIN_SAMPLES:
            return limit
        if not (of_peers := series.series(self.peers, metric)):
            return limit
        peers = np.concatenate(of_peers)
        own = np.concatenate(series.series(self.base, metric) or ())
        spread = noise.relative_spread(peers)
        is_among_peers = self.peers.step_kinds[0].phase == self.phase
        if counts[1] == 1 and is_among_peers and own.any():
            # A hiccup is none the worse for falling on the only step of its size.
            spread = max(spread, limit.percent / 100 * float(peers.sum() / own.mean()))
        return replace(limit, spread=spread)


class _Group(NamedTuple):
    """The places of a stratum's steps on each side."""

    phase: str
    size: int | None
    base: list[int]
    new: list[int]
    is_of_one_kind: bool = True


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
    return dict(enumerate(side.step_kinds))


def has_phases(*sides: Baseline) -> bool:
    return all(run.step_kinds for side in sides for run in side.runs)


def _only(side: Baseline, places: Sequence[int]) -> Baseline:
    """A place that is given twice is there twice."""
    rising, runs, first = np.sort(places), [], 0
    for run in side.runs:
        own = rising[(rising >= first) & (rising < first + run.size)] - first
        first += run.size
        if own.size:
            runs.append(run.at(own))
    return replace(side, runs=tuple(runs))


def _of_phase(steps: Steps, phase: str, less: Container[int] = ()) -> Steps:
    return {at: kind for at, kind in steps.items() if kind.phase == phase and at not in less}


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
        rest = _of_phase(after, phase, {at for kind in apart for at in places[1][kind]})
        old, now = pairing.paired(_of_phase(before, phase), rest, exact)
        kinds = {
            k._replace(context=None) for k in (*map(before.get, old), *map(after.get, now)) if k
        }
        if len(kinds) == 1:
            yield _Group(phase, (kind := kinds.pop()).size, places[0][kind], places[1][kind])
        elif kinds:
            yield _Group(phase, None, old, now, is_of_one_kind=False)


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
    steps = _steps(base)
    commonest = max(pairing.by_work(steps).values(), key=len)
    for group in _groups(base, new, exact):
        sides = _only(base, group.base), _only(new, group.new)
        if not group.is_of_one_kind:
            sides = levelling.scaled(*sides, base)
        of_phase = max(pairing.by_work(_of_phase(steps, group.phase)).values(), key=len)
        peers = next((at for at in (of_phase, commonest) if len(at) >= MIN_SAMPLES), None)
        yield Stratum(
            group.phase, group.size, *sides, None if peers is None else _only(base, peers)
        )


def all_steps(base: Baseline, new: Baseline) -> Stratum | None:
    """Every step that has a like one, weighed by its time.

    A few long prompts can be most of a run, and yet be only a hiccup or two in their own stratum.
    """
    groups = list(_groups(base, new, exact=False)) if has_phases(base, new) else []
    if not groups:
        return None
    before = _only(base, list({at for group in groups for at in group.base}))
    after = _only(new, list({at for group in groups for at in group.new}))
    return Stratum(ALL_PHASES, None, *levelling.shifted(before, after, base))


def uncompared_ns(base: Baseline, new: Baseline, exact: bool) -> dict[str, int]:
    """By phase, the time of the new side's steps that have no like one in the base."""
    if not has_phases(base, new):
        return {}
    compared = {at for group in _groups(base, new, exact) for at in group.new}
    wall_ns = np.concatenate([run.metrics[WALL] for run in new.runs]).tolist()
    totals: Counter[str] = Counter()
    for at, kind in _steps(new).items():
        if at not in compared:
            totals[kind.phase] += wall_ns[at]
    return dict(totals)


def mix(base: Baseline, new: Baseline) -> tuple[MixRow, ...]:
    if not has_phases(base, new):
        return ()
    before, after = (Counter(kind.phase for kind in side.step_kinds) for side in (base, new))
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
    before, after = ({k.phase for k in side.step_kinds if k.size is None} for side in (base, new))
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
    """A stratum's name, such as "decode, 32 requests"."""
    if phase == ALL_PHASES:
        return "all steps"
    if phase is None or batch_size is None:
        return phase or ""
    return f"{phase}, {plural(batch_size, 'request' if phase == 'decode' else 'token')}"
