"""Pair one allocator's allocations with their frees, so that shared storage counts once."""

from dataclasses import dataclass

import numpy as np

from tracegraph.core.base.arrays import INT_MIN, Bools, Ints, factorize, run_starts, sum_by


@dataclass(frozen=True, eq=False, kw_only=True)
class Lifetimes:
    """One entry per storage, in order of birth. Times are positions in the list of events."""

    born: Ints
    died: Ints  # the number of events, for a storage that is never freed
    size: Ints
    storage: Ints  # for each event, the storage that it allocates or aliases; -1 for a free
    older_freed: Ints  # for each event, the bytes it frees that were allocated before the first

    def held(self) -> Ints:
        """The bytes of these storages after each event."""
        count = len(self.storage) + 1
        change = sum_by(self.born, self.size, count) - sum_by(self.died, self.size, count)
        return np.cumsum(change)[:-1]


def _next_in_group(group: Ints, wanted: Bools) -> Ints:
    """For each event, the next wanted one of its group, or the number of events."""
    count = len(group)
    order = np.argsort(group, kind="stable")
    later = np.append(np.where(wanted[order], np.arange(count), count)[1:], count)
    later = np.minimum.accumulate(later[::-1])[::-1]
    candidate = order[np.minimum(later, count - 1)]
    next_event = np.empty(count, np.int64)
    next_event[order] = np.where(
        (later < count) & (group[candidate] == group[order]), candidate, count
    )
    return next_event


def _stack_slots(change: Ints) -> Ints:
    """Stand-in addresses under which each free meets the latest open allocation of its size."""
    order = np.argsort(np.abs(change), kind="stable")
    depth = np.empty(len(change), np.int64)
    depth[order] = np.cumsum(np.sign(change[order])) + (change[order] < 0)
    return factorize(np.abs(change), depth)[0]


def _places(change: Ints, address: Ints, tensor: Ints) -> Ints:
    """Number the storages' places: by address, else by tensor id, else by size."""
    evidence = np.where(address != INT_MIN, 0, np.where(tensor != INT_MIN, 1, 2))
    key = np.where(evidence == 0, address, tensor)
    if (blind := np.flatnonzero(evidence == 2)).size:
        key[blind] = _stack_slots(change[blind])
    return factorize(evidence, key)[0]


def pair(change: Ints, address: Ints, tensor: Ints) -> Lifetimes:
    """`change` is negative for a free. `address` and `tensor` are codes, INT_MIN where absent."""
    count, is_free = len(change), change < 0
    place, has_id = _places(change, address, tensor), tensor != INT_MIN
    every = np.ones(count, bool)
    # A second allocation at a live address means that the first one's free went unrecorded...
    end = _next_in_group(place, every)
    if has_id.any():
        # ...unless tensors are named. Then it is an alias, which holds the storage until its
        # own free or, if it has none, until the next free there.
        own = _next_in_group(factorize(place, tensor)[0], every)
        has_own = np.append(is_free, False)[own]
        end = np.where(has_id, np.where(has_own, own, _next_in_group(place, is_free)), end)

    made = np.flatnonzero(change > 0)
    made = made[np.argsort(place[made], kind="stable")]
    # Places are laid end to end on one axis, so that one running maximum serves them all.
    shift = place[made] * (count + 1)
    reach = np.maximum.accumulate(end[made] + shift)
    opens = run_starts(place[made])
    opens[1:] |= (made + shift)[1:] >= reach[:-1]
    first = np.flatnonzero(opens)
    order = np.argsort(made[first])
    storage = np.full(count, -1, np.int64)
    storage[made] = np.argsort(order)[np.cumsum(opens) - 1]
    died, size = (
        np.maximum.reduceat(values[made], first)[order] if first.size else first
        for values in (end, change)
    )
    older = np.append(is_free, False)
    older[end[made]] = False
    return Lifetimes(
        born=made[first][order],
        died=died,
        size=size,
        storage=storage,
        older_freed=np.where(older[:-1], -change, 0),
    )
