"""Collectives that run on the host, and from when their thread only waits for them."""

import numpy as np

from tracegraph.core.base.arrays import Ints, as_of_join, groups, is_any, take
from tracegraph.core.base.intervals import Intervals, union
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.host import Host
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.collectives import ONE_WAY
from tracegraph.core.semantics.host import COLLECTIVE_PURPOSES, Purpose
from tracegraph.core.semantics.roles import Role

# A worker thread closes a collective's slice up to this long after it has woken the main thread...
CLOSING_NS = 2_000_000
# ...which counts as woken if it was silent for this long.
SILENCE_NS = 200_000


def host_collectives(trace: Trace) -> Ints:
    return np.flatnonzero(trace.purpose == Purpose.HOST_COLLECTIVE)


def host_compute(trace: Trace) -> Intervals:
    """The time in ops, other than those that start or wait for a collective."""
    ops = trace.rows(Role.OP)
    ops = ops[~is_any(trace.purpose[ops], COLLECTIVE_PURPOSES)]
    return union(trace.start_ns[ops], trace.end_ns[ops])


def blocked_from_ns(trace: Trace, rows: Ints) -> Ints:
    """A send or receive stays open on the calling thread while that thread does other work."""
    since = trace.start_ns[rows].copy()
    open_ended = np.flatnonzero(trace.on_host[rows] & is_any(trace.collective[rows], ONE_WAY))
    if open_ended.size:
        own, lane, end = rows[open_ended], trace.lane_id, trace.end_ns
        others = trace.rows(Role.OP, Role.ANNOTATION, Role.RUNTIME)
        others = others[trace.purpose[others] != Purpose.HOST_COLLECTIVE]
        last = take(others, as_of_join(lane[others], end[others], lane[own], end[own]))
        since[open_ended] = np.maximum(since[open_ended], take(end, last, 0))
    return since


def done_ns(host: Host, rows: Ints) -> Ints:
    """When each row ended. For a collective on a worker, that can be just before its slice does."""
    trace = host.trace
    done, lane = trace.end_ns[rows].copy(), trace.lane_id[rows]
    own = np.flatnonzero(
        (trace.purpose[rows] == Purpose.HOST_COLLECTIVE) & (host.driver[lane] != lane)
    )
    ends = np.sort(trace.end_ns[host_collectives(trace)]) if own.size else own
    for main, at in groups(host.driver[lane[own]]):
        tiles, at = host.slices(main), own[at]
        woken = tiles.end[
            (host.cause(tiles.row) == Cause.PYTHON) & (tiles.end - tiles.start >= SILENCE_NS)
        ]
        # A silence that ends just after some collective's slice is explained by that one.
        before = take(ends, np.searchsorted(ends, woken, "right") - 1, -SILENCE_NS)
        is_explained = woken - before < SILENCE_NS
        last = np.searchsorted(woken, done[at] + SILENCE_NS) - 1
        time, start = take(woken, last), trace.start_ns[rows[at]]
        is_its = ~take(is_explained, last, True) & (time > start + SILENCE_NS)
        is_its &= (time < done[at]) & (time >= done[at] - CLOSING_NS)
        done[at[is_its]] = time[is_its]
    return done
