"""Steps that several producers' readers take on a draft."""

import re
from collections.abc import Callable
from typing import Any, TypeVar

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, as_of_join, factorize, groups, lookup, take
from tracegraph.core.model.args import ArgColumn
from tracegraph.core.model.recording import Lane
from tracegraph.core.semantics.host import purpose_of_overhead
from tracegraph.core.semantics.markers import STEP_NAMES
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.times import NO_TIME

T = TypeVar("T")

# Each framework's spelling of an element type, in lower case, with PyTorch's.
ELEMENT_TYPES = {
    spelling: name
    for name, spellings in {
        "float": "f32 float float32",
        "double": "f64 double float64",
        "c10::Half": "f16 half float16",
        "c10::BFloat16": "bf16 bfloat16",
        "c10::Float8_e4m3fn": "f8e4m3 float8_e4m3fn",
        "c10::Float8_e5m2": "f8e5m2 float8_e5m2",
        "long int": "i64 int64",
        "int": "i32 int32",
        "short int": "i16 int16",
        "signed char": "i8 int8",
        "unsigned char": "u8 uint8",
        "unsigned int": "u32 uint32",
    }.items()
    for spelling in spellings.split()
}


def element_type(spelling: str) -> str:
    plain = spelling.lower().removeprefix("dt_")
    return ELEMENT_TYPES.get(plain, plain)


def without_descriptor(kernel: str) -> str:
    """ROCm's profilers name a kernel by its descriptor's symbol, which ends in .kd."""
    return re.sub(r"( \[clone \.kd\]|\.kd)$", "", kernel)


def stream_lane(device: str, stream: str) -> Lane:
    return Lane(device, stream, f"stream {stream}", device)


def discard(draft: Draft, rows: Ints | Bools) -> None:
    """Leave rows out in silence. They keep their numbers until implausible rows are dropped."""
    draft.role[rows], draft.kind[rows] = Role.BOOKKEEPING, Kind.NONE
    draft.start_ns[rows] = NO_TIME


def per_value(function: Callable[..., T], *columns: Ints) -> tuple[list[T], Ints]:
    """`function(*values)` for each distinct combination, and each row's place among those."""
    place, first = factorize(*columns)
    return list(map(function, *(column[first].tolist() for column in columns))), place


def set_coded(
    draft: Draft, name: str, rows: Ints, decode: Callable[..., Any], *codes: Ints
) -> None:
    """Set an arg of ascending `rows` to `decode(*codes)`. None is left out."""
    decoded, at = per_value(decode, *codes)
    values = ArgColumn.of(name, np.arange(len(decoded)), decoded)
    position = lookup(values.rows, at)
    has_value = position >= 0
    data = values.data[position[has_value]]
    draft.set_arg(name, rows, ArgColumn(name, rows[has_value], data, values.table))


def derive_arg(
    draft: Draft, name: str, source: str, rows: Ints, convert: Callable[[Any], Any]
) -> None:
    """Set an arg from another one of the same rows."""
    column = draft.arg(source)
    rows = rows[column.has(rows)]
    set_coded(draft, name, rows, lambda code: convert(column.decode(code)), column.codes(rows))


def link_launches(correlation: Ints, work: Ints, launch: Ints) -> None:
    """Tie work that has no launch yet to host rows, or -1. The host row's number is the id."""
    new = (launch >= 0) & (correlation[work] < 0)
    correlation[work[new]] = correlation[launch[new]] = launch[new]


def set_correlation(draft: Draft, arg: str, rows: Ints) -> None:
    draft.correlation[rows] = np.maximum(draft.arg(arg).ints(rows), -1)


def mark_overhead(draft: Draft, rows: Ints) -> None:
    """These rows are the profiler's own report of the time that it, or the driver, took."""
    for name_id, at in groups(draft.name_id[rows]):
        draft.purpose[rows[at]] = purpose_of_overhead(draft.names.values[name_id])


def mark_range_steps(draft: Draft) -> bool:
    """Among the ranges that a program names itself, with NVTX or ROCTX."""
    return any(mark_steps(draft, pattern) for pattern in STEP_NAMES)


def mark_steps(draft: Draft, pattern: str) -> bool:
    """Make iterations of the host slices whose whole name matches. Group 1 is the number."""
    match = re.compile(pattern).fullmatch
    rows = np.flatnonzero(draft.where_name(match) & (draft.role <= Role.OP))
    matches = [match(draft.names.values[name]) for name in draft.name_id[rows].tolist()]
    draft.set_arg("step", rows, [int(m[1]) if m and m.lastindex else -1 for m in matches])
    draft.role[rows[draft.role[rows] == Role.OP]] = Role.ANNOTATION
    return bool(rows.size)


def allocation_of(block: Ints, time_ns: Ints, is_free: Bools) -> Ints:
    """For each event, the position of its block's last allocation so far, or -1."""
    made = np.flatnonzero(~is_free)
    allocation = np.arange(len(block))
    allocation[is_free] = take(
        made, as_of_join(block[made], time_ns[made], block[is_free], time_ns[is_free])
    )
    return allocation


def mark_allocations(draft: Draft, rows: Ints, size_bytes: Ints, is_free: Bools) -> None:
    """Make memory events of ascending `rows`. A size below 1 is not known."""
    draft.role[rows], draft.kind[rows], draft.duration_ns[rows] = Role.MEMORY, Kind.NONE, 0
    draft.name_id[rows] = draft.names.id("[memory]")
    change, known = np.where(is_free, -size_bytes, size_bytes), size_bytes > 0
    draft.set_arg("bytes", rows, ArgColumn("bytes", rows[known], change[known]))
