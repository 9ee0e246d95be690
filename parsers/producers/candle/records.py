"""The lines of a candle-graph file, decoded and checked against the wire format."""

import json
from collections.abc import Callable, Iterator
from typing import Any

import orjson

from tracegraph.core.base.errors import LimitError
from tracegraph.core.model.args import as_int
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.build.times import MAX_DURATION_NS, MAX_NS
from tracegraph.parsers.build.values import label
from tracegraph.parsers.io.limits import MAX_EVENT_BYTES
from tracegraph.parsers.io.stream import ByteStream

Record = dict[str, Any]

_BLOCK_BYTES = 1 << 20


def _amount(value: Any, limit: int = MAX_NS) -> int:
    number = as_int(value)
    if number is None or not 0 <= number <= limit:
        raise ValueError
    return number


def _text(value: Any) -> str:
    if not isinstance(value, str | int | float):
        raise ValueError
    return label(value)


def _list_of(item: Callable[[Any], Any]) -> Callable[[Any], list[Any]]:
    def convert(value: Any) -> list[Any]:
        if not isinstance(value, list):
            raise ValueError
        return list(map(item, value))

    return convert


def _one_of(*choices: object) -> Callable[[Any], Any]:
    return lambda value: choices[choices.index(value)]


READINGS = ("used_bytes", "free_bytes", "reserved_bytes", "capacity_bytes")
# The fields that are read of each kind of record. "?" marks one that may be absent.
FIELDS = {
    "span_start": "id name start_ns parent_id? span_kind? measured? step?",
    "span_end": "id duration_ns?",
    "op": "span_id op_name duration_ns timestamp_ns? inputs? output? shape? dtype?",
    "tensor": "tensor_id shape? dtype?",
    "memory": "timestamp_ns storage_id device bytes action tensor_id? op_name? shape? dtype? "
    "category?",
    "device_memory": "timestamp_ns device " + " ".join(f"{name}?" for name in READINGS),
    "device_interval": "span_id device stream_id clock_id start_ns duration_ns backend?",
    "edge": "edge_kind from_tensor? to_tensor? from_span? to_span?",
    "terminal": "outcome timestamp_ns? reason?",
}
_TYPES: dict[str, Callable[[Any], Any]] = {
    **dict.fromkeys(("start_ns", "timestamp_ns", "bytes", *READINGS), _amount),
    "duration_ns": lambda value: _amount(value, MAX_DURATION_NS),
    "shape": _list_of(_amount),
    "inputs": _list_of(_text),
    "measured": _one_of(False, True),
    "action": _one_of("alloc", "free"),
}
_PLANS = {
    kind: [(name.rstrip("?"), name.endswith("?")) for name in names.split()]
    for kind, names in FIELDS.items()
}


def checked(record: Record) -> Record:
    """The record's fields in their types, None where absent. ValueError names a bad one."""
    if record["kind"] not in _PLANS:
        return record
    fields: Record = {"kind": record["kind"]}
    for name, optional in _PLANS[record["kind"]]:
        value = record.get(name)
        convert: Callable[[Any], Any] = _TYPES.get(name, _text)
        try:
            fields[name] = None if optional and value is None else convert(value)
        except ValueError:
            raise ValueError(f"{record['kind']} has no usable {name}") from None
    return fields


def _lines(stream: ByteStream) -> Iterator[bytes]:
    """Each line with its end, which only the last can lack."""
    rest = b""
    while block := stream.read(_BLOCK_BYTES):
        *lines, rest = (rest + block).splitlines(keepends=True)
        yield from lines
        if len(rest) > MAX_EVENT_BYTES:
            raise LimitError("one of its lines is too long to be a candle-graph record.")
    yield rest


def _decode(line: bytes, offset: int, diagnostics: Diagnostics) -> Any:
    try:
        return orjson.loads(line)
    except orjson.JSONDecodeError:
        pass
    # Python's decoder also takes NaN, which a tensor's statistics can hold.
    text = line.decode("utf-8-sig", "replace")
    try:
        record = json.loads(text, strict=False)
        record = json.loads(json.dumps(record, ensure_ascii=False).encode("utf-8", "replace"))
    except (ValueError, RecursionError):
        return None
    diagnostics.add("invalid_utf8", "\ufffd" in text, offset)
    return record


def records(stream: ByteStream, diagnostics: Diagnostics) -> Iterator[Record]:
    """Every usable record. The other lines are counted."""
    offset = stream.offset
    for number, line in enumerate(_lines(stream), 1):
        at, offset = offset, offset + len(line)
        if not line.strip(b" \t\r\n\0\x1a"):
            continue
        record = _decode(line, at, diagnostics)
        if isinstance(record, dict) and isinstance(record.get("kind"), str):
            try:
                yield checked(record)
            except ValueError as error:
                diagnostics.add("dropped_event", offset=at, detail=f"line {number}: {error}")
        elif line.endswith((b"\n", b"\r")):
            diagnostics.add("dropped_event", offset=at, detail=f"line {number} is not a record")
        elif "truncated" not in diagnostics:
            diagnostics.add("truncated", offset=at)
