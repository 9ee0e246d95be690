"""A trace's rows as flat records, with the derived columns."""

from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import Ints, take
from tracegraph.core.derived.selection import Scope
from tracegraph.core.model.args import ArgColumn, ArgRequest
from tracegraph.core.model.schema import SCHEMA, Column
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.roles import Role

CHUNK_ROWS = 32768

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
    types = {type(column.decode(code)) for code in range(len(column.table or ()))}
    if column.table is None or types == {str}:
        return int if column.table is None else str
    exact = all(
        type(v := column.decode(i)) is float or (type(v) is int and abs(v) < 2**53)
        for i in range(len(column.table))
    )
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


def _texts(table: Any, ids: Ints) -> list[Any]:
    """`table[id]` for each id, and None for -1."""
    return list(map([*table, None].__getitem__, ids.tolist()))


def _numbers(values: Ints) -> list[int | None]:
    return [None if value < 0 else value for value in values.tolist()]


def _values(column: Column, values: Ints) -> list[Any]:
    if column.labels:
        return _texts(column.labels, values)
    return _numbers(values) if column.optional else values.tolist()


def records(scope: Scope, rows: Ints, args: Mapping[str, type]) -> dict[str, list[Any]]:
    """The columns of `rows`, by name. None stands for what a row does not have."""
    trace, lane = scope.trace, scope.trace.lane_id[rows]
    columns = {
        "path": [trace.path] * len(rows),
        "rank": [trace.rank] * len(rows),
        "row": rows.tolist(),
        "name": _texts(trace.names, trace.name_id[rows]),
        "category": _texts(trace.categories, trace.category_id[rows]),
        **{name: _texts((getattr(each, name) for each in trace.lanes), lane) for name in _OF_LANE},
        "iteration": _numbers(take(scope.steps.index, scope.steps.position[rows])),
        "op": _texts(trace.names, take(trace.name_id, trace.op[rows])),
        **{c.name: _values(c, getattr(trace, c.name)[rows]) for c in _PLAIN},
    }
    return columns | {column_name(name): trace.arg(name).values(rows) for name in args}
