"""What the planner and the replay share: the stretch that is planned, its gaps, an eviction."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from tracegraph.core.analyses.memory.graph import TensorGraph
from tracegraph.core.analyses.memory.recipes import Recipe
from tracegraph.core.base.arrays import Ints, run_starts

# Smaller tensors are not worth a transfer or a checkpoint, unless the whole model is small.
MIN_BYTES = 2 << 20


class UnusedStretch(NamedTuple):
    """A tensor's longest stretch without an access."""

    tensor: int
    size: int  # the siblings' bytes included
    leave: int  # the point at which the access before it ends
    need: int  # the point at which the access after it begins
    is_read: bool  # else the gap ends at a free, or at the edge of what is known
    siblings: tuple[int, ...] = ()  # other outputs of its op, which go and return with it

    @property
    def tensors(self) -> tuple[int, ...]:
        return (self.tensor, *self.siblings)


class Eviction(NamedTuple):
    """The tensor holds no memory from point `gone` to before point `back`."""

    gap: UnusedStretch
    gone: int
    back: int  # where the copy back is started, or the recomputation is done
    recipe: Recipe | None = None  # None for a swap, which has the rest:
    send: int = 0  # the point at which the copy out is started
    transfer_ns: int = 0  # one way
    sent_ns: int = 0  # when each copy is meant to begin, which gives the order of the queues
    fetched_ns: int = 0


@dataclass(frozen=True, eq=False, kw_only=True)
class Stretch:
    """The points from `first` to `last` of a graph, which take from `start_ns` to `end_ns`."""

    graph: TensorGraph
    first: int
    last: int
    start_ns: int
    end_ns: int

    @classmethod
    def of(
        cls, graph: TensorGraph, host_ns: tuple[int, int], window_ns: tuple[int, int]
    ) -> "Stretch":
        first, stop = np.searchsorted(graph.points.host_ns[1:-1], host_ns).tolist()
        return cls(
            graph=graph, first=first, last=stop + 1, start_ns=window_ns[0], end_ns=window_ns[1]
        )

    @cached_property
    def clock_ns(self) -> Ints:
        clock: Ints = np.clip(self.graph.clock_ns, self.start_ns, self.end_ns)
        clock[: self.first + 1], clock[self.last :] = self.start_ns, self.end_ns
        return clock

    @cached_property
    def level(self) -> Ints:
        """The recorded bytes at each point of the graph, and 0 outside the stretch."""
        level = np.zeros_like(self.graph.points.level)
        level[self.first : self.last] = self.graph.points.level[self.first : self.last]
        return level

    @cached_property
    def gaps(self) -> list[UnusedStretch]:
        """The longest gap of every tensor that is worth evicting."""
        uses, tensors = self.graph.uses, self.graph.tensors
        peak = int(self.level.argmax())
        alive = (tensors.born <= peak) & (tensors.died > peak) & tensors.evictable
        least = min(MIN_BYTES, tensors.size[alive].mean() / 4) if alive.any() else 0
        # Accesses can overlap, so a gap opens when all the earlier ones have ended.
        shift = uses.tensor * len(self.level)
        leave = (np.maximum.accumulate(np.maximum(uses.end, uses.begin + 1) + shift) - shift)[:-1]
        tensor, need = uses.tensor[1:], np.minimum(uses.begin[1:], self.last)
        is_gap = (tensor == uses.tensor[:-1]) & (leave > self.first) & (need > leave + 1)
        at = np.flatnonzero(is_gap & tensors.evictable[tensor] & (tensors.size[tensor] >= least))
        length = self.clock_ns[need[at]] - self.clock_ns[leave[at]]
        at = at[np.lexsort((leave[at] - need[at], -length, tensor[at]))]
        at = at[run_starts(tensor[at])]
        is_read = need[at] < np.minimum(tensors.died[tensor[at]], self.last)
        is_read &= uses.node[1:][at] >= 0
        columns = tensor[at], tensors.size[tensor[at]], leave[at], need[at], is_read
        return list(map(UnusedStretch, *(column.tolist() for column in columns)))
