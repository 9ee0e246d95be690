"""Repetition in a sequence of integers, and the alignment of two such sequences."""

import numpy as np

from tracegraph.core.base.arrays import Ints

# How many shifts are tried for the period of a whole sequence.
MAX_SHIFTS = 2000
# A table of this many cells is the most that an alignment may take.
MAX_ALIGNMENT_CELLS = 50_000_000


def whole_period(values: Ints, min_repeats: int) -> int | None:
    """The least shift by which the whole sequence equals itself, if it fits in so many times."""
    longest = len(values) // min_repeats
    if not longest:
        return None
    # A period moves the rarest value onto another occurrence of itself.
    counts = np.bincount(values)
    places = np.flatnonzero(values == np.where(counts > 0, counts, len(values) + 1).argmin())
    for shift in (places[1:MAX_SHIFTS] - places[0]).tolist():
        if shift > longest:
            break
        is_close = np.array_equal(values[:shift], values[shift : 2 * shift])
        if is_close and np.array_equal(values[shift:], values[:-shift]):
            return int(shift)
    return None


def aligned(left: Ints, right: Ints) -> Ints:
    """For each of `left`, its place in `right` in a longest common subsequence, or -1."""
    partner = np.full(len(left), -1, np.int64)
    if len(left) * len(right) > MAX_ALIGNMENT_CELLS:
        return partner
    # Filled from the ends, so that the walk can go forward and take the earliest of equal matches.
    length = np.zeros((len(left) + 1, len(right) + 1), np.uint16)
    backwards = right[::-1]
    for done, value in enumerate(left[::-1].tolist()):
        above = length[done]
        length[done + 1, 1:] = np.maximum.accumulate(
            np.maximum(above[1:], above[:-1] + (backwards == value))
        )
    i, j = len(left), len(right)
    while i and j:
        if left[-i] == right[-j]:
            partner[-i] = len(right) - j
            i, j = i - 1, j - 1
        elif length[i, j - 1] >= length[i - 1, j]:
            j -= 1
        else:
            i -= 1
    return partner
