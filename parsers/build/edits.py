"""Steps that several producers' readers take on a draft."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, groups, lookup
from tracegraph.core.model.args import ArgColumn
from tracegraph.core.model.recording import Lane
from tracegraph.core.semantics.host import purpose_of_overhead
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.times import NO_TIME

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


def stream_lane(device: str, stream: str) -> Lane:
    return Lane(device, stream, f"stream {stream}", device)


def discard(draft: Draft, rows: Ints | Bools) -> None:
    """Leave rows out in silence. They keep their numbers until implausible rows are dropped."""
    draft.role[rows], draft.kind[rows] = Role.BOOKKEEPING, Kind.NONE
    draft.start_ns[rows] = NO_TIME


def set_coded(
    draft: Draft, name: str, rows: Ints, codes: Ints, decode: Callable[[int], Any]
) -> None:
    """Set an arg of ascending `rows` to `decode(code)`, asked once per code. None is left out."""
    distinct, at = np.unique(codes, return_inverse=True)
    values = ArgColumn.of(name, np.arange(len(distinct)), map(decode, distinct.tolist()))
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
    set_coded(draft, name, rows, column.codes(rows), lambda c: convert(column.decode(c)))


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
