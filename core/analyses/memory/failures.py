"""The allocations that a trace records as failed."""

from collections.abc import Callable

import numpy as np

from tracegraph.core.analyses.memory import owners, usage
from tracegraph.core.analyses.memory.ledger import Ledger, host_window, host_windows
from tracegraph.core.analyses.memory.readings import capacity_bytes
from tracegraph.core.analyses.memory.results import Failure, Holder, Leak
from tracegraph.core.analyses.memory.verdict import Moment, failure_at, judge
from tracegraph.core.base.arrays import Ints
from tracegraph.core.derived import context
from tracegraph.core.derived.selection import Scope
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.roles import Role

# A program that probes for a batch size fails thousands of times. What was alive is worked out for
# the first failure and for this many at the end.
DETAILED_FAILURES = 16


def _stack(trace: Trace, row: int) -> tuple[str, ...]:
    """The ops, annotations and Python frames around a row."""
    names = []
    while (row := int(trace.parent[row])) >= 0:
        if trace.role[row] in (Role.OP, Role.ANNOTATION, Role.PYTHON):
            names.append(trace.name(row))
    return tuple(names)


def _moment(ledger: Ledger, row: Ints, leak: Leak | None) -> Moment:
    trace = ledger.trace
    size, allocated, reserved = (
        int(trace.arg(name).ints(row)[0]) for name in ("bytes", "total_allocated", "total_reserved")
    )
    return Moment(
        requested_bytes=size,
        allocated_bytes=allocated if allocated >= 0 else None,
        # PyTorch's CPU allocator has no pool, and reports 0.
        reserved_bytes=reserved if reserved >= max(allocated, 0) and not ledger.on_host else None,
        capacity_bytes=capacity_bytes(ledger),
        leak=leak,
        leaked_bytes=leak.per_iteration_bytes * (leak.iteration_count - 1) if leak else 0,
    )


def find_failures(
    ledger: Ledger,
    scope: Scope,
    holders: Callable[[Ints, int | None], tuple[Holder, ...]] | None = None,
) -> tuple[Failure, ...]:
    """Those within the selection. `holders` groups the tensors that are alive at each."""
    trace, (start, end) = ledger.trace, host_window(scope)
    times = trace.start_ns[ledger.failed]
    rows = ledger.failed[(start <= times) & (times < end)]
    if not rows.size:
        return ()
    life, growth = ledger.lifetimes, usage.growth_of(ledger, scope)
    step_ends = host_windows(scope, scope.complete)[1]
    (sources, source), ops = owners.source_labels(trace, rows), owners.node_rows(trace)[rows]
    failures = []
    for index, row in enumerate(rows.tolist()):
        time_ns = int(trace.start_ns[row])
        steps = int((step_ends <= time_ns).sum())
        leak = None
        if growth and steps >= usage.GROWTH_MIN_ITERATIONS:
            leak = Leak(
                per_iteration_bytes=growth.per_iteration_bytes, iteration_count=steps, holders=()
            )
        at = _moment(ledger, rows[index : index + 1], leak)
        before = int(np.searchsorted(ledger.time_ns, time_ns))
        live = None
        if holders and (index == 0 or index >= len(rows) - DETAILED_FAILURES):
            alive = np.flatnonzero((life.born < before) & (life.died >= before))
            live = holders(alive, at.allocated_bytes)
        owner = sources[source[index]]
        failures.append(
            failure_at(
                at,
                judge(at),
                time_ns=time_ns,
                entry_index=None,
                owner=None if owner == context.NO_SOURCE else owner,
                op=trace.name(ops[index]) if ops[index] >= 0 else None,
                stack=_stack(trace, row),
                later_allocation_count=len(life.born) - int(np.searchsorted(life.born, before)),
                live=live,
            )
        )
    return tuple(failures)
