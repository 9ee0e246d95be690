"""From a database's columns to a draft's rows."""

from collections.abc import Callable, Mapping

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints
from tracegraph.core.model.args import ArgColumn
from tracegraph.core.model.recording import Lane
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.edits import per_value
from tracegraph.parsers.build.times import MAX_NS, NO_TIME
from tracegraph.parsers.io.sqlite import ABSENT, Columns

UNNAMED = "(unnamed)"


def where(columns: Columns, keep: Bools | Ints) -> Columns:
    return {name: column[keep] for name, column in columns.items()}


def name_ids(draft: Draft, name: Callable[..., str], *columns: Ints) -> Ints:
    """The id of `name(*values)` for each row, asking once per combination of values."""
    names, at = per_value(name, *columns)
    return draft.names.ids(names)[at]


def string_ids(draft: Draft, strings: Mapping[int, str], ids: Ints) -> Ints:
    return name_ids(draft, lambda id_: strings.get(id_, UNNAMED), ids)


def lane_ids(draft: Draft, lane: Callable[..., Lane], *columns: Ints) -> Ints:
    lanes, at = per_value(lane, *columns)
    return draft.lanes.ids(lanes)[at]


def add_slices(
    draft: Draft,
    table: str,
    start: Ints,
    end: Ints,
    name_id: Ints | int,
    lane_id: Ints | int,
    role: Ints | Role,
    kind: Ints | Kind = Kind.NONE,
) -> Ints:
    """Add a table's rows. One without both times is later dropped, and counted."""
    timed = (start != ABSENT) & (end != ABSENT)
    timed &= (np.minimum(start, end) > -MAX_NS) & (np.maximum(start, end) < MAX_NS)
    if len(start):
        draft.event_counts[table] = draft.event_counts.get(table, 0) + len(start)
    return draft.append(
        len(start),
        start_ns=np.where(timed, start, NO_TIME),
        duration_ns=np.where(timed, end - start, 0),
        name_id=name_id,
        category_id=draft.categories.id(table),
        lane_id=lane_id,
        role=role,
        kind=kind,
    )


def set_ints(draft: Draft, name: str, rows: Ints, values: Ints, known: Bools | None = None) -> None:
    """Set an integer arg on ascending rows, by default wherever it is not ABSENT."""
    known = values != ABSENT if known is None else known
    draft.set_arg(name, rows, ArgColumn(name, rows[known], values[known]))
