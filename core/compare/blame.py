"""Why a rule failed: the parts of the step, and the names, that grew the most."""

from collections import defaultdict
from dataclasses import dataclass, replace

import numpy as np

from tracegraph.core.compare import metrics, series
from tracegraph.core.compare.baseline import Baseline
from tracegraph.core.compare.callers import inside_new_ops
from tracegraph.core.compare.changes import NameChange, device_kind, name_changes
from tracegraph.core.compare.likeness import kernel_kinds
from tracegraph.core.compare.metrics import BUSY, IDLE_CAUSES, SPLIT, WALL, Metric

MAX_CONTRIBUTORS = 10
# What added less than this share of the largest addition is taken for noise.
LEAST_SHARE = 0.05
# The kinds of work that a metric holds, where that is not all of them.
_KINDS_OF_METRIC = {
    metrics.COMPUTE: ("compute",),
    metrics.COMMUNICATION: ("communication",),
    metrics.EXPOSED_COMMUNICATION: ("communication",),
    metrics.EXPOSED_MEMORY: ("memory",),
    metrics.KERNELS: ("compute", "communication"),
}


@dataclass(frozen=True, kw_only=True)
class PartChange:
    """A part of the step that grew, by the rule's statistic, or else by its mean."""

    metric: str
    change_ns: int


def _growth(base: Baseline, new: Baseline, part: Metric, statistic: str) -> float | None:
    if statistic in metrics.STATISTICS:
        sides = series.for_change(base, new, replace(part, statistic=statistic))
        return sides and sides[1].value - sides[0].value
    before, after = series.series(base, part), series.series(new, part)
    if before is None or after is None:
        return None
    return float(np.concatenate(after).mean() - np.concatenate(before).mean())


def parts(base: Baseline, new: Baseline, metric: Metric, statistic: str) -> tuple[PartChange, ...]:
    names = {WALL: SPLIT + IDLE_CAUSES, BUSY: SPLIT[:-1]}.get(metric.name, ())
    names = IDLE_CAUSES if metric.name in (metrics.IDLE, metrics.IDLE_SHARE) else names
    changes = [
        PartChange(metric=name, change_ns=round(growth))
        for name in names
        if (growth := _growth(base, new, Metric.parse(name), statistic)) is not None
    ]
    changes.sort(key=lambda part: -part.change_ns)
    return tuple(p for p in changes if p.change_ns > LEAST_SHARE * max(changes[0].change_ns, 0))


def _with_new_ops_blamed(base: Baseline, new: Baseline, kind: str) -> list[NameChange]:
    """What a name gained inside an op that the baseline lacks goes to that op."""
    rows = {row.name: row for row in name_changes(base, new, kind)}
    known = {name for run in base.runs for name in run.tables["op"].names}
    inside = inside_new_ops([run.callers.get(kind, {}) for run in new.runs], known)
    moved: dict[str, float] = defaultdict(float)
    for name, by_op in inside.items():
        # A new op may only wrap work that was there before, so no more than the growth is moved.
        growth = max(rows[name].change_ns, 0) if name in rows else 0
        share = min(growth / sum(by_op.values()), 1)
        for op, time_ns in by_op.items():
            moved[op] += share * time_ns
            moved[name] -= share * time_ns
    calls = new.means("op", "count")
    for name, time_ns in moved.items():
        if name in calls and name not in known:
            added = rows[name].change_ns if name in rows else 0
            rows[name] = NameChange(
                name=name,
                kind=kind,
                status="added",
                base_ns=0,
                new_ns=added,
                change_ns=added,
                base_count=0,
                new_count=round(calls[name], 2),
            )
        if (row := rows.get(name)) is not None:
            new_ns = row.new_ns + round(time_ns)
            rows[name] = replace(row, new_ns=new_ns, change_ns=new_ns - row.base_ns)
    return list(rows.values())


def _kinds_of_name(base: Baseline | None, new: Baseline, metric: Metric) -> list[str]:
    """The kinds of name that can explain a plain metric. None do for bytes or FLOPs."""
    if metric.name == "iteration.host":
        return ["op_host"]
    if metric.name == WALL:
        return [device_kind(base, new), "host"]
    if metric.name in (metrics.IDLE, metrics.IDLE_SHARE, *IDLE_CAUSES):
        return ["host"]
    if metric.name in _KINDS_OF_METRIC:
        return ["kernel"]
    if metric.name == metrics.LAUNCHES or metric.unit == "ns":
        return [device_kind(base, new)]
    return []


def _candidates(base: Baseline | None, new: Baseline, metric: Metric) -> list[NameChange]:
    if metric.table is not None and metric.pattern is not None:
        kind = metric.table
        if metric.table == "op":
            kind = "op_device" if "device" in metric.field else "op_host"
        changes = name_changes(base, new, kind, None if metric.is_count else metric.field)
        return [row for row in changes if metric.pattern.search(row.name)]
    rows: list[NameChange] = []
    for kind in _kinds_of_name(base, new, metric):
        if base is None or kind == "kernel" or metric.is_count:
            rows += name_changes(base, new, kind)
        else:
            rows += _with_new_ops_blamed(base, new, kind)
    if wanted := _KINDS_OF_METRIC.get(metric.name):
        if device_kind(base, new) != "kernel":
            return []  # no kernel of one vendor compares with the other's, and ops have no kind
        kinds = kernel_kinds(new)
        rows = [row for row in rows if kinds.get(row.name) in wanted]
    return rows


def contributors(base: Baseline | None, new: Baseline, metric: Metric) -> tuple[NameChange, ...]:
    """The names that added the most to the metric, or without a base, that make it up."""

    def growth(row: NameChange) -> float:
        return (row.new_count or 0) - (row.base_count or 0) if metric.is_count else row.change_ns

    rows = sorted(_candidates(base, new, metric), key=lambda row: (-growth(row), row.name))
    least = LEAST_SHARE * max(growth(rows[0]), 0) if rows else 0
    return tuple(row for row in rows[:MAX_CONTRIBUTORS] if growth(row) > least)
