"""The gate on snapshots. Their one metric is the peak, over all devices and ranks."""

import contextlib
from collections.abc import Iterable, Iterator, Sequence

from tracegraph.core.analyses.compare.changes import SideInfo
from tracegraph.core.analyses.compare.check import Check, RuleResult
from tracegraph.core.analyses.compare.metrics import MAX, PEAK
from tracegraph.core.analyses.compare.rules import OPERATORS, Rule, gate_rules
from tracegraph.core.analyses.compare.statistics import IMPROVED, REGRESSED, UNCHANGED
from tracegraph.core.analyses.snapshot.diff import Side, snapshot_diff
from tracegraph.core.analyses.snapshot.results import SnapshotDevice
from tracegraph.core.base.arrays import percent
from tracegraph.core.base.errors import UsageError
from tracegraph.core.base.units import format_bytes, plural
from tracegraph.core.semantics.accelerators import UNKNOWN

NAMED_OWNERS = 3


def snapshot_rules(
    texts: Iterable[str], max_regression: str | None, has_baseline: bool
) -> list[Rule]:
    """Against a baseline, the peak is held to `max_regression` unless a rule says otherwise."""
    rules = gate_rules(texts, max_regression, has_baseline)[1]
    for rule in rules:
        if rule.metric.name != PEAK or rule.metric.statistic != MAX:
            raise UsageError(f"{rule.text!r}: a memory snapshot has only the metric {PEAK}")
    if has_baseline and not any(rule.relative for rule in rules):
        default = gate_rules((), max_regression, has_baseline)[0][0]
        rules.insert(0, Rule.parse(f"{PEAK}<=+{default.limit:g}%"))
    return rules


def _devices(side: Side) -> list[SnapshotDevice]:
    return [device for memory in side.values() for device in memory.devices]


def _highest(side: Side, which: str) -> SnapshotDevice:
    if not all(memory.devices for memory in side.values()):
        raise UsageError(f"{which} is empty: nothing was allocated on any device")
    return max(_devices(side), key=lambda device: device.most_bytes)


def _doubts(side: Side, which: str) -> Iterator[str]:
    """Why the true peak may be higher than the recorded one."""
    for memory in side.values():
        if not any(device.history for device in memory.devices):
            yield f"{which} has no history, so its peak is unknown"
    for device in _devices(side):
        if device.history and not device.history.is_consistent:
            yield f"the history of {which} does not lead to its end state"
        if device.failures and not device.failures[-1].later_allocation_count:
            yield f"{which} ends out of memory, so the job needs more than its peak"


def _result(rule: Rule, new: int, base: int | None) -> RuleResult:
    limit, verdict = rule.limit, UNCHANGED
    if base is None:
        verdict = UNCHANGED if OPERATORS[rule.operator](new, limit) else REGRESSED
    else:
        allowed = rule.allowance.over(base)
        limit = base + allowed
        verdict = REGRESSED if new > limit else IMPROVED if new < base - allowed else UNCHANGED
    return RuleResult(
        rule=rule.text,
        metric=rule.metric.text,
        kind="budget" if base is None else "regression",
        verdict=verdict,
        passed=verdict != REGRESSED,
        unit=rule.metric.unit,
        statistic=MAX,
        new=new,
        limit=round(limit),
        base=base,
        change=None if base is None else new - base,
        change_pct=percent(new - base, base) if base else None,
        sample="snapshot",
        base_count=None if base is None else 1,
        new_count=1,
    )


def _side_info(side: Side) -> SideInfo:
    steps = (device.history.step_count for device in _devices(side) if device.history)
    return SideInfo(
        accelerator_type=UNKNOWN,
        accelerator_model=None,
        world_size=None,
        missing_ranks=(),
        run_count=1,
        iteration_count=max(steps, default=0),
        damage=(),
    )


def _blame(new: Side, base: Side | None, device: SnapshotDevice) -> str:
    # The sides may have no device in common.
    with contextlib.suppress(UsageError):
        changed = max(
            snapshot_diff(base or {}, new).devices, key=lambda d: d.totals[0].change_bytes
        )
        if grown := [each for each in changed.at_peak or changed.at_end if each.change_bytes > 0]:
            listed = (f"{o.name} +{format_bytes(o.change_bytes)}" for o in grown[:NAMED_OWNERS])
            return f"what grew: {', '.join(listed)}"
    largest = (device.live or device.at_end.live)[:NAMED_OWNERS]
    return "the largest owners: " + ", ".join(
        f"{h.name} {format_bytes(h.size_bytes)}" for h in largest
    )


def snapshot_check(
    new: Side, base: Side | None, rules: Sequence[Rule], allow_damaged: bool
) -> Check:
    """Raises where no verdict can be trusted."""
    highest = _highest(new, "the snapshot")
    before = None if base is None else _highest(base, "the baseline").most_bytes
    results = [
        _result(rule, highest.most_bytes, before if rule.relative else None) for rule in rules
    ]
    # An upper limit that is broken already would only be broken further.
    is_settled = any(
        rule.is_upper_limit and not result.passed
        for rule, result in zip(rules, results, strict=True)
    )
    own, others = list(_doubts(new, "the snapshot")), list(_doubts(base or {}, "the baseline"))
    if (refusals := others + own * (not is_settled)) and not allow_damaged:
        raise UsageError(f"{refusals[0]}. --allow-damaged judges what was recorded.")
    notes = [*own, *others, "the peak is in requested bytes, a little below the allocated ones"]
    if any(d.history and d.history.start_block_count for d in _devices(new)):
        notes.append("the history starts late, so the peak is that of the recorded part only")
    if failure_count := sum(len(device.failures) for device in _devices(new)):
        notes.append(f"{plural(failure_count, 'allocation')} failed")
    if not all(result.passed for result in results):
        notes.append(_blame(new, base, highest))
    verdicts = {result.verdict for result in results}
    return Check(
        verdict=next(
            verdict for verdict in (REGRESSED, IMPROVED, UNCHANGED) if verdict in verdicts
        ),
        passed=REGRESSED not in verdicts,
        base=None if base is None else _side_info(base),
        new=_side_info(new),
        rules=tuple(results),
        notes=tuple(dict.fromkeys(notes)),
    )
