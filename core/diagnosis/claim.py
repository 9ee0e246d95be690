"""What a rule reports: a loss as data. It is priced, ranked and put into words later."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

from tracegraph.core.base.arrays import Ints, no_rows, percent
from tracegraph.core.base.results import NamedTime
from tracegraph.core.base.units import format_ns
from tracegraph.core.replay.edit import Edit

SHOWN_ITERATIONS = 4
# What several rules can blame, beside kernels by name.
THE_HOST, COMMUNICATION = frozenset({"(the host)"}), frozenset({"(communication)"})


@dataclass(frozen=True, kw_only=True)
class Cost:
    total_ns: int
    judged_ns: int
    step_count: int  # over which it is spread evenly; 0 if it is not
    iterations: tuple[int, ...] | None = None  # that it is confined to

    @property
    def share_pct(self) -> float:
        return percent(self.total_ns, self.judged_ns)

    def reaches(self, share: float) -> bool:
        """Whether it is at least this share of the judged time. Any cost reaches a share of 0."""
        return not share or self.total_ns >= max(share * self.judged_ns, 1)

    def part(self, time_ns: int) -> str:
        """Some of the cost, in words."""
        if self.step_count:
            return f"{format_ns(time_ns / self.step_count)} a step"
        return format_ns(time_ns)

    def __str__(self) -> str:
        if (numbers := self.iterations) is None:
            return f"{self.part(self.total_ns)} ({self.share_pct:.0f}%)"
        shown = ", ".join(map(str, numbers[:SHOWN_ITERATIONS]))
        if len(numbers) > SHOWN_ITERATIONS:
            shown += f" and {len(numbers) - SHOWN_ITERATIONS} more"
        noun = "iteration" if len(numbers) == 1 else "iterations"
        return (
            f"{format_ns(self.total_ns)} in {noun} {shown} ({self.share_pct:.0f}% of all the time)"
        )


@dataclass(frozen=True, eq=False, kw_only=True)
class Claim:
    """It becomes a finding if it costs enough, and if its edit would save time."""

    cost: Cost
    message: str  # a template, for `cost` and `terms`. Names from the trace go into `terms`.
    terms: Mapping[str, object] = field(default_factory=dict)
    remedy: str
    cause: str | None = None  # the signature that it rests on. Without one it is an observation.
    rows: Ints = field(default_factory=no_rows)  # that bear the cost, and give its place
    row_ns: Ints | None = None  # how much each bears; by default, its duration
    edit: Edit | None = None  # what the remedy would change
    assumption: str | None = None  # that the edit makes. Without one, its saving is a bound.
    facts: Sequence[str] = ()
    largest: Sequence[NamedTime] = ()  # the names that hold most of the cost
    command: Sequence[str]  # that shows more, without the trace
    # Of two claims that blame the same, the better one stays.
    blames: frozenset[str] = frozenset()
