"""The edges that join the ranks: a collective starts when its last member arrives.

Weights are set so that the replay gives the recorded times, whatever the clocks' offsets are.
"""

from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import INT_MAX, INT_MIN, Bools, Ints, factorize, last_true
from tracegraph.core.job.matching import Job, extremes
from tracegraph.core.model.clocks import SKEW_NS
from tracegraph.core.semantics.collectives import ROOTED


class Links(NamedTuple):
    source: Ints
    target: Ints
    transfer_ns: Ints
    residual_ns: Ints  # how far the members' ends differ as recorded; it may be negative
    row: Ints  # the instance

    @staticmethod
    def of(
        source: Ints,
        target: Ints,
        row: Ints,
        transfer_ns: Ints | int = 0,
        residual_ns: Ints | int = 0,
    ) -> "Links":
        return Links(source, target, 0 * row + transfer_ns, 0 * row + residual_ns, row)


def _batches(job: Job, nodes: Ints, time_ns: Ints) -> Ints:
    """A number for each instance, the same for transfers that a rank waits for at once.

    On the host they block from the same moment. On a device they overlap, and end together.
    """
    batch = np.where(job.on_host, nodes[1], len(time_ns) + np.arange(len(job.trace)))
    rows = np.flatnonzero(job.has_legs & ~job.on_host & (nodes[0] >= 0))
    rows = rows[np.lexsort((time_ns[nodes[2, rows]], job.trace[rows]))]
    start, _, end = time_ns[nodes[:, rows]]
    joins = (np.diff(job.trace[rows]) == 0) & (np.diff(end) <= SKEW_NS) & (start[1:] < end[:-1])
    batch[rows] = batch[rows[last_true(np.append(True, ~joins)[: len(rows)])]]
    return factorize(batch)[0]


def _ends_together(
    job: Job, row: Ints, meeting: Ints, batch: Ints, start: Ints, end: Ints
) -> Bools:
    """For each member, whether durations alone tell who came last, with no clock."""
    is_batched = np.bincount(batch[row])[batch[row]] > 1
    is_apart = job.is_operation(ROOTED)[row] | is_batched
    # A small send is buffered, and can be over before its receive begins.
    is_apart |= job.has_legs[row] & (job.on_host[row] | (end < extremes(meeting, start)[1]))
    together: Bools = np.bincount(meeting, is_apart)[meeting] == 0
    return together


def join_ranks(job: Job, nodes: Ints, time_ns: Ints) -> tuple[Links, Ints]:
    """The links, and the time of each meeting's own node, numbered from `len(time_ns)` on.

    `nodes` has each instance's start, the moment from which it blocks, and its end.
    """
    in_graph = nodes[0] >= 0
    row, meeting = job.member_row, job.member_meeting
    is_whole = np.bincount(meeting, ~in_graph[row])[meeting] == 0 if row.size else in_graph[row]
    receives = np.append(
        np.zeros(len(row) - job.leg_matched.sum(), bool), ~job.legs.sends[job.leg_matched]
    )
    row, receives, (meeting, first) = (
        row[is_whole],
        receives[is_whole],
        factorize(meeting[is_whole]),
    )
    start, _, end = time_ns[nodes[:, row]]
    batch, node = _batches(job, nodes, time_ns), len(time_ns) + meeting
    together = _ends_together(job, row, meeting, batch, start, end)

    shortest, latest_end = extremes(meeting, end - start)[0], extremes(meeting, end)[1]
    # A receive waits for its send, even where an error in the clocks puts that after its end.
    received = extremes(meeting, np.where(receives, end, INT_MAX))[0]
    met = np.where(
        together, latest_end - shortest, np.minimum(extremes(meeting, start)[1], received)
    )
    residual = np.where(together, latest_end - end, 0)
    waits = together | (met <= end)
    # Of the transfers of a batch, the last to meet its peer explains the wait.
    ready = np.full(len(batch), INT_MIN)
    np.maximum.at(ready, batch[row[waits]], met[waits])
    own = np.flatnonzero(in_graph)
    transfer = np.zeros(len(in_graph), np.int64)
    since = np.maximum(time_ns[nodes[1, own]], ready[batch[own]])
    transfer[own] = np.maximum(time_ns[nodes[2, own]] - since, 0)
    transfer[row[together]] = shortest[together]
    own = own[nodes[1, own] != nodes[2, own]]
    waits &= nodes[0, row] != nodes[2, row]
    parts = [
        Links.of(nodes[1, own], nodes[2, own], own, transfer[own]),
        Links.of(
            nodes[0, row], node, row, 0, np.where(together, residual, np.minimum(met - start, 0))
        ),
        Links.of(
            node[waits], nodes[2, row[waits]], row[waits], transfer[row[waits]], -residual[waits]
        ),
    ]
    return Links(*map(np.concatenate, zip(*parts, strict=True))), met[first]
