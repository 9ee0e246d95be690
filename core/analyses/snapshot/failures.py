"""Each failed allocation of a history, with the state replayed to that moment."""

from dataclasses import replace

import numpy as np

from tracegraph.core.analyses.memory.failures import DETAILED_FAILURES
from tracegraph.core.analyses.memory.results import Failure
from tracegraph.core.analyses.memory.verdict import UNKNOWN, FailureCause, Moment, failure_at, judge
from tracegraph.core.analyses.snapshot.growth import find_growth
from tracegraph.core.analyses.snapshot.layout import free_blocks
from tracegraph.core.analyses.snapshot.owners import Owners
from tracegraph.core.analyses.snapshot.replay import Replay
from tracegraph.core.base.arrays import Ints
from tracegraph.core.model.snapshot import Action
from tracegraph.core.semantics.frames import stack_lines

_UNTRUSTED = FailureCause(
    UNKNOWN,
    "The history does not lead to the end state, so the state at the failure cannot be replayed.",
    "Dump the snapshot while the history is still being recorded, with no action skipped.",
)


def _with_details(at: Moment, life: Replay, owners: Owners, row: int, steps: Ints) -> Moment:
    free = free_blocks(life, row)
    is_foreign = ~free.is_private & (free.stream != life.state.entries.stream[row])
    growth = find_growth(life, owners, steps[steps <= row])
    return replace(
        at,
        largest_free_bytes=int(free.size.max(initial=0)),
        other_stream_bytes=int(free.size[is_foreign].sum()),
        private_pool_bytes=int(free.size[free.is_private].sum()),
        leak=growth.leak if growth else None,
        leaked_bytes=growth.held_bytes if growth else 0,
    )


def find_failures(
    life: Replay, owners: Owners, steps: Ints, capacity_bytes: int | None, is_expandable: bool
) -> tuple[Failure, ...]:
    entries = life.state.entries
    rows = np.flatnonzero(entries.action == Action.OOM)
    if not rows.size:
        return ()
    allocated, reserved = life.levels(life.size), life.reserved_level
    allocations = np.cumsum(entries.action == Action.ALLOC)
    most = max(int(reserved.max()), int((reserved[rows] + entries.address[rows]).max()))
    detailed = {int(rows[0]), *rows[-DETAILED_FAILURES:].tolist()}
    failures = []
    for row in rows.tolist():
        free, stack = int(entries.address[row]), int(entries.stack[row])
        at = Moment(
            requested_bytes=int(entries.size[row]),
            allocated_bytes=int(allocated[row]),
            reserved_bytes=int(reserved[row]),
            capacity_bytes=capacity_bytes,
            device_free_bytes=free if free >= 0 else None,
            most_reached_bytes=most,
            is_expandable=is_expandable,
        )
        live = None
        if row in detailed:
            at, alive = _with_details(at, life, owners, row, steps), life.alive(row)
            live = owners.holders(life.stack[alive], life.requested[alive])
        failures.append(
            failure_at(
                at,
                _UNTRUSTED if life.contradiction_count else judge(at),
                time_ns=life.time_ns(row),
                entry_index=row,
                owner=owners.name(stack),
                op=None,
                stack=stack_lines(owners.stacks[stack]),
                later_allocation_count=int(allocations[-1] - allocations[row]),
                live=live,
            )
        )
    return tuple(failures)
