"""The rules of a gate, as users write them: `iteration.wall<=120ms`, `device.busy<=+3%`."""

import operator
import re
from collections.abc import Iterable
from dataclasses import dataclass

from tracegraph.core.base.errors import UsageError
from tracegraph.core.base.units import SIZE_UNITS, TIME_UNITS, split_quantity
from tracegraph.core.compare.metrics import BUSY, PEAK, RATES, WALL, Metric

DEFAULT_LIMIT_PCT = 5.0
OPERATORS = {"<=": operator.le, "<": operator.lt, ">=": operator.ge, ">": operator.gt}
_FLOP_UNITS = {
    f"{prefix}{suffix}": 1000**power
    for power, prefix in enumerate(("", "k", "m", "g", "t", "p"))
    for suffix in ("", "flop", "flops")
}
# For each unit of a metric, the units that a limit may have, and an example.
UNITS = {
    "ns": (TIME_UNITS, "120ms"),
    "bytes": (SIZE_UNITS | {"": 1}, "8GiB"),
    "count": ({"": 1}, "500"),
    "flops": (_FLOP_UNITS, "5e12 or 5TFLOP"),
    "pct": ({"%": 1, "pp": 1}, "20%"),
}
_RULE = re.compile(r"\s*(.+?)\s*(<=|>=|<|>)\s*(\+?)([^<>\]]*)")


@dataclass(frozen=True, kw_only=True)
class GateRule:
    """A budget holds the metric to `limit`. A relative rule lets it grow by `limit`."""

    text: str
    metric: Metric
    operator: str
    limit: float  # in the metric's unit, or in percent of the baseline
    relative: bool
    in_percent: bool

    @classmethod
    def parse(cls, text: str) -> "GateRule":
        match = _RULE.fullmatch(text)
        if match is None:
            raise UsageError(
                f"{text!r} is not a rule. Write, in quotes, 'iteration.wall<=120ms' for a budget "
                "or 'iteration.wall<=+5%' for a limit on growth."
            )
        metric = Metric.parse(match[1])
        number, unit = split_quantity(match[4]) or (0, "?")
        units, example = UNITS[metric.unit]
        relative = bool(match[3]) or (unit == "%" and metric.unit != "pct")
        in_percent = relative and unit == "%"
        if not in_percent and unit not in units and (number or unit):
            raise UsageError(f"{text!r}: the limit should be like {example}, or +5% for growth")
        if relative and metric.name in RATES:
            raise UsageError(
                f"{text!r}: higher is better here, so give a budget with >=. To limit a change, "
                "gate iteration.wall or device.exposed_communication."
            )
        if relative and match[2] != "<=":
            raise UsageError(f"{text!r}: a limit on growth is written with <=")
        limit = float(number * (1 if in_percent else units.get(unit, 1)))
        return cls(
            text=text.strip(),
            metric=metric,
            operator=match[2],
            limit=limit,
            relative=relative,
            in_percent=in_percent,
        )

    @property
    def is_upper_limit(self) -> bool:
        return self.operator in ("<", "<=")

    @property
    def allowance(self) -> "Allowance":
        return Allowance(percent=self.limit) if self.in_percent else Allowance(amount=self.limit)


@dataclass(frozen=True, kw_only=True)
class Allowance:
    """The largest change that does not matter. A change must pass both figures to count."""

    percent: float = 0
    amount: float = 0
    # Of too few samples to show their noise: how much like steps differ, as a share of their time.
    spread: float = 0
    is_of_whole_run: bool = True  # and not of only some of a server's steps

    def over(self, base: float) -> float:
        return max(base * self.percent / 100, self.amount)


def parse_percent(text: str | float) -> float:
    """A bare number is refused, since 0.05 could mean 5% or 0.05%."""
    number, unit = split_quantity(str(text).strip().removeprefix("+")) or (0, "?")
    if unit != "%" and (number or unit):
        raise UsageError(f"--max-regression takes a percentage such as 5%, not {text!r}")
    return float(number)


def gate_rules(
    texts: Iterable[str],
    max_regression: str | None,
    has_baseline: bool,
    of_snapshots: bool,
) -> tuple[list[GateRule], list[GateRule]]:
    """The default rules that the user's do not replace, and the user's."""
    given = [GateRule.parse(text) for text in dict.fromkeys(texts)]
    limit = DEFAULT_LIMIT_PCT if max_regression is None else parse_percent(max_regression)
    if has_baseline:
        replaced = {(rule.metric.name, rule.metric.statistic) for rule in given if rule.relative}
        default_metrics = (PEAK,) if of_snapshots else (WALL, BUSY)
        defaults = [GateRule.parse(f"{name}<=+{limit:g}%") for name in default_metrics]
        return [r for r in defaults if (r.metric.name, r.metric.statistic) not in replaced], given
    relative = [repr(rule.text) for rule in given if rule.relative]
    if relative or max_regression is not None:
        raise UsageError(f"{[*relative, '--max-regression'][0]} needs a --baseline to compare with")
    if not given:
        raise UsageError(
            "nothing to check. Give --baseline FILE or --budget 'iteration.wall<=120ms'."
        )
    return [], given
