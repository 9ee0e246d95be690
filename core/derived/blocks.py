"""Find the blocks that repeat in a sequence of kernels, as a model's layers do."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, factorize, median
from tracegraph.core.base.periods import aligned

MIN_REPEATS, MAX_PERIOD = 3, 600
# In the search for a periodic stretch, one kernel that differs outweighs this many that agree.
MISMATCH_WEIGHT = 2
# A shorter period stands if it scores this share of the best one. Its multiples score as well.
NEAR_BEST_SHARE = 0.75
# A repeat must have this share of the block's kernels.
ALIKE_SHARE = 0.6
# Beyond the periodic stretch, a repeat has at most this many times the usual kernels.
MAX_REPEAT_RATIO = 1.3
# An anchor is a run of up to this many kernels that occurs once in a block.
MAX_ANCHOR_LENGTH = 8


class Block(NamedTuple):
    """Places in the sequence."""

    places: Ints  # a row for each repeat and a column for each position; -1 where it lacks that one
    start: Ints  # of each repeat
    stop: Ints

    def shifted(self, by: int) -> "Block":
        return Block(
            np.where(self.places >= 0, self.places + by, -1), self.start + by, self.stop + by
        )


def _best_stretch(agrees: Bools) -> tuple[int, int, int]:
    """The score, start and stop of the stretch in which agreement most outweighs the rest."""
    total = np.append(0, np.cumsum(np.where(agrees, 1, -MISMATCH_WEIGHT)))
    gain = total - np.minimum.accumulate(total)
    stop = int(gain.argmax())
    return int(gain[stop]), stop - int(total[stop::-1].argmin()), stop


def _periodic_stretch(names: Ints) -> tuple[int, int, int] | None:
    """A period, and the start and stop of the stretch that has it."""
    stretches = []
    for period in range(1, min(MAX_PERIOD, len(names) // MIN_REPEATS) + 1):
        agrees = names[period:] == names[:-period]
        least = (MIN_REPEATS - 1) * period * ALIKE_SHARE
        if np.count_nonzero(agrees) >= least and (best := _best_stretch(agrees))[0] >= least:
            stretches.append((best[0], period, best[1], best[2] + period))
    top = max(stretches, default=(0,))[0]
    return next((each[1:] for each in stretches if each[0] >= NEAR_BEST_SHARE * top), None)


def _anchors(names: Ints, time_ns: Ints, period: int, start: int, stop: int) -> Ints:
    """One place in each repeat: that of the longest kernel that can be told from all the others."""
    repeats = (stop - start) / period
    for length in range(1, min(MAX_ANCHOR_LENGTH, period) + 1):
        at = np.arange(len(names) - length + 1)
        run = factorize(*(names[at + offset] for offset in range(length)))[0]
        inside = (at >= start) & (at < stop)
        count = np.bincount(run[inside], minlength=run.max() + 1)
        once = np.abs(count - repeats) <= max(1, 0.1 * repeats)
        weight = np.bincount(run, time_ns[at] + 1)
        for candidate in np.flatnonzero(once)[np.argsort(-weight[once], kind="stable")].tolist():
            places: Ints = at[run == candidate]
            # The repeats go on beyond the stretch, past one that has a few kernels more or less.
            is_far = np.diff(places, prepend=places[0]) > MAX_REPEAT_RATIO * period
            is_far &= (places <= start + period) | (places >= stop)
            chain = np.cumsum(is_far)
            middle = np.searchsorted(places, (start + stop) // 2).clip(0, len(places) - 1)
            places = places[chain == chain[middle]]
            gaps = np.diff(places)
            if gaps.size and median(gaps) == period and gaps.min() >= ALIKE_SHARE * period:
                return np.asarray(places)
    return np.arange(start, stop - period + 1, period)


def _fit(around: Ints, usual: Ints) -> int:
    """How many kernels agree with a block that ends, and one that begins, in the middle of these."""
    before, after = np.split(around, [len(usual)])
    return int(
        np.cumprod((before == usual)[::-1]).sum() + np.cumprod(after == usual[: len(after)]).sum()
    )


def _cut(names: Ints, opens_layer: Bools, anchors: Ints, period: int) -> Block | None:
    """Around the anchors, at the offset at which the first and last repeats are most alike."""
    # The usual kernel at each distance after an anchor.
    regular = anchors[:-1][np.diff(anchors) == period]
    if not regular.size:
        return None
    usual = np.array([np.bincount(names[regular + offset]).argmax() for offset in range(period)])
    padded = np.pad(names.astype(np.int64), period, constant_values=-1)
    before = padded[anchors[0] : anchors[0] + period] == usual
    after = padded[anchors[-1] + period : anchors[-1] + 2 * period] == usual
    # With `lead` kernels ahead of the anchor, those count in the first repeat and the rest in the last.
    score = np.append(0, np.cumsum(before[::-1])[:-1]) + np.cumsum(after)[::-1]
    # A first layer often has its own variant of the norm that opens it.
    score = 2 * score + 3 * opens_layer[(regular[0] + period - np.arange(period))]
    lead = int(score.argmax())
    usual = np.roll(usual, lead)
    start = np.maximum(anchors - lead, 0)
    # Between two anchors that are not a period apart, the odd kernels may lie on either side of the cut.
    for odd in (np.flatnonzero(np.diff(anchors) != period) + 1).tolist():
        other = anchors[odd - 1] - lead + period
        cuts = [int(start[odd])]
        if anchors[odd - 1] < other <= anchors[odd]:
            cuts.append(int(other))
        start[odd] = max(cuts, key=lambda cut: _fit(padded[cut : cut + 2 * period], usual))
    stop = np.minimum(np.append(start[1:], anchors[-1] - lead + period), len(names))
    places = np.full((len(start), period), -1, np.int64)
    for repeat, (low, high) in enumerate(zip(start.tolist(), stop.tolist(), strict=True)):
        own = names[low:high]
        is_plain = len(own) == period and np.mean(own == usual) >= ALIKE_SHARE
        at = np.arange(period) if is_plain else aligned(usual, own)
        places[repeat] = np.where(at >= 0, at + low, -1)
    alike = np.flatnonzero((places >= 0).mean(axis=1) >= ALIKE_SHARE)
    if len(alike) < MIN_REPEATS:
        return None
    if alike[-1] - alike[0] + 1 < len(anchors):
        return _cut(names, opens_layer, anchors[alike[0] : alike[-1] + 1], period)
    return Block(places, start, stop)


def repeating_blocks(names: Ints, time_ns: Ints, opens_layer: Bools) -> Iterator[Block]:
    """Blocks that do not overlap, in no order. A block that holds blocks gives way to those.

    `opens_layer` marks the kernels with which a layer is likely to begin.
    """
    waiting = [(0, len(names))]
    while waiting:
        low, high = waiting.pop()
        part, part_ns, opens = names[low:high], time_ns[low:high], opens_layer[low:high]
        if (stretch := _periodic_stretch(part)) is None:
            continue
        period, start, stop = stretch
        block = _cut(part, opens, _anchors(part, part_ns, *stretch), period)
        if block is not None:
            start, stop = int(block.start[0]), int(block.stop[-1])
            # Micro-batches, or steps without markers, repeat around the layers.
            one = slice(block.start[1], block.stop[1])
            inner = repeating_blocks(part[one], part_ns[one], opens[one])
            inner_ns = sum(
                int(part_ns[one][each.start[0] : each.stop[-1]].sum())
                for each in inner
                if each.places.shape[1] > MIN_REPEATS
            )
            if 2 * inner_ns > part_ns[one].sum():
                waiting += zip(
                    (block.start + low).tolist(), (block.stop + low).tolist(), strict=True
                )
            elif period > 1:
                yield block.shifted(low)
        waiting += [(low, low + start), (low + stop, high)]
