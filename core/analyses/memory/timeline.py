"""Bytes over time in a few bins, each with its highest value, so that no peak is lost."""

import numpy as np

from tracegraph.core.analyses.memory.ledger import highest
from tracegraph.core.base.arrays import Ints

BINS = 240


def bin_edges(start_ns: int, end_ns: int) -> Ints:
    """The edges of the timeline's bins, from `start_ns` to just past `end_ns`."""
    length = end_ns + 1 - start_ns
    count = min(BINS, length)
    return np.array([start_ns + length * index // count for index in range(count + 1)], np.int64)


def binned(edges: Ints, times: Ints, level: Ints) -> list[int]:
    """`level` has the value before the first of `times`, then the one after each."""
    at = np.searchsorted(times, edges)
    peaks: list[int] = highest(level, at[:-1], at[1:]).tolist()
    return peaks
