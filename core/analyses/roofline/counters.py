"""Samples from CUPTI's counter ranges, one range per kernel."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from tracegraph.core.analyses.roofline.results import CounterRange
from tracegraph.core.analyses.roofline.samples import Sample, Samples, as_number
from tracegraph.core.base.arrays import Ints, sum_by, take
from tracegraph.core.base.symbols import Symbols
from tracegraph.core.base.units import plural
from tracegraph.core.derived import context
from tracegraph.core.derived.selection import Scope
from tracegraph.core.model.args import as_int
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.calls import CallKind
from tracegraph.core.semantics.roles import Role

_INSTRUCTIONS = "smsp__sass_thread_inst_executed_op_{}{}_pred_on_sum"
_PRECISIONS = {"f": "fp32", "h": "fp16", "d": "fp64"}
_FLOPS_EACH = {"add": 1, "mul": 1, "fma": 2}

NO_TENSOR_CORES = "These counters miss the work of tensor cores."
NO_TIMES = (
    "The ranges have no times of their own (the profiler spreads them evenly), so rates are "
    "unknown. For rates, record again without counters and with record_shapes=True."
)
NO_BYTES = "No bytes were counted. For intensities, add dram__bytes.sum to the metrics."


def _counter(values: Mapping[str, Any], name: str) -> int | None:
    number = as_int(values.get(name))
    return number if number is not None and number >= 0 else None


def _flops(values: Mapping[str, Any]) -> tuple[int | None, str | None]:
    """The total, and the precision that has the most."""
    totals: dict[str, int] = {}
    for letter, precision in _PRECISIONS.items():
        for operation, each in _FLOPS_EACH.items():
            if (count := _counter(values, _INSTRUCTIONS.format(letter, operation))) is not None:
                totals[precision] = totals.get(precision, 0) + each * count
    most = max(totals, key=totals.__getitem__) if any(totals.values()) else None
    return sum(totals.values()) if totals else None, most


def _bytes(values: Mapping[str, Any]) -> int | None:
    total, read, written = (
        _counter(values, f"dram__bytes{part}_sum") for part in ("", "_read", "_write")
    )
    return read + written if total is None and read is not None and written is not None else total


def _launches(trace: Trace, count: int) -> Ints | None:
    """A range has no id, so the nth belongs to the nth launch. That holds only if both count alike."""
    rows = trace.calls(CallKind.KERNEL_LAUNCH)
    # A driver call inside a runtime call is the same launch.
    rows = rows[~np.isin(trace.parent[rows], rows)]
    return trace.by_start(rows) if len(rows) == count else None


def _times(trace: Trace, ranges: Ints, launch: Ints) -> list[int | None]:
    """The kernel's time where it was recorded too, else the range's if that is a measurement."""
    work = trace.rows(Role.WORK)
    work = work[trace.launch[work] >= 0]
    of_kernel = take(sum_by(trace.launch[work], trace.duration_ns[work], len(trace)), launch, 0)
    own = trace.duration_ns[ranges]
    # Evenly spread ranges differ only by the rounding of their ends, to 1 ns or to 1 us.
    measured = int(np.ptp(own)) > (1 if (own % 1000).any() else 1000)
    return [time or None for time in np.where(of_kernel > 0, of_kernel, own * measured).tolist()]


def _op_stack(trace: Trace, op: int) -> tuple[str, ...]:
    names = []
    while op >= 0:
        names.append(trace.name(op))
        op = int(context.op_parent(trace)[op])
    return tuple(reversed(names))


def has_counters(trace: Trace) -> bool:
    return bool(len(trace.arg("counter_values")) and len(trace.rows(Role.COUNTER_RANGE)))


def from_counters(scope: Scope) -> Samples:
    trace, ranges = scope.trace, scope.trace.rows(Role.COUNTER_RANGE)
    ranges = trace.by_start(ranges)
    joined = _launches(trace, len(ranges))
    launch = np.full(len(ranges), -1) if joined is None else joined
    placed_by = ranges if joined is None else joined
    times, ops = _times(trace, ranges, launch), take(trace.op, launch).tolist()
    counted = trace.arg("counter_values").values(ranges)
    chosen = scope.contains(placed_by)
    if scope.selection.device is not None:
        on_device = [lane.device == str(scope.selection.device) for lane in trace.lanes]
        chosen &= np.array(on_device)[trace.lane_id[ranges]]

    counter_ranges, call_sample = [], []
    samples: list[Sample] = []
    numbers: Symbols[tuple[object, ...]] = Symbols()
    for index in np.flatnonzero(chosen).tolist():
        values = counted[index] if isinstance(counted[index], dict) else {}
        (flops, precision), moved, time = _flops(values), _bytes(values), times[index]
        kernel, stack = trace.name(ranges[index]), _op_stack(trace, ops[index])
        op = stack[-1] if stack else None
        counter_ranges.append(
            CounterRange(
                index=index,
                kernel=kernel,
                op=op,
                op_stack=stack,
                flops=as_number(flops),
                bytes=as_number(moved),
                time_ns=time,
            )
        )
        number = numbers.id((op, kernel, flops, moved, time is None))
        call_sample.append(number)
        if number == len(samples):
            blank = Sample(name=op or kernel, count=0, time_ns=None, flops=flops, bytes=moved)
            samples.append(replace(blank, precision=precision, kernel=kernel))
        known = samples[number]
        total = None if time is None else (known.time_ns or 0) + time
        samples[number] = replace(known, count=known.count + 1, time_ns=total)

    notes = {
        NO_TENSOR_CORES: True,
        NO_TIMES: not any(times),
        NO_BYTES: all(sample.bytes is None for sample in samples),
        f"The {plural(len(ranges), 'range')} cannot be joined to ops: the trace has another "
        "number of kernel launches.": joined is None,
    }
    return Samples(
        source="counters",
        timed_on="device" if any(times) else None,
        samples=samples,
        call_sample=np.array(call_sample, np.int64),
        call_row=placed_by[chosen],
        counter_ranges=tuple(counter_ranges),
        notes=tuple(note for note, applies in notes.items() if applies),
    )
