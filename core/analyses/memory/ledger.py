"""Each allocator's events in order of time, and the bytes allocated after each."""

import re
from dataclasses import dataclass, field, replace
from functools import cached_property

import numpy as np

from tracegraph.core.analyses.memory.lifetimes import Lifetimes, pair
from tracegraph.core.base.arrays import INT_MAX, INT_MIN, Ints, groups, last_true, no_rows, take
from tracegraph.core.base.errors import ReadError
from tracegraph.core.base.text import natural_key
from tracegraph.core.derived.selection import Scope
from tracegraph.core.model.recording import once_per_trace
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.roles import Role
from tracegraph.core.semantics.tensors import (
    FEED_OP,
    OUT_OF_MEMORY,
    device_of_allocator,
    is_host_allocator,
)

UNNAMED = "unknown"


@dataclass(frozen=True, eq=False, kw_only=True)
class Ledger:
    trace: Trace
    allocator: str
    rows: Ints
    change: Ints  # as recorded: negative for a free
    borrowed: Ints  # the rows of tensors that lie in the caller's buffers, and are not in `rows`
    failed: Ints = field(default_factory=no_rows)  # the rows of allocations that failed

    @property
    def on_host(self) -> bool:
        return is_host_allocator(self.allocator)

    @property
    def index(self) -> str | None:
        return device_of_allocator(self.allocator)

    @cached_property
    def time_ns(self) -> Ints:
        return self.trace.start_ns[self.rows]

    @cached_property
    def lifetimes(self) -> Lifetimes:
        address, tensor = (self.trace.arg(name).codes(self.rows) for name in ("addr", "tensor_id"))
        return pair(self.change, address, tensor)

    @cached_property
    def _totals(self) -> Ints:
        return self.trace.arg("total_allocated").ints(self.rows)

    @property
    def has_totals(self) -> bool:
        """Whether the allocator reports its own total, which includes what it held before."""
        return bool((self._totals >= 0).any())

    @cached_property
    def level(self) -> Ints:
        """The allocated bytes before the first event, then after each event."""
        if not self.has_totals:
            freed = np.append(0, np.cumsum(self.lifetimes.older_freed))
            summed_level: Ints = freed[-1] - freed + np.append(0, self.lifetimes.held())
            return summed_level
        # An event that lacks a total carries on from the last one that has it.
        summed, known = np.cumsum(self.change), self._totals >= 0
        latest = last_true(known, int(known.argmax()))
        offset = (self._totals - summed)[latest]
        level: Ints = np.maximum(np.append(offset[0], summed + offset), 0)
        return level

    @cached_property
    def reserved(self) -> Ints | None:
        """Like `level`. None unless the allocations lie in a pool: PyTorch's CPU reports 0."""
        reserved = self.trace.arg("total_reserved").ints(self.rows)
        known = reserved >= 0
        if reserved.max() < self.level[1:].max() or not (reserved > 0).any():
            return None
        latest = last_true(known, int(known.argmax()))
        return reserved[np.append(latest[0], latest)]

    def borrowed_bytes(self, time_ns: int) -> int:
        rows = self.borrowed[self.trace.start_ns[self.borrowed] <= time_ns]
        return int(self.trace.arg("bytes").ints(rows, 0).sum())

    def before(self, times: Ints) -> Ints:
        """The number of events before each time, which is also a position in `level`."""
        return np.searchsorted(self.time_ns, times)


def highest(values: Ints, first: Ints, last: Ints) -> Ints:
    """The largest of `values[first : last + 1]` for each pair."""
    bounds = np.column_stack([first, last + 1]).ravel()
    return np.maximum.reduceat(np.append(values, 0), bounds)[::2]


def _ledger(trace: Trace, allocator: str, rows: Ints, change: Ints) -> Ledger:
    """A fed tensor wraps the caller's array. The allocator never made it, so it has no address."""
    placeless = trace.arg("addr").ints(rows, 0) < 0
    fed = np.zeros(len(rows), bool)
    if placeless.any() and not placeless.all():
        op, address = trace.op[rows], trace.arg("addr").codes(rows)
        made = placeless & (change > 0) & (op >= 0) & trace.named(FEED_OP, op)
        fed = np.isin(address, address[made])
    return Ledger(
        trace=trace, allocator=allocator, rows=rows[~fed], change=change[~fed], borrowed=rows[fed]
    )


def failure_rows(trace: Trace) -> Ints:
    """The failed allocations, in order of time."""
    if OUT_OF_MEMORY not in trace.names:
        return no_rows()
    rows = trace.select(re.escape(OUT_OF_MEMORY), Role.INSTANT)
    rows = rows[trace.arg("bytes").ints(rows, 0) > 0]
    return trace.by_start(rows)


@once_per_trace
def _ledgers(trace: Trace) -> tuple[Ledger, ...]:
    rows = trace.rows(Role.MEMORY)
    change = trace.arg("bytes").ints(rows, 0)
    if np.abs(change.astype(np.float64)).sum() > INT_MAX / 4:
        raise ReadError("its memory events add up to exabytes, so their sizes are damaged.")
    order = np.flatnonzero(change)
    order = order[np.argsort(trace.start_ns[rows[order]], kind="stable")]
    rows, change, names = rows[order], change[order], trace.arg("allocator")

    def name(code: int) -> str:
        return UNNAMED if code == INT_MIN else str(names.decode(code))

    by_code = {
        code: _ledger(trace, name(code), rows[at], change[at])
        for code, at in groups(names.codes(rows))
    }
    failed = failure_rows(trace)
    for code, at in groups(names.codes(failed)):
        # Where the very first request failed, the failure's totals are all that is known.
        ledger = by_code.get(code) or _ledger(trace, name(code), failed[at], np.zeros_like(at))
        by_code[code] = replace(ledger, failed=failed[at])
    return tuple(
        sorted(by_code.values(), key=lambda each: (each.on_host, natural_key(each.allocator)))
    )


def ledgers(trace: Trace, device: int | str | None = None) -> tuple[Ledger, ...]:
    """Accelerators first. `device` is an allocator's name or a device's number."""
    # The arg is a dictionary look-up, where the rows of a role would be a pass over the trace.
    if not len(trace.arg("bytes")):
        return ()
    every = _ledgers(trace)
    if device is None:
        return every
    chosen = tuple(ledger for ledger in every if str(device) in (ledger.allocator, ledger.index))
    # ROCm numbers a GPU one way in its kernels and another way in its allocator.
    if not chosen and [d.device for d in trace.devices] == [str(device)]:
        return tuple(ledger for ledger in every if not ledger.on_host)
    return chosen


def host_windows(scope: Scope, positions: Ints) -> tuple[Ints, Ints]:
    """`scope.windows(positions)` as the host passes through them.

    The host allocates when it launches, which can be whole iterations before the device runs.
    """
    steps, trace = scope.steps, scope.trace
    if not steps.is_marked:
        return np.full(len(positions), INT_MIN), np.full(len(positions), INT_MAX)
    if not trace.on_host[steps.row].all():
        return scope.windows(positions)
    markers = steps.markers
    end = np.maximum.accumulate(np.minimum(markers.owns_until_ns, trace.window_ns))
    return take(end, positions - 1, int(steps.start_ns[0])), end[positions]


def host_window(scope: Scope) -> tuple[int, int]:
    """The times of the memory events that the selection covers, the end excluded."""
    if scope.covers_trace:
        return INT_MIN, INT_MAX
    start, end = host_windows(scope, scope.chosen)
    return int(start[0]), int(end[-1])
