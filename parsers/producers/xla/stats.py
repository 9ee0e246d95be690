"""A plane's stats as arg columns. Most values repeat, so each distinct one is parsed once."""

import math
import zlib
from collections.abc import Callable, Iterator, Mapping, Sequence
from itertools import chain
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import groups, lookup, run_starts
from tracegraph.core.base.symbols import intern
from tracegraph.core.model.args import ArgColumn
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.chrome.columns import snake_case
from tracegraph.parsers.io.messages import text
from tracegraph.parsers.producers.xla.planes import SCHEMA

_MAX_TEXT_BYTES = 1 << 16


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
        damaged = [at for at, stat in enumerate(stats) if stat is None]
        self._diagnostics.add("damaged_metadata", len(damaged), detail="a stat")
        for at in damaged:
            stats[at] = SCHEMA.parse("Stat", b"")
        return stats

    def by_name(self, pieces: Sequence[bytes]) -> dict[str | None, Any]:
        return {self._name(stat.metadata_id): self._value(stat) for stat in self._parse(pieces)}

    def columns(self, holders: Sequence[Any]) -> Iterator[tuple[str, ArgColumn]]:
        """Each wanted stat of these events or metadata. Its rows are positions in `holders`."""
        lists = [holder.stats[:] for holder in holders]
        holder = np.repeat(np.arange(len(lists)), np.fromiter(map(len, lists), np.int64))
        pieces, code = intern(chain.from_iterable(lists))
        stats = self._parse(pieces)
        id_of_code = np.array([stat.metadata_id for stat in stats], np.int64)
        for id_, codes in groups(id_of_code):
            key = self._name(id_)
            if key is None or not self._is_wanted(name := snake_case(key)):
                continue
            values = ArgColumn.of(key, codes, [self._value(stats[c]) for c in codes.tolist()])
            place = lookup(values.rows, np.arange(len(stats)))
            at = np.flatnonzero((place >= 0)[code])
            at = at[run_starts(holder[at])]
            yield name, ArgColumn(key, holder[at], values.data[place[code[at]]], values.table)
