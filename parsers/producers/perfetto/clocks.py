"""Perfetto's clocks, and the snapshots that tie them to each other."""

from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import Ints, groups
from tracegraph.parsers.build.times import MAX_NS, NO_TIME

REALTIME, MONOTONIC, BOOTTIME = 1, 3, 6
NO_CLOCK = -1
OF_SEQUENCE = range(64, 128)  # the ids that each sequence defines for itself
# How many snapshots may lie between two clocks. Real files need two.
_MAX_HOPS = 4


@dataclass(kw_only=True, slots=True)
class SequenceClock:
    """How to read the timestamps that one sequence writes under one clock id."""

    reference: int  # the clock of the whole trace that it is tied to
    offset_ns: int
    unit_ns: int
    last: int | None  # in its own units, if each timestamp is added to the one before

    def read(self, timestamp: int) -> int:
        if self.last is not None:
            timestamp = self.last = self.last + timestamp
        return timestamp * self.unit_ns + self.offset_ns


class Clocks:
    def __init__(self) -> None:
        self._snapshots: list[dict[int, int]] = []

    def add(self, snapshot: Any) -> dict[int, SequenceClock]:
        """Note a snapshot. Returns the clocks that it defines for its sequence."""
        times = {clock.id: clock.timestamp * (clock.unit_ns or 1) for clock in snapshot.clocks}
        shared = {id_: ns for id_, ns in times.items() if id_ not in OF_SEQUENCE and ns < MAX_NS}
        if len(shared) > 1:
            self._snapshots.append(shared)
        defined = {}
        for clock in snapshot.clocks:
            if clock.id in OF_SEQUENCE or clock.is_incremental or clock.unit_ns > 1:
                reference = BOOTTIME if BOOTTIME in shared else next(iter(shared), clock.id)
                reference = reference if clock.id in OF_SEQUENCE else clock.id
                defined[clock.id] = SequenceClock(
                    reference=reference,
                    offset_ns=times[reference] - times[clock.id],
                    unit_ns=clock.unit_ns or 1,
                    last=clock.timestamp if clock.is_incremental else None,
                )
        return defined

    def _offsets(self, target: int) -> dict[int, Ints]:
        """For each clock that is tied to `target`: rows of its time, and what to add from then."""
        known: dict[int, Ints] = {target: np.zeros((1, 2), np.int64)}
        for _ in range(_MAX_HOPS):
            offsets = defaultdict(list)
            for snapshot in self._snapshots:
                if (via := next((id_ for id_ in known if id_ in snapshot), None)) is not None:
                    now = int(_shifted(known[via], np.array([snapshot[via]]))[0])
                    for id_ in snapshot.keys() - known.keys() if abs(now) < MAX_NS else ():
                        offsets[id_].append((snapshot[id_], now - snapshot[id_]))
            if not offsets:
                break
            known |= {id_: np.array(sorted(rows), np.int64) for id_, rows in offsets.items()}
        return known

    def convert(self, clock: Ints, time_ns: Ints) -> tuple[Ints, int | None]:
        """The times on the clock that most of them use, and the wall-clock time of its 0."""
        ids, counts = np.unique(clock[clock != NO_CLOCK], return_counts=True)
        offsets = self._offsets(int(ids[counts.argmax()]) if ids.size else BOOTTIME)
        converted = np.full(len(clock), NO_TIME)
        for id_, at in groups(clock):
            if id_ in offsets:
                times = _shifted(offsets[id_], time_ns[at])
                converted[at] = np.where(np.abs(times) < MAX_NS, times, NO_TIME)
        return converted, -int(offsets[REALTIME][0, 1]) if REALTIME in offsets else None


def _shifted(offsets: Ints, time_ns: Ints) -> Ints:
    """By the last snapshot at or before each time, else by the first."""
    latest = np.maximum(np.searchsorted(offsets[:, 0], time_ns, "right") - 1, 0)
    shifted: Ints = time_ns + offsets[latest, 1]
    return shifted
