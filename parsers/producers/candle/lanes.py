"""Lanes for spans that run beside their siblings, since slices of one lane nest by time."""

from collections.abc import Container, Sequence
from heapq import heappop, heappush
from itertools import count

from tracegraph.core.model.recording import Lane
from tracegraph.parsers.build.rows import Row


class Lanes:
    def __init__(self) -> None:
        self._background: dict[object, Lane] = {}
        self._numbers = count()

    def place(self, parent: Row, children: Sequence[Row], depth: int, kept: Container[int]) -> None:
        """Give a span's children their lanes. `kept` has the `id` of those on the measured path."""
        main = [row for row in children if id(row) in kept]
        busy: list[tuple[int, int]] = []  # when each background slot is free again
        free_from_ns = parent.start_ns
        for row in sorted(children, key=lambda row: (row.start_ns, row.end_ns)):
            is_inside = parent.start_ns <= row.start_ns and row.end_ns <= parent.end_ns
            is_clear = id(row) in kept or not any(_overlap(row, other) for other in main)
            if is_inside and is_clear and (row.start_ns >= free_from_ns or not row.duration_ns):
                row.lane, free_from_ns = parent.lane, max(free_from_ns, row.end_ns)
                continue
            if is_inside:
                slot = heappop(busy)[1] if busy and busy[0][0] <= row.start_ns else len(busy)
                heappush(busy, (row.end_ns, slot))
            # Spans of one depth on one lane do not overlap, so their children can share slots.
            row.lane = self._lane((parent.lane, depth, slot) if is_inside else id(row))
            row.args["parent_span"] = parent.args.setdefault("span", next(self._numbers))

    def _lane(self, key: object) -> Lane:
        name = f"background {len(self._background) + 1}"
        return self._background.setdefault(key, Lane("host", name, name))


def _overlap(first: Row, second: Row) -> bool:
    return first.start_ns < second.end_ns and second.start_ns < first.end_ns
