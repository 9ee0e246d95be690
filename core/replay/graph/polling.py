"""A host that spins on a flag which a kernel sets. No call shows it: the thread is just silent."""

from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Ints, groups, is_any, no_rows, run_ends, take
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.host import Host
from tracegraph.core.model.clocks import SKEW_NS
from tracegraph.core.replay.graph.streams import Streams

# The silence ends at most this long after the kernel...
MAX_WAKE_NS = 200_000
# ...and the wait before that is at least this long.
MIN_WAIT_NS = 100_000
# Only a wait this long, and this many times the time to wake, is evidence of polling.
CLEAR_WAIT_NS, CLEAR_WAIT_RATIO = 500_000, 5
# The kernel is among this many last launches of the thread.
RECENT_LAUNCHES = 3
# Chance explains one such silence. A kernel is polled if this many follow it, and if they are this
# share of the launches after which the host could have waited for it.
MIN_POLLS, MIN_POLL_SHARE = 3, 0.5


class Polls(NamedTuple):
    """A thread waits from `since_ns` for `work` to end, and wakes at `woken_ns`."""

    lane: Ints
    since_ns: Ints
    woken_ns: Ints
    work: Ints


def _candidates(host: Host, streams: Streams, lane: int, work: Ints) -> Polls:
    """`work` is what this thread launched, in order of launch."""
    trace, pieces = host.trace, host.slices(lane)
    silent = is_any(host.cause(pieces.row), (Cause.PYTHON, Cause.HOST_OP))
    silent &= (pieces.end - pieces.start >= MIN_WAIT_NS) & (pieces.end <= trace.window_ns)
    _, since, woken, _ = pieces.where(silent)
    launched = np.searchsorted(trace.start_ns[trace.launch[work]], since)
    polled = np.full(len(since), -1, np.int64)
    for back in range(RECENT_LAUNCHES, 0, -1):
        recent = take(work, np.maximum(launched - back, -1))
        wait, wake = streams.end_ns[recent] - since, woken - streams.end_ns[recent]
        fits = (recent >= 0) & (wake >= -SKEW_NS) & (wake <= MAX_WAKE_NS)
        fits &= wait >= MIN_WAIT_NS
        polled[fits] = recent[fits]
    has_work = polled >= 0
    return Polls(np.full(has_work.sum(), lane), since[has_work], woken[has_work], polled[has_work])


def find_polls(host: Host, streams: Streams) -> Polls:
    trace, work = host.trace, streams.launched
    work = work[np.argsort(trace.launch[work], kind="stable")]
    work = work[run_ends(trace.launch[work])]  # of a graph launch, the last node
    parts = [Polls(*[no_rows()] * 4)]
    parts += [
        _candidates(host, streams, lane, work[at])
        for lane, at in groups(trace.lane_id[trace.launch[work]])
    ]
    polls = Polls(*map(np.concatenate, zip(*parts, strict=True)))
    could_wait = streams.end_ns[work] - trace.end_ns[trace.launch[work]] >= CLEAR_WAIT_NS
    done = streams.end_ns[polls.work]
    is_clear = done - polls.since_ns >= np.maximum(
        CLEAR_WAIT_NS, CLEAR_WAIT_RATIO * (polls.woken_ns - done)
    )
    seen, possible = (
        np.bincount(trace.name_id[rows], minlength=len(trace.names))
        for rows in (polls.work[is_clear], work[could_wait])
    )
    is_polled = (seen >= MIN_POLLS) & (seen >= MIN_POLL_SHARE * possible)
    return Polls(*(column[is_polled[trace.name_id[polls.work]]] for column in polls))
