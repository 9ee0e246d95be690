"""The gate. It refuses to judge, rather than pass, whatever it cannot be sure of."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace

from tracegraph.core.analyses.compare import (
    blame,
    likeness,
    metrics,
    notes,
    phases,
    refusals,
    series,
)
from tracegraph.core.analyses.compare.baseline import Baseline, Side, measured_like
from tracegraph.core.analyses.compare.blame import PartChange
from tracegraph.core.analyses.compare.changes import (
    MetricChange,
    NameChange,
    SideInfo,
    in_unit,
    metric_change,
)
from tracegraph.core.analyses.compare.metrics import BUSY, FLOPS, MAX, WALL
from tracegraph.core.analyses.compare.phases import MixRow
from tracegraph.core.analyses.compare.rules import OPERATORS, Rule, gate_rules
from tracegraph.core.analyses.compare.statistics import (
    IMPROVED,
    INCONCLUSIVE,
    MIN_SAMPLES,
    REGRESSED,
    UNCHANGED,
)
from tracegraph.core.analyses.throughput import Workload
from tracegraph.core.base.results import RANKED
from tracegraph.core.derived.selection import Selection

_DOUBTFUL = (REGRESSED, INCONCLUSIVE)


@dataclass(frozen=True, kw_only=True)
class RuleResult:
    """Values are in `unit`. A broken budget is "regressed", and a kept one "unchanged"."""

    rule: str
    metric: str
    kind: str  # "budget" or "regression"
    verdict: str
    passed: bool
    unit: str
    statistic: str
    new: float
    limit: float  # the value at which the rule breaks
    base: float | None = None
    change: float | None = None
    change_pct: float | None = None
    p_value: float | None = None
    interval: tuple[float, float] | None = None
    detectable_change: float | None = None
    detectable_pct: float | None = None
    needed_count: int | None = None
    sample: str
    base_count: int | None = None
    new_count: int
    parts: tuple[PartChange, ...] = ()
    contributors: tuple[NameChange, ...] = field(default=(), metadata=RANKED)
    phase: str | None = None  # a server has a result for each phase and batch size
    batch_size: int | None = None


@dataclass(frozen=True, kw_only=True)
class Check:
    verdict: str
    passed: bool
    base: SideInfo | None
    new: SideInfo
    rules: tuple[RuleResult, ...]
    notes: tuple[str, ...]
    mix: tuple[MixRow, ...] = ()


def _passes(verdict: str, fail_inconclusive: bool) -> bool:
    return verdict != REGRESSED and not (verdict == INCONCLUSIVE and fail_inconclusive)


def _budget(rule: Rule, new: Baseline, fail_inconclusive: bool) -> tuple[RuleResult, list[str]]:
    refusals.require_metric(rule.metric, {"the trace": new})
    samples, unit = series.for_budget(new, rule.metric), rule.metric.unit
    assert samples is not None
    is_kept = OPERATORS[rule.operator](samples.value, rule.limit)
    verdict = UNCHANGED if is_kept else REGRESSED
    is_too_low = rule.metric.name == FLOPS and notes.flops_are_unseen(None, new)
    if is_too_low and is_kept == rule.is_upper_limit:
        verdict = INCONCLUSIVE  # the FLOPs that were not counted could turn it
    result = RuleResult(
        rule=rule.text,
        metric=rule.metric.text,
        kind="budget",
        verdict=verdict,
        passed=_passes(verdict, fail_inconclusive),
        unit=unit,
        statistic=rule.metric.statistic,
        new=in_unit(samples.value, unit),
        limit=in_unit(rule.limit, unit),
        sample=samples.each,
        new_count=len(samples.values),
        contributors=() if is_kept else blame.contributors(None, new, rule.metric),
    )
    remarks = list(notes.occasional_work(rule, new, samples))
    if is_kept:
        remarks += notes.outside_a_kept_budget(rule, new)
    return result, remarks


def _without_waiting(
    rule: Rule, base: Baseline, new: Baseline, change: MetricChange
) -> tuple[MetricChange, list[str]]:
    """A collective's kernel runs while it waits for other ranks, which turns idle time into busy.

    So busy time has regressed only if step time, or the work beside communication, has too.
    """

    def of(name: str) -> MetricChange:
        found = metric_change(base, new, replace(rule.metric, name=name), rule.allowance)
        assert found is not None
        return found

    communication = of(metrics.EXPOSED_COMMUNICATION)
    others = of(WALL), of(metrics.BUSY_WITHOUT_COMMUNICATION)
    if not communication.new or any(other.verdict == REGRESSED for other in others):
        return change, []
    unsure = [other for other in others if other.verdict == INCONCLUSIVE]
    if unsure and change.verdict == INCONCLUSIVE:
        return change, []
    needed_count = max((other.needed_count or 0 for other in unsure), default=0) or None
    verdict = INCONCLUSIVE if unsure else UNCHANGED
    finding = (
        "The samples cannot tell whether step time and the other work"
        if unsure
        else "Step time and the other work"
    )
    note = (
        f"{rule.metric.text} includes waiting for other ranks, so growth in communication alone "
        f"does not fail it. {finding} stay within the limit"
    )
    return replace(change, verdict=verdict, needed_count=needed_count), [note]


def _compared_sides(rule: Rule, base: Baseline, new: Baseline) -> tuple[Baseline, Baseline]:
    """Cutting a side to what format 1 kept must not cut away all the work that a rule is about."""
    cut = likeness.like_with_like(base, new)
    if rule.metric.table is None:
        return cut
    before, after = (
        part if series.occurs(part, rule.metric) else side
        for part, side in zip(cut, (base, new), strict=True)
    )
    return before, after


def _regression(
    rule: Rule, base: Baseline, new: Baseline, fail_inconclusive: bool
) -> tuple[RuleResult, list[str]]:
    metric = rule.metric
    base, new = _compared_sides(rule, base, new)
    change = metric_change(base, new, metric, rule.allowance)
    sides = series.for_change(base, new, metric)
    assert change is not None and sides is not None
    remarks = list(notes.occasional_work(rule, new, sides[1]))
    remarks += notes.like_a_baseline_run(change, base, sides[1], metric)
    if change.verdict == UNCHANGED:
        remarks += notes.hidden_by_the_median(rule, base, new)
    if metric.name == BUSY and change.verdict in _DOUBTFUL:
        change, excuses = _without_waiting(rule, base, new, change)
        remarks += excuses
    if metric.name == FLOPS and change.verdict != REGRESSED and notes.flops_are_unseen(base, new):
        change = replace(change, verdict=INCONCLUSIVE, needed_count=None)
    if change.p_value is None and sides[1].statistic != MAX:
        remarks.append(f"fewer than {MIN_SAMPLES} samples on a side: the threshold decides alone")
    # Names are blamed only for growth past the limit. Within it, they would be blamed for noise.
    limit = change.base + rule.allowance.over(change.base)
    grew = change.verdict in _DOUBTFUL and change.new > limit
    result = RuleResult(
        rule=rule.text,
        kind="regression",
        passed=_passes(change.verdict, fail_inconclusive),
        limit=in_unit(limit, change.unit),
        parts=blame.parts(base, new, metric) if grew else (),
        contributors=blame.contributors(base, new, metric) if grew else (),
        **vars(change),
    )
    return result, remarks


def _regressions(
    rule: Rule, base: Baseline, new: Baseline, fail_inconclusive: bool
) -> tuple[list[RuleResult], list[str]]:
    """One for each group of steps that are alike. Memory is the whole process's."""
    metric = rule.metric
    refusals.require_metric(metric, {"the trace": new, "the baseline": base})
    alike = [
        each
        for each in (
            phases.strata(base, new, metric.is_count) if metric.name != metrics.PEAK else ()
        )
        if not metric.table or any(series.occurs(side, metric) for side in (each.base, each.new))
    ]
    results, remarks = [], []
    for phase, size, before, after in alike or [phases.Stratum(None, None, base, new)]:
        result, more = _regression(rule, before, after, fail_inconclusive)
        results.append(replace(result, phase=phase, batch_size=size))
        remarks += more
    return results, remarks


def _measured(
    traces: Side,
    selection: Selection | None,
    other: Side | None,
    which: str,
    any_ranks: bool,
    workload: Workload | None = None,
) -> Baseline:
    """One rank by itself is a choice. Several are meant to be the job."""
    side = measured_like(traces, selection, other, workload)
    if not (any_ranks or isinstance(traces, Baseline) or len(side.ranks) == 1):
        stored = other if isinstance(other, Baseline) else None
        refusals.require_ranks(side, which, refusals.expected_ranks(stored, side))
    return side


def check(
    traces: Side,
    selection: Selection | None = None,
    *,
    baseline: Side | None = None,
    rules: Iterable[str] = (),
    max_regression: str | None = None,
    fail_inconclusive: bool = False,
    allow_damaged: bool = False,
    allow_mismatch: bool = False,
    allow_missing_ranks: bool = False,
    workload: Workload | None = None,
) -> Check:
    """Hold traces to a baseline, to budgets, or both. Raises where no verdict can be trusted."""
    defaults, given = gate_rules(rules, max_regression, baseline is not None)
    new = _measured(traces, selection, baseline, "the trace", allow_missing_ranks, workload)
    sides, base = {"the trace": new}, None
    if baseline is not None:
        base = _measured(baseline, selection, traces, "the baseline", allow_missing_ranks)
        base, new = likeness.with_same_steps(base, new)
        sides = {"the trace": new, "the baseline": base}
    remarks = []
    for which, side in sides.items():
        remarks += refusals.require_sound(side, which, allow_damaged)
    if base is not None:
        compared = [rule.metric for rule in given if rule.relative]
        remarks += refusals.require_comparable(base, new, compared, allow_damaged, allow_mismatch)
        if not (base.has_device_time and new.has_device_time):
            defaults = [rule for rule in defaults if rule.metric.name != BUSY]
            remarks.append(f"there is no device timing, so {BUSY} is not checked")
    mix = phases.mix(base, new) if base else ()
    remarks += [*phases.mix_notes(mix), *(phases.size_notes(base, new) if base else ())]
    results = []
    for rule in defaults + given:
        if base is not None and rule.relative:
            found, more = _regressions(rule, base, new, fail_inconclusive)
        else:
            result, more = _budget(rule, new, fail_inconclusive)
            found = [result]
        results += found
        remarks += more
    if any(rule.metric.name == FLOPS for rule in given):
        remarks += notes.flops_notes(sides)
    remarks += notes.rank_notes(sides) + likeness.format_note(*sides.values())
    verdicts = {result.verdict for result in results}
    return Check(
        verdict=next(v for v in (REGRESSED, INCONCLUSIVE, IMPROVED, UNCHANGED) if v in verdicts),
        passed=all(result.passed for result in results),
        base=SideInfo.of(base) if base else None,
        new=SideInfo.of(new),
        rules=tuple(results),
        notes=tuple(dict.fromkeys(remarks)),
        mix=mix,
    )
