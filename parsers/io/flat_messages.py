"""Many flat protobuf messages as columns, with no Python object for each.

Messages that are joined parse as one, in which a repeated field holds the values of them all.
A marker value between each two tells which message a value came from.
"""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Ints, no_rows
from tracegraph.core.base.symbols import Symbols
from tracegraph.parsers.io.messages import Schema, has_unknown_fields

# A real value that equals its marker is noticed, and only makes that batch slower.
_MARKERS = {"int": 2**55 - 7, "uint": 2**55 - 7, "bytes": b"\xff"}


class Values(NamedTuple):
    """One field's values, each with the position of its message."""

    message: Ints
    data: Ints  # the numbers, or for bytes their places in `table`
    table: Sequence[bytes] = ()


class MessageColumns(NamedTuple):
    size: int
    fields: dict[str, Values]
    damaged: Ints  # messages that gave no values
    with_unknown: Ints  # messages that have fields which were not declared

    def column(self, name: str, missing: int = 0) -> Ints:
        """For each message, the value of a number that is not repeated."""
        values = np.full(self.size, missing, np.int64)
        values[self.fields[name].message] = self.fields[name].data
        return values


class FlatMessage:
    """`declared` is as for a `Schema`. Numbers occur once, and bytes any number of times."""

    def __init__(self, declared: str, is_complete: bool = False) -> None:
        """With `is_complete`, fields that are not declared are reported."""
        entries = [entry.split() for entry in declared.split(",")]
        self._types, self._is_complete = {name: type_ for _, name, type_ in entries}, is_complete
        self._schema = Schema({"Flat": ",".join(" ".join(entry) + "*" for entry in entries)})
        marker = self._schema.parse("Flat", b"")
        for name, type_ in self._types.items():
            getattr(marker, name).append(_MARKERS[type_])
        self._marker: bytes = marker.SerializeToString()

    def parse(self, pieces: Sequence[bytes]) -> MessageColumns:
        whole = self._schema.parse("Flat", self._marker.join([*pieces, b""]))
        if whole is not None and not self._has_unknown(whole):
            unmarked = {name: self._unmarked(name, whole, len(pieces)) for name in self._types}
            fields = {name: values for name, values in unmarked.items() if values is not None}
            if len(fields) == len(unmarked):
                return MessageColumns(len(pieces), fields, no_rows(), no_rows())
        return self._one_by_one(pieces)

    def _has_unknown(self, message: Any) -> bool:
        return self._is_complete and has_unknown_fields(message)

    def _values(self, name: str, values: Any) -> tuple[Ints, Sequence[bytes]]:
        """Bytes get the code 0 where they equal the marker."""
        if self._types[name] != "bytes":
            return np.array(values, np.int64 if self._types[name] == "int" else np.uint64), ()
        symbols: Symbols[Any] = Symbols([_MARKERS["bytes"]])
        return symbols.ids(values[:]), symbols.values

    def _unmarked(self, name: str, whole: Any, count: int) -> Values | None:
        """None if the markers are not as they were put in."""
        data, table = self._values(name, getattr(whole, name))
        is_marker = data == (0 if table else _MARKERS["int"])
        at = np.flatnonzero(~is_marker)
        message = at - np.arange(len(at))
        is_whole = len(data) - len(at) == count and not (message >= count).any()
        if not is_whole or not (table or np.diff(message).all()):
            return None
        return Values(message, data[at], table)

    def _one_by_one(self, pieces: Sequence[bytes]) -> MessageColumns:
        numbers = [name for name, type_ in self._types.items() if type_ != "bytes"]
        parsed = {
            at: message
            for at, message in enumerate(self._schema.parse_each("Flat", pieces))
            if message is not None and all(len(getattr(message, name)) < 2 for name in numbers)
        }
        fields = {}
        for name in self._types:
            lists = [getattr(message, name) for message in parsed.values()]
            holder = np.repeat(
                np.fromiter(parsed, np.int64), np.fromiter(map(len, lists), np.int64)
            )
            fields[name] = Values(holder, *self._values(name, [v for own in lists for v in own]))
        damaged = [at for at in range(len(pieces)) if at not in parsed]
        odd = [at for at, message in parsed.items() if self._has_unknown(message)]
        return MessageColumns(
            len(pieces), fields, np.array(damaged, np.int64), np.array(odd, np.int64)
        )
