"""Mark a draft's iterations."""

import re

import numpy as np

from tracegraph.core.semantics.markers import STEP_NAMES
from tracegraph.core.semantics.roles import Role
from tracegraph.parsers.build.draft import Draft


def mark_range_steps(draft: Draft) -> bool:
    """Among the ranges that a program names itself, with NVTX or ROCTX."""
    return any(mark_steps(draft, pattern) for pattern in STEP_NAMES)


def mark_steps(draft: Draft, pattern: str) -> bool:
    """Make iterations of the host slices whose whole name matches. Group 1 is the number."""
    match = re.compile(pattern).fullmatch
    rows = np.flatnonzero(draft.where_name(match) & (draft.role <= Role.OP))
    matches = [match(draft.names.values[name]) for name in draft.name_id[rows].tolist()]
    draft.set_arg("step", rows, [int(m[1]) if m and m.lastindex else -1 for m in matches])
    draft.role[rows[draft.role[rows] == Role.OP]] = Role.ANNOTATION
    return bool(rows.size)
