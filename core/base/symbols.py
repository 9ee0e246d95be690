"""Interning: a number for each distinct value, in order of first use."""

from collections import defaultdict
from collections.abc import Hashable, Iterable
from itertools import count, islice
from typing import Generic, TypeVar

import numpy as np

from tracegraph.core.base.arrays import Ints, mask_of

K = TypeVar("K", bound=Hashable)


class Symbols(Generic[K]):
    """A symbol table. Looking up a known value runs no Python, which the readers depend on."""

    def __init__(self, values: Iterable[K] = ()) -> None:
        self._ids: defaultdict[K, int] = defaultdict(count().__next__)
        self._values: list[K] = []
        self.ids(values)

    def __len__(self) -> int:
        return len(self._ids)

    @property
    def values(self) -> list[K]:
        """The value of each number."""
        if added := len(self._ids) - len(self._values):
            self._values += list(islice(reversed(self._ids), added))[::-1]
        return self._values

    def id(self, value: K) -> int:
        return self._ids[value]

    def ids(self, values: Iterable[K]) -> Ints:
        return np.fromiter(map(self._ids.__getitem__, values), np.int32)

    def compact(self, ids: Ints) -> tuple[tuple[K, ...], Ints]:
        """The values in use, and for every old number the new one or -1."""
        used = mask_of(ids, len(self.values))
        values = tuple(self.values[index] for index in np.flatnonzero(used).tolist())
        return values, np.where(used, np.cumsum(used) - 1, -1).astype(np.int32)


def intern(values: Iterable[K]) -> tuple[list[K], Ints]:
    """The distinct values, and each value's place among them."""
    symbols: Symbols[K] = Symbols()
    ids = symbols.ids(values)
    return symbols.values, ids
