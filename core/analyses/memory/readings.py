"""What a trace says of a device's memory beside the allocations: reserved bytes and capacity."""

import numpy as np

from tracegraph.core.analyses.memory.ledger import Ledger
from tracegraph.core.base.arrays import Ints
from tracegraph.core.model.args import as_int
from tracegraph.core.semantics.roles import Role
from tracegraph.core.semantics.tensors import DEVICE_MEMORY


def _readings(ledger: Ledger, key: str) -> list[tuple[int, int]]:
    """The times and values of one counter of this allocator's device, in order."""
    trace = ledger.trace
    rows = trace.select(f"^{DEVICE_MEMORY}$", Role.COUNTER)
    samples = zip(
        trace.start_ns[rows].tolist(),
        trace.arg("allocator").values(rows),
        trace.arg("counter_values").values(rows),
        strict=True,
    )
    return sorted(
        (time, value)
        for time, allocator, values in samples
        if allocator in (None, ledger.allocator) and isinstance(values, dict)
        if (value := as_int(values.get(key))) is not None
    )


def reserved_series(ledger: Ledger) -> tuple[Ints, Ints] | None:
    """Times, and the reserved bytes before the first of them and after each."""
    if ledger.reserved is not None:
        return ledger.time_ns, ledger.reserved
    if not (readings := _readings(ledger, "reserved_bytes")):
        return None
    times, values = np.array(readings, np.int64).T
    return times, np.append(values[0], values)


def peak_used_bytes(ledger: Ledger, start_ns: int, end_ns: int) -> int | None:
    readings = _readings(ledger, "used_bytes")
    return max((value for time, value in readings if start_ns <= time < end_ns), default=None)


def capacity_bytes(ledger: Ledger) -> int | None:
    if readings := _readings(ledger, "capacity_bytes"):
        return readings[-1][1]
    listed = (p.memory_bytes for p in ledger.trace.device_properties if p.device == ledger.index)
    return next(listed, None)
