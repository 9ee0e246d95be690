"""Results as JSON and CSV. Neither is ever shortened."""

import csv
import io
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import orjson

from tracegraph.core.base.text import COLON_COMMAND, harmless_json, printable

_FORMULA = re.compile(r"\s*[=+\-@]")
_COMMAND_CELL = rf"\n({COLON_COMMAND}[^,\n]*)"


def json_text(value: Any) -> str:
    try:
        text = orjson.dumps(value, option=orjson.OPT_INDENT_2).decode()
    except TypeError:  # a path that is not valid Unicode
        text = json.dumps(value, indent=2)
    return harmless_json(text) + "\n"


def csv_cell(value: Any) -> Any:
    """Text that a spreadsheet would run as a formula gets a leading apostrophe."""
    if isinstance(value, bool | list | dict):
        return printable(json.dumps(value, separators=(",", ":"), ensure_ascii=False))
    if not isinstance(value, str):
        return value
    return f"'{printable(value)}" if _FORMULA.match(value) else printable(value)


def _scalars(record: dict[str, Any], prefix: str = "") -> dict[str, Any]:
    flat: dict[str, Any] = {}
    for key, value in record.items():
        if isinstance(value, dict):
            flat |= _scalars(value, f"{prefix}{key}_")
        elif not (isinstance(value, list) and (not value or isinstance(value[0], dict))):
            flat[prefix + key] = value
    return flat


def flatten(record: dict[str, Any], path: Sequence[str]) -> Iterator[dict[str, Any]]:
    """A row per item of the nested lists named by `path`, with its parents' plain fields."""
    own = {key: value for key, value in _scalars(record).items() if key not in path[:1]}
    items = record[path[0]] if path else None
    if not items:
        yield own
    for item in items or ():
        for row in flatten(item, path[1:]):
            yield own | {f"{path[0]}_{k}" if k in own else k: v for k, v in row.items()}


def csv_lines(rows: Iterable[Iterable[Any]]) -> str:
    """Rows of `csv_cell`s. Quotes keep a CI runner from obeying a line that starts with "::"."""
    out = io.StringIO()
    csv.writer(out, lineterminator="\n").writerows(rows)
    return re.sub(_COMMAND_CELL, r'\n"\1"', "\n" + out.getvalue())[1:]


def csv_text(rows: Iterable[dict[str, Any]]) -> str:
    rows = list(rows)
    columns = list(dict.fromkeys(key for row in rows for key in row))
    records = ([csv_cell(row.get(key)) for key in columns] for row in rows)
    return csv_lines([map(csv_cell, columns)]) + csv_lines(records)
