"""Which slice lies inside which, and which one is innermost at a given time."""

from functools import cached_property

import numpy as np

from tracegraph.core.base.arrays import (
    Bools,
    Ints,
    blocks,
    distinct,
    ranges,
    run_starts,
    sum_by,
    take,
)


def previous_reaching(end: Ints, reach: Ints, opens_lane: Bools) -> Ints:
    """For each slice, the nearest earlier one of its lane whose `reach` is at or past its end.

    Slices are in order of lane, start and falling duration, so this is the parent. Each round
    replaces a candidate that ends too soon by that candidate's own, which halves long chains.
    """
    parent = np.arange(-1, len(end) - 1, dtype=np.int32)
    parent[opens_lane] = -1
    active = 1 + np.flatnonzero(~opens_lane[1:] & (reach[:-1] < end[1:]))
    while active.size:
        candidate = parent[parent[active]]
        parent[active] = candidate
        active = active[(candidate >= 0) & (reach[candidate] < end[active])]
    return parent


def nearest(parent: Ints, wanted: Bools) -> Ints:
    """For each row, itself if wanted, else its closest wanted ancestor, else -1."""
    found = np.where(wanted, np.arange(len(parent), dtype=parent.dtype), parent)
    active = np.flatnonzero((found >= 0) & ~wanted[found])
    while active.size:
        above = found[found[active]]
        found[active] = above
        active = active[(above >= 0) & ~wanted[above]]
    return found


def climb(parent: Ints, rows: Ints, wanted: Bools) -> Ints:
    """`nearest` for a few rows, at a cost that depends on them alone. -1 stays -1."""
    found = rows.astype(np.int64)
    active = np.flatnonzero((found >= 0) & ~wanted[found])
    while active.size:
        found[active] = above = parent[found[active]]
        active = active[(above >= 0) & ~wanted[above]]
    return found


def open_at_start(parent: Ints, lane: Ints, start: Ints, end: Ints, rows: Ints) -> Ints:
    """The innermost earlier slice that is still open when each of `rows` starts, or -1."""
    found = np.where((rows > 0) & (lane[rows - 1] == lane[rows]), rows - 1, -1)
    active = np.flatnonzero((found >= 0) & (end[found] <= start[rows]))
    while active.size:
        found[active] = above = parent[found[active]]
        active = active[(above >= 0) & (end[above] <= start[rows[active]])]
    # A row of no length at the very end of its parent is still inside it.
    return np.where(found >= 0, found, parent[rows])


def ancestors(parent: Ints, rows: Ints) -> tuple[Ints, Ints]:
    """Every pair of a position in `rows` and that row or one of its ancestors. -1 has none."""
    position: Ints = np.flatnonzero(rows >= 0)
    rows = rows[position]
    positions, found = [position], [rows]
    while rows.size:
        rows = parent[rows]
        position, rows = position[rows >= 0], rows[rows >= 0]
        positions.append(position)
        found.append(rows)
    return np.concatenate(positions), np.concatenate(found)


class Stack:
    """Some of a trace's slices, as the call stacks of their lanes.

    The innermost slice at a time is the open one that began last. That is well defined even
    where slices overlap without nesting, as Python frames and step markers do.
    """

    def __init__(self, rows: Ints, lane: Ints, start: Ints, end: Ints) -> None:
        """The columns are the whole trace's."""
        self.rows = rows
        lane, start, end = lane[rows], start[rows], end[rows]
        opens = run_starts(lane)
        first = np.flatnonzero(opens)
        self._lanes = lane[first]
        self._low = start[first]
        self._high = np.maximum.reduceat(end, first) if len(first) else end
        # Lanes are laid end to end on one axis, so that one search serves them all.
        width = self._high - self._low + 1
        self._shift = np.cumsum(width) - width - self._low
        shift = np.repeat(self._shift, np.diff(first, append=len(rows)))
        self._start, self._end = np.add(start, shift, out=start), np.add(end, shift, out=end)
        del lane, shift  # the next step needs much memory itself
        self._parent = previous_reaching(self._end, self._end, opens)

    def _innermost(self, times: Ints) -> Ints:
        found = np.searchsorted(self._start, times, "right") - 1
        active = np.flatnonzero((found >= 0) & (self._end[found] <= times))
        while active.size:
            above = self._parent[found[active]]
            found[active] = above
            active = active[(above >= 0) & (self._end[above] <= times[active])]
        return found

    def innermost(self, lane: Ints, times: Ints) -> Ints:
        """The row that is innermost on each lane at each time, or -1."""
        if not len(self.rows):
            return np.full(len(times), -1, np.int64)
        at = np.minimum(np.searchsorted(self._lanes, lane), len(self._lanes) - 1)
        inside = (self._lanes[at] == lane) & (times >= self._low[at]) & (times < self._high[at])
        return take(self.rows, self._innermost(np.where(inside, times + self._shift[at], -1)))

    @cached_property
    def _tiles(self) -> tuple[Ints, Ints]:
        """The times at which the innermost row may change, and that row (or -1) from each on."""
        points = distinct(np.concatenate([self._start, self._end]))
        row = np.empty(len(points), np.int32)
        for block in blocks(len(points)):
            row[block] = take(self.rows, self._innermost(points[block]))
        return points, row

    def cut(self, lane: int, start: Ints, end: Ints) -> tuple[Ints, Ints, Ints, Ints]:
        """Cut intervals by a lane's innermost row: each piece's interval, start, end and row."""
        kept = np.flatnonzero(end > start)
        start, end = start[kept], end[kept]
        at = int(np.searchsorted(self._lanes, lane))
        if at == len(self._lanes) or self._lanes[at] != lane:
            return kept, start, end, np.full(len(kept), -1, np.int32)
        (points, row), shift = self._tiles, self._shift[at]
        own = slice(*np.searchsorted(points, [self._low[at] + shift, self._high[at] + shift + 1]))
        points, row = points[own], row[own]
        # Tile -1 is the time before the lane's first slice.
        first = np.searchsorted(points, start + shift, "right") - 1
        count = np.searchsorted(points, end + shift, "left") - first
        interval, tile = ranges(first, count)
        low, high = (points.take(edge, mode="clip") - shift for edge in (tile, tile + 1))
        stop = np.cumsum(count)
        low[stop - count], high[stop - 1] = start, end
        return kept[interval], low, high, take(row, tile)

    def self_ns(self, size: int) -> Ints:
        """For each of the trace's `size` rows, the time during which it is innermost."""
        points, row = self._tiles
        return sum_by(row[:-1], np.diff(points), size + 1)[:-1]


def subtree_sums(parent: Ints, values: Ints) -> Ints:
    """For each row, its own value plus those of all the rows below it."""
    totals = values.astype(np.int64)
    above, rows = parent.copy(), np.flatnonzero(parent >= 0)
    # Each round doubles the number of levels that a total holds.
    while rows.size:
        np.add.at(totals, above[rows], totals[rows])
        above[rows] = above[above[rows]]
        rows = rows[above[rows] >= 0]
    return totals


def is_outermost(parent: Ints, rows: Ints, key: Ints) -> Bools:
    """Which of `rows` have no ancestor with their own key, so that recursion counts once."""
    outermost = np.ones(len(rows), bool)
    position: Ints = np.arange(len(rows))
    above = parent[rows]
    while position.size:
        position, above = position[above >= 0], above[above >= 0]
        same = key[above] == key[rows[position]]
        outermost[position[same]] = False
        position, above = position[~same], parent[above[~same]]
    return outermost
