"""A TPU's loops and calls enclose the ops of their bodies, whose time must count only once."""

import re

import numpy as np

from tracegraph.core.base.arrays import Ints, run_starts
from tracegraph.core.base.nesting import previous_reaching
from tracegraph.core.model.recording import Lane
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft

_CONTROL_FLOW = re.compile(r"%?(while|conditional|cond|call)\b")
# Rounding alone can put an op that is shorter than this inside its neighbour.
_LEAST_BODY_NS = 2


def open_loops(draft: Draft) -> None:
    """A loop becomes a range. The time that its body leaves free stays work, under its own name."""
    rows = np.flatnonzero((draft.role == Role.WORK) & (draft.duration_ns > 0))
    is_control = draft.where_name(_CONTROL_FLOW.match)
    keys = ~is_control[rows], -draft.duration_ns[rows], draft.start_ns[rows], draft.lane_id[rows]
    rows = rows[np.lexsort(keys)]
    start, duration = draft.start_ns[rows], draft.duration_ns[rows]
    end = start + duration
    parent = previous_reaching(end, end, run_starts(draft.lane_id[rows]))
    body = np.flatnonzero(parent >= 0)
    around = parent[body]
    is_inside = (duration[body] >= _LEAST_BODY_NS) & (duration[body] < duration[around])
    loops = np.unique(around[is_inside | (is_control[rows[around]] & ~is_control[rows[body]])])
    if not loops.size:
        return
    body = body[np.isin(around, loops)]
    # A free stretch opens where a loop starts or an op of its body ends, and lasts to the next.
    owner = np.concatenate([loops, parent[body]])
    opens, closes = np.append(start[loops], end[body]), np.append(end[loops], start[body])
    opens, closes = opens[np.lexsort((opens, owner))], closes[np.lexsort((closes, owner))]
    free = closes > opens
    _add_own_time(draft, rows[np.sort(owner)[free]], opens[free], closes[free])
    ranges = rows[loops]
    draft.role[ranges], draft.kind[ranges] = Role.DEVICE_ANNOTATION, Kind.NONE
    draft.correlation[ranges] = -1
    draft.move_to_lanes(ranges, (), lambda lane: Lane(lane.process, "Loops", "Loops", lane.device))


def _add_own_time(draft: Draft, loops: Ints, start_ns: Ints, end_ns: Ints) -> None:
    names, name = np.unique(draft.name_id[loops], return_inverse=True)
    texts = [f"{draft.names.values[id_]} (between its ops)" for id_ in names.tolist()]
    draft.append(
        len(loops),
        start_ns=start_ns,
        duration_ns=end_ns - start_ns,
        name_id=draft.names.ids(texts)[name],
        category_id=draft.category_id[loops],
        lane_id=draft.lane_id[loops],
        correlation=draft.correlation[loops],
        role=Role.WORK,
        kind=Kind.COMPUTE,
    )
