"""Pair a server's steps on one side with steps of the other that did as much."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tracegraph.core.analyses.compare.samples import StepKind
from tracegraph.core.base.arrays import Floats

# Real traffic seldom repeats a token count. Sizes this near are paired...
NEAR_SHARE = 0.02
# ...and this near where the base has so many sizes that their effect can be fitted and taken out.
FITTED_NEAR_SHARE, SIZES_TO_FIT = 0.10, 6
# Contexts are alike if they differ by no more than this share, or this many tokens.
CONTEXT_SHARE, CONTEXT_TOKENS = 0.10, 128

# Steps, by their place among all those of their side.
Steps = Mapping[int, StepKind]


def by_work(steps: Steps) -> dict[StepKind, list[int]]:
    """The places of each kind of step, whatever its context."""
    places = defaultdict(list)
    for at, kind in steps.items():
        places[kind._replace(context=None)].append(at)
    return places


def with_like_context(steps: Steps, others: Steps) -> Steps:
    """Those that attend to about as many tokens as one of `others` in their phase does."""
    contexts = defaultdict(list)
    for kind in others.values():
        if kind.context is not None:
            contexts[kind.phase].append(kind.context)
    for known in contexts.values():
        known.sort()

    def has_a_peer(kind: StepKind) -> bool:
        if kind.context is None or not (known := contexts.get(kind.phase)):
            return True
        at, slack = bisect_left(known, kind.context), CONTEXT_SHARE * kind.context
        nearest = min(abs(other - kind.context) for other in known[max(at - 1, 0) : at + 1])
        return nearest <= max(slack, CONTEXT_TOKENS)

    return {at: kind for at, kind in steps.items() if has_a_peer(kind)}


def spread(places: list[int], count: int) -> list[int]:
    """So many of them, evenly spaced."""
    return [places[(2 * number + 1) * len(places) // (2 * count)] for number in range(count)]


def _near_pairs(base: Steps, new: Steps, share: float) -> list[tuple[int, int]]:
    """In order of size, each step takes the first of the other side that is near enough."""
    before, after = (
        sorted((k.phase, k.speculates, k.size, at) for at, k in side.items() if k.size)
        for side in (base, new)
    )
    found = []
    while before and after:
        one, other = before[-1], after[-1]
        if one[:2] == other[:2] and abs(one[2] - other[2]) <= share * min(one[2], other[2]):
            found.append((before.pop()[3], after.pop()[3]))
        else:
            (before if one > other else after).pop()
    return found


def paired(base: Steps, new: Steps, near_share: float) -> tuple[list[int], list[int]]:
    """As many places on each side: of equal steps, and then of those that are near in size."""
    before, after = by_work(base), by_work(new)
    pairs: list[tuple[int, int]] = []
    for kind in before.keys() & after.keys():
        count = min(len(before[kind]), len(after[kind]))
        pairs += zip(spread(before[kind], count), spread(after[kind], count), strict=True)
    if near_share:
        taken = {at for at, _ in pairs}, {at for _, at in pairs}
        left = [
            {at: kind for at, kind in side.items() if at not in used}
            for side, used in zip((base, new), taken, strict=True)
        ]
        pairs += _near_pairs(left[0], left[1], near_share)
    return sorted(at for at, _ in pairs), sorted(at for _, at in pairs)


def resistant_line(sizes: Sequence[int], values: Floats) -> tuple[float, float]:
    """Intercept and slope, by the medians of the smallest and the largest third (Tukey's line)."""
    size, order = np.array(sizes, float), np.argsort(sizes, kind="stable")
    third = max(len(order) // 3, 1)
    low, high = order[:third], order[-third:]
    width = np.median(size[high]) - np.median(size[low])
    slope = (np.median(values[high]) - np.median(values[low])) / width if width else 0.0
    return float(np.median(values - slope * size)), float(slope)
