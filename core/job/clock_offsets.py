"""Which traces are connected by communication, and how far their clocks are apart."""

from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Ints, factorize
from tracegraph.core.job.table import InstanceTable
from tracegraph.core.semantics.collectives import ROOTED

# This share of the transfers on the host may break their bounds: the slice opens after the call.
ODD_SHARE = 0.15
# What a link between two traces rests on, from the best evidence to the worst.
_ENDS, _LOOSE_ENDS, _BOUNDS, _NO_CLOCK = range(4)


class Clocks(NamedTuple):
    """For each trace."""

    component: Ints  # the first trace of those that it is connected with
    offset_ns: Ints  # how far its clock is ahead of that one's
    is_known: Ints  # 0 where no collective shows the offset


def _links(table: InstanceTable, first: Ints, other: Ints) -> list[tuple[int, int, int, int]]:
    """From pairs of rows of one meeting: the evidence, two traces, and how far the second is ahead."""
    swapped = table.trace[first] > table.trace[other]
    first, other = np.where(swapped, other, first), np.where(swapped, first, other)
    on_clock = table.column("on_clock") > 0
    evidence = np.select(
        [
            ~(on_clock[first] & on_clock[other]),
            table.on_host[first] & table.has_legs[first],
            table.is_operation(ROOTED)[first] | table.has_legs[first],
        ],
        [_NO_CLOCK, _BOUNDS, _LOOSE_ENDS],
        _ENDS,
    )
    link, at = factorize(evidence, table.trace[first], table.trace[other])
    ahead, count = table.end_ns[other] - table.end_ns[first], np.bincount(link)
    begin, odd = np.cumsum(count) - count, (count * ODD_SHARE).astype(np.int64)

    def ranked(values: Ints, place: Ints) -> Ints:
        return values[np.lexsort((values, link))][begin + place]

    middle = (ranked(ahead, (count - 1) // 2) + ranked(ahead, count // 2)) // 2
    # A send on the host ends when its thread looks, but hardly ever before its peer has begun.
    least = ranked(ahead - table.duration_ns[other], count - 1 - odd)
    most = ranked(ahead + table.duration_ns[first], odd)
    bounded = np.where((least <= 0) & (most >= 0), 0, (least + most) // 2)
    offset = np.select([evidence[at] == _BOUNDS, evidence[at] == _NO_CLOCK], [bounded, 0], middle)
    columns = (evidence[at], table.trace[first[at]], table.trace[other[at]], offset)
    return sorted(zip(*(column.tolist() for column in columns), strict=True))


def align_clocks(table: InstanceTable, row: Ints, meeting: Ints) -> Clocks:
    """`row` and `meeting` list the members of each matched collective or transfer."""
    size = len(table.ranks)
    parent, ahead, is_known = list(range(size)), [0] * size, np.zeros(size, np.int64)

    def root(trace: int) -> tuple[int, int]:
        offset, top = 0, trace
        while parent[top] != top:
            offset, top = offset + ahead[top], parent[top]
        parent[trace], ahead[trace] = top, offset
        return top, offset

    if row.size:
        number, at = factorize(meeting)
        first = row[at][number]
        for evidence, a, b, offset in _links(table, first[first != row], row[first != row]):
            (top_a, of_a), (top_b, of_b) = root(a), root(b)
            between = of_a + offset - of_b
            if top_a < top_b:
                parent[top_b], ahead[top_b] = top_a, between
            elif top_b < top_a:
                parent[top_a], ahead[top_a] = top_b, -between
            if evidence != _NO_CLOCK:
                is_known[a] = is_known[b] = 1
    component, offset_ns = np.array([root(trace) for trace in range(size)], np.int64).T
    return Clocks(component, offset_ns, is_known)
