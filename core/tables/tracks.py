"""Quantities over time, for a viewer to draw as counters."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Floats, Ints, groups, run_ends
from tracegraph.core.derived.queues import queue_spans
from tracegraph.core.derived.selection import Scope
from tracegraph.core.semantics.roles import Kind, Role


class Track(NamedTuple):
    name: str
    unit: str
    time_ns: Ints
    value: Floats


def _settled(name: str, unit: str, time: Ints, level: Ints | Floats) -> Track:
    """A track of these levels. Where several share a time, only the last is kept."""
    last = run_ends(time)
    return Track(name, unit, time[last], np.round(level[last].astype(np.float64), 3).clip(0))


def _sum_of(name: str, unit: str, start: Ints, end: Ints, amount: Ints | Floats) -> Track:
    time = np.append(start, end)
    order = np.argsort(time, kind="stable")
    return _settled(name, unit, time[order], np.cumsum(np.append(amount, -amount)[order]))


def _all_tracks(scope: Scope) -> Iterator[Track]:
    trace = scope.trace
    for device in scope.timed_devices:
        work = device.rows[trace.launch[device.rows] >= 0]
        for lane, at in groups(trace.lane_id[work]):
            calls, joined, left = queue_spans(trace, work[at])
            name = f"queue depth, device {device.device} stream {trace.lanes[lane].thread}"
            yield _sum_of(name, "launches", joined, left, np.ones_like(calls))
        copies = device.rows[
            (trace.kind[device.rows] == Kind.MEMORY) & (trace.duration_ns[device.rows] > 0)
        ]
        rate = trace.arg("bytes").ints(copies, 0) / trace.duration_ns[copies]
        if rate.any():
            name = f"copy bandwidth, device {device.device}"
            yield _sum_of(name, "GB/s", trace.start_ns[copies], trace.end_ns[copies], rate)
    memory = trace.by_start(trace.rows(Role.MEMORY))
    for _, at in groups(trace.arg("allocator").codes(memory)):
        rows = memory[at]
        level = trace.arg("total_allocated").ints(rows)
        level = level if (level >= 0).all() else np.cumsum(trace.arg("bytes").ints(rows, 0))
        name = f"memory, {trace.arg('allocator').get(rows[0])}"
        yield _settled(name, "bytes", trace.start_ns[rows], level)


def counter_tracks(scope: Scope) -> Iterator[Track]:
    """Queue depth per stream, copy bandwidth per device, and memory per allocator."""
    for track in _all_tracks(scope):
        inside = scope.covers_trace | (
            (track.time_ns >= scope.start_ns) & (track.time_ns <= scope.end_ns)
        )
        yield track._replace(time_ns=track.time_ns[inside], value=track.value[inside])
