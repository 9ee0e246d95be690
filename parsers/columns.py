"""The column builder: the one place where a batch of decoded events becomes arrays."""

import json
import re
from collections import defaultdict
from collections.abc import Hashable, Iterable
from dataclasses import dataclass
from functools import lru_cache
from itertools import compress, count, repeat
from operator import itemgetter
from typing import Any, NamedTuple, TypeVar

import numpy as np
import orjson

from tracegraph.core.args import MODEL_ARGS, ArgColumn, ArgRequest
from tracegraph.core.arrays import Ints, groups
from tracegraph.parsers.times import NO_TIME, InexactError, to_ns

K = TypeVar("K", bound=Hashable)

_SIGNATURE_KEYS = ("ph", "cat", "name", "pid", "tid")
# Columns that are not args. They never reach a Trace.
ID, MERGED_RANK = "@id", "@rank"

FLOW_PHASES = frozenset("stf")
_PHASES_WITH_ID = frozenset("stfbeSFNOD")
# These arrows only restate correlation ids, and are a third of a Kineto file's events.
_LAUNCH_FLOWS = frozenset({"ac2g", "async_cpu_to_gpu", "async_gpu"})
_SKIPPED, _PLAIN, _SLICE, _METADATA, _COUNTER, _WITH_ID, _NO_PHASE = range(7)
_NEEDS = {"X": _SLICE, "M": _METADATA, "C": _COUNTER, "": _NO_PHASE}
MAX_DURATION_NS = 30 * 86400 * 10**9

_ROUNDED_INTEGER = re.compile(r"[0-9]e\+?(1[89]|[2-9][0-9])")


class Signature(NamedTuple):
    """What many events share. Dialects classify signatures, never single events."""

    phase: str
    category: str
    name: str
    pid: str
    tid: str


@dataclass
class Chunk:
    """One batch as columns. Nothing in it refers to another batch."""

    signatures: list[tuple[str, ...]]  # plain tuples, which cross a pipe much faster
    counts: Ints  # of each signature's events, kept or not
    signature: Ints
    start_ns: Ints
    duration_ns: Ints
    args: dict[str, ArgColumn]
    suspects: dict[str, int]  # for a warning that may follow, the first event it would be about


@lru_cache(maxsize=4096)
def snake_case(key: str) -> str:
    """`External id` gives external_id, `BeginNs` begin_ns, `occupancy %` occupancy_pct."""
    words = re.sub(r"(?<=[a-z])(?=[A-Z][a-z])", "_", key).replace("%", " pct").lower()
    name = re.sub(r"\W+", "_", re.sub(r"^\W+|\W+$", "", words)) or "arg"
    return f"arg_{name}" if name in MODEL_ARGS else name


@lru_cache(maxsize=4096)
def _wanted_keys(layout: tuple[str, ...], request: ArgRequest) -> list[tuple[str, str]]:
    """Of the keys of one args object, those to load, each with its column's name."""
    names: dict[str, str] = {}
    for key in layout:
        name = snake_case(key)
        while name in names:
            name += "_"
        names[name] = key
    # "input#" in a request stands for input0, input1 and so on.
    wanted = [
        (key, name)
        for name, key in names.items()
        if name in request or re.sub(r"[0-9]+$", "#", name) in request
    ]
    # "Rank" is a rank within a process group. Only "rank" marks the events of a merged file.
    return wanted + ([("rank", MERGED_RANK)] if "rank" in layout else [])


def label(value: Any) -> str:
    """A name or id as text, the same whether the file has 7, 7.0 or "7"."""
    if type(value) is str:
        return value
    if isinstance(value, bool) or (isinstance(value, float) and value.is_integer()):
        return str(int(value))
    return "" if value is None else _json_text(value)


def _json_text(value: Any) -> str:
    try:
        return orjson.dumps(value, default=float).decode()
    except TypeError:  # an integer above 64 bits, or deep nesting
        try:
            return json.dumps(value, separators=(",", ":"), ensure_ascii=False)
        except RecursionError:
            return '"(nested too deeply)"'


def _column(key: str, rows: Ints, values: list[Any], exact: bool) -> ArgColumn:
    types = set(map(type, values))
    if type(None) in types:
        present = [value is not None for value in values]
        return _column(key, rows[np.array(present, bool)], list(compress(values, present)), exact)
    if types <= {int}:
        try:
            return ArgColumn(key, rows, np.fromiter(values, np.int64, len(values)))
        except OverflowError:
            pass
    texts: Iterable[bytes]
    try:
        texts = list(map(orjson.dumps, values))
    except TypeError:
        texts = [_json_text(value).encode() for value in values]
    codes, data = _numbered(texts, len(values))
    table = tuple(map(bytes.decode, codes))
    if not exact and any('"' not in text and _ROUNDED_INTEGER.search(text) for text in table):
        raise InexactError
    return ArgColumn(key, rows, data, table)


def _field(events: list[Any], key: str, default: Any = None) -> list[Any]:
    # Here and below, map() keeps the loop over events in C.
    return list(map(dict.get, events, repeat(_as_decoded(events, key)), repeat(default)))


def _as_decoded(events: list[Any], key: str) -> str:
    """The decoder's own object for a key, which a dict finds without comparing text."""
    return next((own for own in events[0] if own == key), key) if events else key


def _numbered(values: Iterable[K], size: int) -> tuple[list[K], Ints]:
    """The distinct values in order of first use, and each value's place among them."""
    numbers: defaultdict[K, int] = defaultdict(count().__next__)
    ids = np.fromiter(map(numbers.__getitem__, values), np.int32, size)
    return list(numbers), ids


def _in_row_order(column: ArgColumn) -> ArgColumn:
    order = np.argsort(column.rows, kind="stable")
    return ArgColumn(column.key, column.rows[order], column.data[order], column.table)


def _arg_columns(events: list[Any], request: ArgRequest, exact: bool) -> dict[str, ArgColumn]:
    args = _field(events, "args", {})
    try:
        return _gather(args, request, exact)
    except TypeError:  # args that are not an object
        return _gather([found if type(found) is dict else {} for found in args], request, exact)


def _gather(args: list[Any], request: ArgRequest, exact: bool) -> dict[str, ArgColumn]:
    """Events are grouped by the keys of their args, so an absent key costs nothing."""
    layouts, layout_of = _numbered(map(tuple, args), len(args))
    plans = [_wanted_keys(layout, request) for layout in layouts]
    gathered: dict[str, tuple[list[Ints], list[Any], str]] = {}
    for layout, rows in groups(layout_of):
        if plans[layout]:
            members = list(map(args.__getitem__, rows.tolist()))
            for key, name in plans[layout]:
                row_parts, values, _ = gathered.setdefault(name, ([], [], key))
                row_parts.append(rows)
                values.extend(map(itemgetter(key), members))
    return {
        name: _in_row_order(_column(key, np.concatenate(row_parts), values, exact))
        for name, (row_parts, values, key) in gathered.items()
    }


def _signatures(events: list[Any]) -> tuple[list[tuple[Any, ...]], Ints]:
    try:
        try:
            pick = itemgetter(*(_as_decoded(events, key) for key in _SIGNATURE_KEYS))
            return _numbered(map(pick, events), len(events))
        except KeyError:
            fields = [_field(events, key) for key in _SIGNATURE_KEYS]
            return _numbered(zip(*fields, strict=True), len(events))
    except TypeError:  # a list or an object where a name or id should be
        texts = [map(label, _field(events, key)) for key in _SIGNATURE_KEYS]
        return _numbered(zip(*texts, strict=True), len(events))


@lru_cache(maxsize=1 << 14)
def _describe(fields: tuple[Any, ...]) -> tuple[tuple[str, ...], int]:
    """A signature as text, and what its events need. Most recur in every batch."""
    texts = tuple(map(label, fields))
    phase, category = texts[:2]
    if not any(texts) or (phase in FLOW_PHASES and category in _LAUNCH_FLOWS):
        return texts, _SKIPPED
    return texts, _WITH_ID if phase in _PHASES_WITH_ID else _NEEDS.get(phase, _PLAIN)


def _event_id(event: dict[str, Any]) -> Any:
    found = event.get("id", event.get("id2"))
    return next(iter(found.values()), None) if type(found) is dict else found


def build_chunk(events: list[Any], request: ArgRequest, exact: bool) -> Chunk:
    """Raises InexactError if a number lost digits, unless the events were decoded `exact`."""
    try:
        distinct, signature = _signatures(events)
    except TypeError:  # something other than an object among the events
        events = [event if type(event) is dict else {"ph": "?"} for event in events]
        distinct, signature = _signatures(events)
    if not exact and any(
        type(field) is float and abs(field) >= 2**63 for s in distinct for field in s
    ):
        raise InexactError
    described = list(map(_describe, distinct))
    counts = np.bincount(signature, minlength=len(distinct))
    needs = np.array([found[1] for found in described], np.uint8)[signature]
    position = np.flatnonzero(needs)
    if len(position) < len(events):
        events = list(compress(events, needs.tobytes()))
        signature, needs = signature[position], needs[position]
    start = to_ns(_field(events, "ts"))
    duration = to_ns(_field(events, "dur"), exact=False)

    args = _arg_columns(events, request, exact)
    if (rows := np.flatnonzero(needs == _WITH_ID)).size:
        args[ID] = _column("id", rows, [_event_id(events[i]) for i in rows.tolist()], exact)
    if (rows := np.flatnonzero(needs == _COUNTER)).size:
        values = [events[i].get("args") for i in rows.tolist()]
        args["counter_values"] = _column("counter_values", rows, values, exact)

    slices = needs == _SLICE
    timed = duration != NO_TIME
    untimed = (start == NO_TIME) & (needs != _METADATA)
    suspects = {
        "invalid_event": untimed | (slices & ~timed) | (needs == _NO_PHASE),
        "implausible_duration": slices & timed & ((duration < 0) | (duration > MAX_DURATION_NS)),
        "zero_timestamp": slices & (start == 0),
    }
    first = {code: int(position[mask.argmax()]) for code, mask in suspects.items() if mask.any()}
    return Chunk([found[0] for found in described], counts, signature, start, duration, args, first)
