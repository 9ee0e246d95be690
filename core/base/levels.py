"""A series of integers that takes additions to a range, and gives a range's maximum, quickly."""

from math import isqrt

import numpy as np

from tracegraph.core.base.arrays import INT_MIN, Ints

# numpy passes over this many values in the time that one call of it takes.
LEAST_BLOCK = 1024


class Levels:
    """The values lie in blocks. What is added to a whole block is kept apart, with its maximum."""

    def __init__(self, values: Ints) -> None:
        self._values = values.astype(np.int64)
        self._width = max(isqrt(len(values)), LEAST_BLOCK)
        firsts = np.arange(0, len(values), self._width)
        self._added = np.zeros(len(firsts), np.int64)
        self._highest = np.maximum.reduceat(self._values, firsts)  # with what was added
        self._stale: set[int] = set()  # blocks whose maximum is out of date

    def __len__(self) -> int:
        return len(self._values)

    def __getitem__(self, at: int) -> int:
        return int(self._values.item(at) + self._added.item(at // self._width))

    def _parts(self, first: int, stop: int) -> tuple[list[tuple[int, int]], int, int]:
        """The ends of a range that each lie in one block, and the whole blocks between them."""
        low, high = -(-first // self._width), stop // self._width
        if low > high:
            return ([(first, stop)] if first < stop else []), 0, 0
        ends = (first, low * self._width), (high * self._width, stop)
        return [(a, b) for a, b in ends if a < b], low, high

    def add(self, first: int, stop: int, amount: int) -> None:
        ends, low, high = self._parts(first, stop)
        for a, b in ends:
            self._values[a:b] += amount
            self._stale.add(a // self._width)
        if low < high:
            self._added[low:high] += amount
            self._highest[low:high] += amount

    def highest(self, first: int, stop: int) -> int:
        """`INT_MIN` for an empty range."""
        ends, low, high = self._parts(first, stop)
        peaks = [int(self._values[a:b].max()) + self._added.item(a // self._width) for a, b in ends]
        if low < high:
            for block in self._stale:
                own = self._values[block * self._width : (block + 1) * self._width]
                self._highest[block] = own.max() + self._added[block]
            self._stale.clear()
            peaks.append(int(self._highest[low:high].max()))
        return max(peaks, default=INT_MIN)

    def exceeds(self, first: int, stop: int, limit: int) -> bool:
        # One value often settles it.
        return first < stop and (
            self[(first + stop) // 2] > limit or self.highest(first, stop) > limit
        )

    def between(self, first: int, stop: int) -> Ints:
        return self._values[first:stop] + self._added[np.arange(first, stop) // self._width]
