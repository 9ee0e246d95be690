"""Perfetto drops a slice that overlaps another of its track without nesting. Ours get more tracks."""

import numpy as np

from tracegraph.core.base.arrays import Ints, groups, run_starts
from tracegraph.core.base.nesting import open_at_start, previous_reaching
from tracegraph.core.model.recording import Lane
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.roles import Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.values import label

# On a host slice that was moved: the tid of its thread, to which it returns when it is read.
HOME_THREAD = "tracegraph_thread"
_SUFFIX = " (overlap"


def track_name(lane: Lane, level: int) -> str:
    name = lane.name or f"thread {lane.thread}"
    return name if level == 0 else f"{name}{_SUFFIX}{f' {level}' if level > 1 else ''})"


def levels(trace: Trace, rows: Ints) -> Ints:
    """For each row of the trace, the first track of its lane on which it nests among `rows`."""
    level = np.zeros(len(trace), np.int64)
    rows = rows[(trace.role[rows] < Role.BOOKKEEPING) & (trace.duration_ns[rows] > 0)]
    lane, start, end = trace.lane_id[rows], trace.start_ns[rows], trace.end_ns[rows]
    parent = previous_reaching(end, end, run_starts(lane))
    around = open_at_start(parent, lane, start, end, np.arange(len(rows)))
    crossed = set(lane[(around >= 0) & (end[around] < end)].tolist())
    for lane_id, at in groups(lane) if crossed else ():
        if lane_id in crossed:
            level[rows[at]] = _first_fit(start[at].tolist(), end[at].tolist())
    return level


def _first_fit(starts: list[int], ends: list[int]) -> list[int]:
    stacks: list[list[int]] = []  # the ends of each track's open slices
    placed = []
    for start, end in zip(starts, ends, strict=True):
        for level, stack in enumerate(stacks):  # noqa: B007
            while stack and stack[-1] <= start:
                stack.pop()
            if not stack or end <= stack[-1]:
                break
        else:
            level = len(stacks)
            stacks.append([])
        stacks[level].append(end)
        placed.append(level)
    return placed


def rejoin(draft: Draft) -> None:
    """Put the moved slices of an exported trace back on their threads."""
    rows = draft.arg(HOME_THREAD).rows
    if not rows.size:
        return
    homes = {(lane.process, lane.thread): lane for lane in draft.lanes.values}

    def home(lane: Lane, tid: object) -> Lane:
        return homes.get((lane.process, label(tid)), lane)

    draft.move_to_lanes(rows, (HOME_THREAD,), home)
