"""Allocator events, for producers whose frees do not say what they free."""

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, as_of_join, take
from tracegraph.core.model.args import ArgColumn
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft


def allocation_of(block: Ints, time_ns: Ints, is_free: Bools) -> Ints:
    """For each event, the position of its block's last allocation so far, or -1."""
    made = np.flatnonzero(~is_free)
    allocation = np.arange(len(block))
    allocation[is_free] = take(
        made, as_of_join(block[made], time_ns[made], block[is_free], time_ns[is_free])
    )
    return allocation


def mark_allocations(draft: Draft, rows: Ints, size_bytes: Ints, is_free: Bools) -> None:
    """Make memory events of ascending `rows`. A size below 1 is not known."""
    draft.role[rows], draft.kind[rows], draft.duration_ns[rows] = Role.MEMORY, Kind.NONE, 0
    draft.name_id[rows] = draft.names.id("[memory]")
    change, known = np.where(is_free, -size_bytes, size_bytes), size_bytes > 0
    draft.set_arg("bytes", rows, ArgColumn("bytes", rows[known], change[known]))
