"""Array types, and the few grouping steps that every analysis repeats."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
from numpy.typing import NDArray

Ints = NDArray[np.integer[Any]]
Bools = NDArray[np.bool_]
Floats = NDArray[np.float64]

INT_MIN = -(2**63)
INT_MAX = 2**63 - 1


def no_rows() -> Ints:
    return np.empty(0, np.int64)


def sum_by(group: Ints, values: Ints, size: int) -> Ints:
    """The exact integer sum of `values` for each group in `range(size)`."""
    totals = np.zeros(size, np.int64)
    np.add.at(totals, group, values.astype(np.int64, copy=False))
    return totals


def take(values: NDArray[Any], rows: Ints, missing: int = -1) -> NDArray[Any]:
    """`values[rows]`, with `missing` wherever a row is -1."""
    if not len(values):
        return np.full(len(rows), missing, values.dtype)
    result: NDArray[Any] = values[rows]
    result[rows < 0] = missing
    return result


def lookup(sorted_keys: Ints, wanted: Ints) -> Ints:
    """The first position of each wanted key in `sorted_keys`, or -1."""
    if not len(sorted_keys):
        return np.full(len(wanted), -1, np.int64)
    at = np.minimum(np.searchsorted(sorted_keys, wanted), len(sorted_keys) - 1)
    return np.where(sorted_keys[at] == wanted, at, -1)


def run_starts(values: NDArray[Any]) -> Bools:
    """True where a value differs from the one before it."""
    starts = np.ones(len(values), bool)
    starts[1:] = values[1:] != values[:-1]
    return starts


def distinct(values: Ints) -> Ints:
    """The sorted distinct values. Faster than `np.unique` on nearly sorted times."""
    ordered = np.sort(values, kind="stable")
    return ordered[run_starts(ordered)]


def factorize(*columns: Ints | Bools) -> tuple[Ints, Ints]:
    """Number the distinct tuples across `columns`: each row's group, and each group's first row."""
    key: Ints = columns[0].astype(np.int64)
    for column in columns[1:]:
        values, codes = np.unique(column, return_inverse=True)
        key = np.unique(key, return_inverse=True)[1] * len(values) + codes
    _, first, group = np.unique(key, return_index=True, return_inverse=True)
    return group, first


def groups(key: Ints) -> Iterator[tuple[int, Ints]]:
    """Each distinct key in order, with the positions that hold it."""
    order = np.argsort(key, kind="stable")
    starts = np.flatnonzero(run_starts(key[order])).tolist()
    for start, stop in zip(starts, [*starts[1:], len(key)], strict=False):
        yield int(key[order[start]]), order[start:stop]


def ranges(first: Ints, count: Ints) -> tuple[Ints, Ints]:
    """Expand runs: for every member of every run, the run's index and the member."""
    run = np.repeat(np.arange(len(first)), count)
    return run, np.arange(len(run)) + np.repeat(first - (np.cumsum(count) - count), count)


def median(values: Ints | Sequence[int]) -> int:
    """The median of integers, rounded down, with no float on the way."""
    ordered = np.sort(np.asarray(values, np.int64))
    return (int(ordered[(len(ordered) - 1) // 2]) + int(ordered[len(ordered) // 2])) // 2


def percent(part: float, whole: float) -> float:
    return round(100 * float(part) / float(whole), 2) if whole else 0.0
