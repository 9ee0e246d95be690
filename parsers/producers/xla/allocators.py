"""The events that XLA's allocators write on the host's lines."""

import numpy as np

from tracegraph.core.base.arrays import Ints, factorize, run_starts, take
from tracegraph.core.model.args import ArgColumn
from tracegraph.core.semantics.roles import Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.edits import allocation_of, derive_arg, mark_allocations
from tracegraph.parsers.build.values import label

ARGS = frozenset(("allocator_name", "index_on_host", "allocation_bytes", "bytes_allocated"))
ALLOCATION, FREE = "MemoryAllocation", "MemoryDeallocation"


def mark_events(draft: Draft) -> None:
    rows = draft.arg("bytes_allocated").rows
    rows = rows[draft.where_name((ALLOCATION, FREE).__contains__)[rows]]
    rows = rows[(draft.role[rows] == Role.OP) | (draft.role[rows] == Role.INSTANT)]
    if not rows.size:
        return
    derive_arg(draft, "allocator", "index_on_host", rows, "tpu:{}".format)
    derive_arg(draft, "allocator", "allocator_name", rows, label)
    is_free = draft.name_id[rows] == draft.names.id(FREE)
    allocator, time = draft.arg("allocator").codes(rows), draft.start_ns[rows]
    size, total = (draft.arg(name).ints(rows) for name in ("allocation_bytes", "bytes_allocated"))
    # A TPU's free has no size. Take its allocation's, else the fall in the allocator's total.
    block = factorize(allocator, draft.arg("addr").codes(rows))[0]
    size = np.where(size > 0, size, take(size, allocation_of(block, time, is_free)))
    size = np.where((size > 0) | ~is_free, size, _fall(allocator, time, total))
    mark_allocations(draft, rows, size, is_free)
    draft.set_arg("total_allocated", rows, ArgColumn("total_allocated", rows, total))


def _fall(allocator: Ints, time_ns: Ints, total: Ints) -> Ints:
    """How far each event lowers its allocator's total. 0 for the first one."""
    order = np.lexsort((time_ns, allocator))
    fall = np.zeros(len(total), np.int64)
    fall[order[1:]] = -np.diff(total[order])
    fall[order[run_starts(allocator[order])]] = 0
    return fall
