"""Values of any JSON type, as the type that a reader needs."""

import json
from typing import Any

import orjson

from tracegraph.core.model.args import as_int


def label(value: Any) -> str:
    """A name or id as text, the same whether the file has 7, 7.0 or "7"."""
    if type(value) is str:
        return value
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return "" if value is None else compact_json(value)


def compact_json(value: Any) -> str:
    try:
        return orjson.dumps(value, default=float).decode()
    except TypeError:  # an integer above 64 bits, or deep nesting
        try:
            return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        except RecursionError:
            return '"(nested too deeply)"'


def mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def mappings(value: Any) -> list[dict[str, Any]]:
    return list(map(mapping, value)) if isinstance(value, list) else []


def non_negative(value: Any) -> int | None:
    number = as_int(value)
    return number if number is not None and number >= 0 else None
