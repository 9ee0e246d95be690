"""The views of query."""

import json
from collections.abc import Sequence
from typing import Any

from tracegraph.cli.export.sql import VIEWS, Answer, ColumnInfo
from tracegraph.cli.render.document import Block, Column, Facts, Heading, Table, Text, Unit
from tracegraph.cli.views.common import counted, head
from tracegraph.core.base.units import plural

DEFAULT_ROWS, MAX_COLUMNS = 40, 8
_UNITS: dict[str, Unit] = {"_ns": "ns", "_bytes": "bytes", "_pct": "pct"}


def _unit(name: str, values: Sequence[Any]) -> Unit:
    """A number is shown in the unit that ends its column's name."""
    types = {type(value) for value in values} - {type(None)}
    if not types <= {int, float}:
        return "name"
    by_suffix = (unit for suffix, unit in _UNITS.items() if name.endswith(suffix))
    return next(by_suffix, "number" if float in types else "count")


def answer(result: Answer, top: int | None) -> list[Block]:
    shown, names = head(result.rows, top, DEFAULT_ROWS), result.columns[:MAX_COLUMNS]
    if not shown:
        return [Text("No rows.")]
    rows = [
        [json.dumps(v) if isinstance(v := row[name], list | dict) else v for name in names]
        for row in shown
    ]
    columns = [
        Column(name, _unit(name, [row[at] for row in rows])) for at, name in enumerate(names)
    ]
    table = Table(counted(len(shown), len(result.rows), "row", "First"), columns, rows)
    more = len(result.columns) - len(names)
    note = Text(f"{plural(more, 'more column')} not shown. Select fewer, or use --json.", "faint")
    return [table, note] if more else [table]


def schema(columns: Sequence[ColumnInfo]) -> list[Block]:
    blocks: list[Block] = []
    for view, (text, stored) in {"all": ("Every view has these.", ()), **VIEWS}.items():
        rest = " It has the columns of slices." if view != "slices" and "slices" in stored else ""
        blocks += [Heading(view), Text(text + rest)]
        if own := [(each.column, each.meaning) for each in columns if each.view == view]:
            blocks.append(Facts(own))
    return blocks
