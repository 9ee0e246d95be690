"""A plane's stats as arg columns. Most values repeat, so each distinct one is parsed once."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from json.encoder import encode_basestring_ascii
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import INT_MAX, Ints, groups, run_starts
from tracegraph.core.base.symbols import intern
from tracegraph.core.model.args import ArgColumn
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.chrome.columns import snake_case
from tracegraph.parsers.io.flat_messages import Values
from tracegraph.parsers.io.messages import text
from tracegraph.parsers.producers.xla.planes import SCHEMA, STAT_ID, STAT_NUMBER

_MAX_TEXT_BYTES = 1 << 16
_FEW = 32  # values, for which arrays are no gain


class Stats:
    def __init__(
        self, names: Mapping[int, Any], is_wanted: Callable[[str], bool], diagnostics: Diagnostics
    ) -> None:
        self._names, self._is_wanted, self._diagnostics = names, is_wanted, diagnostics

    def _name(self, id_: int) -> str | None:
        if id_ in self._names:
            return text(self._names[id_].name)
        # A reference to 0 is how an empty text is written.
        self._diagnostics.add("inconsistent_record", id_ != 0, detail="a stat has no name")
        return None

    def _value(self, stat: Any) -> Any:
        """None for bytes, which hold messages of other schemas."""
        which = stat.WhichOneof("value")
        if which in ("int", "uint"):
            return getattr(stat, which)
        if which == "ref":
            return self._name(stat.ref)
        if which == "double":
            return stat.double if math.isfinite(stat.double) else None
        if which == "gzipped":
            try:
                return text(zlib.decompressobj(47).decompress(stat.gzipped, _MAX_TEXT_BYTES))
            except zlib.error:
                self._diagnostics.add("damaged_metadata")
        return text(stat.string) if which == "string" else None

    def _parse(self, pieces: Sequence[bytes]) -> list[Any]:
        stats = SCHEMA.parse_each("Stat", pieces)
        self._diagnostics.add("damaged_metadata", sum(s is None for s in stats), detail="a stat")
        return [SCHEMA.parse("Stat", b"") if stat is None else stat for stat in stats]

    def by_name(self, pieces: Sequence[bytes]) -> dict[str | None, Any]:
        return {self._name(stat.metadata_id): self._value(stat) for stat in self._parse(pieces)}

    def _column(self, key: str, codes: Ints, pieces: list[bytes]) -> ArgColumn:
        """The values of the distinct stats of one name. Ids and sizes need no Python for each."""
        if len(pieces) > _FEW:
            numbers = STAT_NUMBER.parse(pieces)
            signed, unsigned = numbers.fields["int"], numbers.fields["uint"]
            is_number = np.zeros(len(pieces), bool)
            is_number[signed.message] = is_number[unsigned.message] = True
            if is_number.all() and unsigned.data.max(initial=0) <= np.uint64(INT_MAX):
                return ArgColumn(key, codes, numbers.column("int") | numbers.column("uint"))
        values = [self._value(stat) for stat in self._parse(pieces)]
        if all(type(value) is str for value in values):
            table, data = intern(map(encode_basestring_ascii, values))
            return ArgColumn(key, codes, data, tuple(table))
        return ArgColumn.of(key, codes, values)

    def columns(self, stats: Values) -> Iterator[tuple[str, ArgColumn]]:
        """Each wanted stat. Its rows are the positions of the messages that hold it."""
        used = np.flatnonzero(np.bincount(stats.data))
        pieces = [stats.table[code] for code in used.tolist()]
        ids = STAT_ID.parse(pieces)
        self._diagnostics.add("damaged_metadata", len(ids.damaged), detail="a stat")
        for id_, own in groups(ids.column("metadata_id")):
            key = self._name(id_)
            if key is None or not self._is_wanted(name := snake_case(key)):
                continue
            values = self._column(key, used[own], [pieces[at] for at in own.tolist()])
            place = np.full(len(stats.table), -1, np.int32)
            place[values.rows] = np.arange(len(values))
            at = np.flatnonzero((place >= 0)[stats.data])
            at = at[run_starts(stats.message[at])]
            data = values.data[place[stats.data[at]]]
            yield name, ArgColumn(key, stats.message[at], data, values.table)


def stats_of(metadata: Sequence[Any]) -> Values:
    lists = [entry.stats for entry in metadata]
    holder = np.repeat(np.arange(len(lists)), np.fromiter(map(len, lists), np.int64))
    table, data = intern(chain.from_iterable(filter(None, lists)))
    return Values(holder, data, table)
