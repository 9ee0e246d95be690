"""The free blocks at a moment of the history, by undoing what came after it."""

from collections import Counter
from typing import NamedTuple

import numpy as np

from tracegraph.core.analyses.snapshot.replay import Replay
from tracegraph.core.base.arrays import Bools, Ints, run_starts, sum_by, take
from tracegraph.core.model.snapshot import Action


class FreeBlocks(NamedTuple):
    size: Ints
    stream: Ints
    is_private: Bools


class _Ranges(NamedTuple):
    """Address ranges that count for (1) or against (-1) being reserved at the moment."""

    address: Ints
    size: Ints
    stream: Ints
    weight: Ints
    is_expandable: Bools


def _reserved(life: Replay, moment: int) -> _Ranges:
    segments, entries = life.state.segments, life.state.entries
    later = moment + np.flatnonzero(life.reserved_change[moment:])
    is_mapping = np.isin(entries.action[later], (Action.SEGMENT_MAP, Action.SEGMENT_UNMAP))
    return _Ranges(
        np.append(segments.address, entries.address[later]),
        np.append(segments.size, entries.size[later]),
        np.append(segments.stream, entries.stream[later]),
        np.append(np.ones(len(segments.size), np.int64), -life.reserved_change[later]),
        np.append(segments.is_expandable, is_mapping),
    )


def _segment_starts(ranges: _Ranges) -> dict[int, int]:
    """The stream of each ordinary segment that there was, by its address."""
    plain = ~ranges.is_expandable
    net: Counter[tuple[int, int]] = Counter()
    columns = (ranges.address[plain], ranges.stream[plain], ranges.weight[plain])
    for address, stream, weight in zip(*(column.tolist() for column in columns), strict=True):
        net[address, stream] += weight
    return dict(key for key, weight in net.items() if weight > 0)


def free_blocks(life: Replay, moment: int) -> FreeBlocks:
    """A block that is freed later may have had up to 1 MiB of slack, which counts as free here."""
    ranges, alive, segments = _reserved(life, moment), life.alive(moment), life.state.segments
    start = np.append(ranges.address, life.address[alive])
    end = start + np.append(ranges.size, life.size[alive])
    weight = np.append(ranges.weight, np.full(len(alive), -1))
    edges, at = np.unique(np.append(start, end), return_inverse=True)
    is_free = np.cumsum(sum_by(at, np.append(weight, -weight), len(edges)))[:-1] > 0
    # Neighbouring free stretches are one block, unless a segment starts between them.
    streams = _segment_starts(ranges)
    opens = run_starts(is_free) | np.isin(edges[:-1], list(streams))
    size = sum_by(np.cumsum(opens) - 1, np.diff(edges), int(opens.sum()))[is_free[opens]]
    address = edges[:-1][opens & is_free]

    mapped = ranges.is_expandable
    streams |= zip(ranges.address[mapped].tolist(), ranges.stream[mapped].tolist(), strict=True)
    starts, stream = np.array(sorted(streams.items()), np.int64).reshape(-1, 2).T
    segment = np.searchsorted(starts, address, "right") - 1
    is_private = np.isin(take(starts, segment), segments.address[segments.is_private])
    return FreeBlocks(size, take(stream, segment), is_private)
