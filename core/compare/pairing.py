"""Pair each of a server's steps with a step of the baseline that did as much."""

from bisect import bisect_left
from collections import defaultdict
from collections.abc import Mapping, Sequence

import numpy as np

from tracegraph.core.base.arrays import Floats
from tracegraph.core.compare.samples import StepKind
from tracegraph.core.semantics.serving import Phase

# Real traffic seldom repeats a token count. Sizes this near are paired.
NEAR_SHARE = 0.02
# Where the baseline has so many sizes, their effect is fitted and taken out. A size may then be
# this far from the nearest: further between two of them than beyond them all.
SIZES_TO_FIT, BETWEEN_SHARE, BEYOND_SHARE = 6, 1.0, 0.25
# Decode is padded to the sizes of its graphs, so its time rises in jumps that no line follows.
DECODE_SHARE = 0.1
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


def _can_fit(steps: Steps) -> bool:
    sizes = {kind.size for kind in steps.values()}
    return len(sizes) >= SIZES_TO_FIT and None not in sizes


def _nearest(kind: StepKind, known: Sequence[int], is_fitted: bool) -> int | None:
    """The nearest of these rising sizes, if it is near enough."""
    if not ((size := kind.size) and known):
        return None
    at = bisect_left(known, size)
    neighbours = known[max(at - 1, 0) : at + 1]
    if not is_fitted:
        share = NEAR_SHARE
    elif kind.phase == Phase.DECODE.label:
        share = DECODE_SHARE
    else:
        share = BETWEEN_SHARE if len(neighbours) == 2 else BEYOND_SHARE
    nearest = min(neighbours, key=lambda other: abs(other - size))
    return nearest if abs(nearest - size) <= share * min(nearest, size) else None


def paired(base: Steps, new: Steps, exact: bool) -> tuple[list[int], list[int]]:
    """The places of as many steps on each side, all of one phase. The baseline's may repeat."""
    before, is_fitted = by_work(base), _can_fit(base)
    sizes = {
        speculates: sorted(k.size for k in before if k.size and k.speculates == speculates)
        for speculates in (False, True)
    }
    partners: dict[StepKind, list[int]] = defaultdict(list)
    for kind, places in by_work(new).items():
        if kind in before:
            partners[kind] += places
        elif not exact and (size := _nearest(kind, sizes[kind.speculates], is_fitted)):
            partners[kind._replace(size=size)] += places
    old = [at for kind, places in partners.items() for at in spread(before[kind], len(places))]
    return sorted(old), sorted(at for places in partners.values() for at in places)


def resistant_line(sizes: Floats, values: Floats) -> tuple[float, float]:
    """Intercept and slope, by the medians of the smallest and the largest third (Tukey's line)."""
    order = np.argsort(sizes, kind="stable")
    third = max(len(order) // 3, 1)
    low, high = order[:third], order[-third:]
    width = np.median(sizes[high]) - np.median(sizes[low])
    slope = (np.median(values[high]) - np.median(values[low])) / width if width else 0.0
    return float(np.median(values - slope * sizes)), float(slope)
