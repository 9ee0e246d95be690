"""A trace's rows as flat records, with the derived columns."""

from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from tracegraph.core.base.arrays import INT_MIN, Ints, take
from tracegraph.core.derived.selection import Scope
from tracegraph.core.model.args import ArgColumn, ArgRequest
from tracegraph.core.model.schema import SCHEMA, Column
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.roles import Role

CHUNK_ROWS = 32768
# Stands for NULL in a column of integers.
NULL = INT_MIN

# `parent`, `launch` and `graph_replay` refer to `row`. Released in this order, so it is fixed.
_LEADING = """path rank row name category role kind start_ns duration_ns process thread device clock
    stream iteration op parent launch correlation""".split()
_OF_LANE = ("process", "thread", "device", "clock", "stream")
# The schema's columns that are exported as the text that they stand for, or not at all.
_RESOLVED = ("name_id", "category_id", "lane_id", "op", "iteration", "end_ns")
_PLAIN = [column for column in SCHEMA.values() if column.name not in _RESOLVED]
_TYPES: dict[str, type] = {
    **dict.fromkeys(("path", "name", "category", "op", *_OF_LANE), str),
    **dict.fromkeys(("rank", "row", "iteration"), int),
    **{c.name: str if c.labels else bool if c.dtype is np.bool_ else int for c in _PLAIN},
}


class Texts(NamedTuple):
    """A column of text. A code of -1, like a value of None, is NULL."""

    codes: Ints
    values: Sequence[str | None]


Relation = dict[str, NDArray[Any] | Texts]


def column_types(args: Mapping[str, type]) -> dict[str, type]:
    """Every column in order: the released ones, these args, then the schema's later ones."""
    leading = {name: _TYPES[name] for name in _LEADING}
    return leading | {column_name(name): kind for name, kind in args.items()} | _TYPES


def chosen_rows(scope: Scope, python_frames: bool) -> Ints:
    trace = scope.trace
    wanted = ~trace.has_role(Role.BOOKKEEPING, *([] if python_frames else [Role.PYTHON]))
    if scope.selection.device is not None:
        kept = [lane.device in (None, str(scope.selection.device)) for lane in trace.lanes]
        wanted &= np.array(kept)[trace.lane_id]
    return scope.keep(np.flatnonzero(wanted))


def chunks(rows: Ints) -> Iterator[Ints]:
    return (rows[start : start + CHUNK_ROWS] for start in range(0, len(rows), CHUNK_ROWS))


def _type_of(column: ArgColumn) -> type:
    """int, float, str, or object for anything else."""
    if column.table is None:
        return int
    values = list(map(column.decode, range(len(column.table))))
    if set(map(type, values)) == {str}:
        return str
    exact = all(type(v) is float or (type(v) is int and abs(v) < 2**53) for v in values)
    return float if exact else object


def arg_types(trace: Trace, request: ArgRequest) -> dict[str, type]:
    return {name: _type_of(column) for name, column in trace.args.items() if name in request}


def merge_types(types: list[dict[str, type]]) -> dict[str, type]:
    """Columns that hold every trace's args."""
    merged = {}
    for name in sorted({name for of_trace in types for name in of_trace}):
        seen = {of_trace[name] for of_trace in types if name in of_trace}
        merged[name] = seen.pop() if len(seen) == 1 else object
    return merged


def column_name(arg: str) -> str:
    return f"arg_{arg}" if arg in _TYPES else arg


def or_null(values: Ints) -> Ints:
    return np.where(values >= 0, values.astype(np.int64), NULL)


def _of_schema(column: Column, values: Ints) -> NDArray[Any] | Texts:
    if column.labels:
        return Texts(values, column.labels)
    if column.optional:
        return or_null(values)
    return values if column.dtype is np.bool_ else values.astype(np.int64)


def row_columns(scope: Scope, rows: Ints) -> Relation:
    """The columns that `export` and `query` share."""
    trace, lane = scope.trace, scope.trace.lane_id[rows]
    return {
        "row": rows.astype(np.int64),
        "name": Texts(trace.name_id[rows], trace.names),
        "category": Texts(trace.category_id[rows], trace.categories),
        **{key: Texts(lane, [getattr(each, key) for each in trace.lanes]) for key in _OF_LANE},
        "iteration": or_null(take(scope.steps.index, scope.steps.position[rows])),
        **{c.name: _of_schema(c, getattr(trace, c.name)[rows]) for c in _PLAIN},
    }


def _listed(column: NDArray[Any] | Texts) -> list[Any]:
    if isinstance(column, Texts):
        return list(map([*column.values, None].__getitem__, column.codes.tolist()))
    values: list[Any] = column.tolist()
    return [None if v == NULL else v for v in values] if NULL in column else values


def records(scope: Scope, rows: Ints, args: Mapping[str, type]) -> dict[str, list[Any]]:
    """The columns of `rows`, by name. None stands for what a row does not have."""
    trace = scope.trace
    return {
        "path": [trace.path] * len(rows),
        "rank": [trace.rank] * len(rows),
        "op": _listed(Texts(take(trace.name_id, trace.op[rows]), trace.names)),
        **{name: _listed(column) for name, column in row_columns(scope, rows).items()},
        **{column_name(name): trace.arg(name).values(rows) for name in args},
    }
