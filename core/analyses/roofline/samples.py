"""What every source of points yields: amounts of work and time, not yet held against a roof."""

from collections.abc import Iterable
from dataclasses import dataclass, field, replace
from typing import Any

from tracegraph.core.analyses.roofline.results import CounterRange, Unmodelled
from tracegraph.core.base.arrays import Ints, no_rows
from tracegraph.core.base.results import MAX_JSON_INT


@dataclass(frozen=True, kw_only=True)
class Sample:
    name: str
    count: int
    time_ns: int | None
    flops: int | None  # per call, like the bytes
    bytes: int | None
    precision: str | None = None
    shape: str | None = None
    matrix: bool = False
    approximate: bool = False
    kernel: str | None = None
    input_dims: Any = None
    input_types: Any = None
    # Advisor adds up the threads' times but gives rates over wall time, and counts bytes at L1.
    elapsed_ns: float | None = None
    bytes_at_core: bool = False
    dram_bytes: int | None = None

    @property
    def rate_ns(self) -> float | None:
        """The time that rates are taken over. None where there is none to divide by."""
        return self.elapsed_ns or self.time_ns or None


@dataclass(frozen=True, kw_only=True)
class Samples:
    source: str
    timed_on: str | None
    samples: list[Sample]
    gaps: list[Unmodelled] = field(default_factory=list)
    unlaunched_ns: int = 0
    # For each call, its sample, a trace row that tells its iteration, and its time.
    call_sample: Ints = field(default_factory=no_rows)
    call_row: Ints = field(default_factory=no_rows)
    call_ns: Ints = field(default_factory=no_rows)
    # The rows behind `gaps` and `unlaunched_ns`, and the time of each.
    unmodelled_row: Ints = field(default_factory=no_rows)
    unmodelled_ns: Ints = field(default_factory=no_rows)
    counter_ranges: tuple[CounterRange, ...] = ()
    notes: tuple[str, ...] = ()

    @property
    def modelled_ns(self) -> int:
        return sum(sample.time_ns or 0 for sample in self.samples)

    @property
    def time_ns(self) -> int:
        return self.modelled_ns + sum(gap.time_ns for gap in self.gaps)


def merged(gaps: Iterable[Unmodelled]) -> list[Unmodelled]:
    """One gap per name and reason, largest first."""
    totals: dict[tuple[str, str], Unmodelled] = {}
    for gap in gaps:
        if known := totals.get((gap.name, gap.reason)):
            gap = replace(gap, count=known.count + gap.count, time_ns=known.time_ns + gap.time_ns)
        totals[gap.name, gap.reason] = gap
    summed = (gap for gap in totals.values() if gap.time_ns)
    return sorted(summed, key=lambda gap: (-gap.time_ns, gap.name, gap.reason))


def as_number(amount: int | None) -> float | None:
    """Exact while a double can hold it. A larger integer would become a string in JSON."""
    return amount if amount is None or amount <= MAX_JSON_INT else float(amount)
