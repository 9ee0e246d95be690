"""A pipeline's stages, from the direction of its first transfers."""

from collections import defaultdict

import numpy as np

from tracegraph.core.base.arrays import INT_MAX, Ints, factorize
from tracegraph.core.job.matching import Job


def transfers(job: Job) -> tuple[Ints, Ints]:
    """The matched sends of the judged iterations, and the receive of each, as rows."""
    legs, at = job.legs, np.flatnonzero(job.leg_matched & job.judged[job.legs.instance])
    at = at[np.argsort(job.leg_meeting[at], kind="stable")]
    return legs.instance[at[legs.sends[at]]], legs.instance[at[~legs.sends[at]]]


def find_stages(job: Job) -> Ints:
    """Each trace's stage, or -1. The first stage sends before it has received anything."""
    size, (send, receive) = len(job.ranks), transfers(job)
    stage = np.full(size, -1)
    if not send.size:
        return stage
    sender, receiver = job.trace[send], job.trace[receive]
    first_sent, first_received = np.full(size, INT_MAX), np.full(size, INT_MAX)
    np.minimum.at(first_sent, sender, (job.end_ns - job.duration_ns)[send])
    np.minimum.at(first_received, receiver, job.end_ns[receive])
    following = defaultdict(list)
    for at in factorize(sender, receiver)[1].tolist():
        following[int(sender[at])].append(int(receiver[at]))
    # In an interleaved schedule the first stage also sends backwards to the last, but later.
    first_peer = dict(
        zip(*(c[np.argsort(-send)].tolist() for c in (sender, receiver)), strict=True)
    )
    front, depth = np.flatnonzero(first_sent < first_received).tolist(), 0
    while front:
        stage[front] = depth
        reached = (b for a in front for b in (following[a] if depth else [first_peer[a]]))
        front, depth = sorted({trace for trace in reached if stage[trace] < 0}), depth + 1
    # Ranks that all send first form a ring, as in context parallelism.
    return stage if depth > 1 else np.full(size, -1)
