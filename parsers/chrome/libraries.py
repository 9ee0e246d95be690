"""The fast path: decode a whole run of valid events in one library call."""

import contextlib
import re
from collections.abc import Callable
from typing import Any

import orjson

from tracegraph.parsers.build.times import FLOAT_EXACT_US
from tracegraph.parsers.chrome.repair import has_suspect_unicode, nesting_depth
from tracegraph.parsers.io.limits import MAX_DEPTH

# From a JSON array to its items. It raises ValueError for whatever it is not sure of.
Parse = Callable[[bytes], list[Any]]

_FIRST_COMMA = re.compile(rb"[ \t\r\n]*+,")
_LINE_BREAK = re.compile(rb"\}[ \t\r]*+\n\s*+\{")
_TIMESTAMP = re.compile(rb'"ts"\s*+:\s*+(-?[0-9][-+.eE0-9]*+)')
_NUMBERS = frozenset({float, int})


def with_ijson(array: bytes) -> list[Any]:
    import ijson

    # yajl replaces bad Unicode in silence, and needs memory quadratic in the nesting depth.
    if has_suspect_unicode(array.decode()) or nesting_depth(array) > MAX_DEPTH:
        raise ValueError("for the slow path")
    try:
        (events,) = ijson.items(array, "", use_float=True)
    except ijson.JSONError as error:  # which includes an integer above int64
        raise ValueError("for the slow path") from error
    return list(events)


def parse_events(data: bytes, parse: Parse, lines: bool) -> list[Any] | None:
    """The events, or None unless all are whole and valid."""
    if lines:
        # The line break stays, so that one inside a string is still an error.
        data = _LINE_BREAK.sub(b"},\n{", data)
    comma = _FIRST_COMMA.match(data)
    items = memoryview(data)[comma.end() if comma else 0 :]
    try:
        events = parse(b"".join((b"[", items, b"]")))
    except ValueError:
        return None
    times = (event.get("ts") for event in events[:: len(events) // 8 + 1] if type(event) is dict)
    if any(type(time) is float and time >= FLOAT_EXACT_US for time in times):
        with contextlib.suppress(ValueError):  # ijson takes numbers that orjson does not
            _restore_digits(events, data)
    return events


def _restore_digits(events: list[Any], data: bytes) -> None:
    """Give back the text of timestamps too large for a float, if it can be found beyond doubt."""
    timed = [e for e in events if type(e) is dict and type(e.get("ts")) in _NUMBERS]
    texts = _TIMESTAMP.findall(data)
    if orjson.loads(b"[%b]" % b",".join(texts)) == [event["ts"] for event in timed]:
        for event, text in zip(timed, map(bytes.decode, texts), strict=True):
            event["ts"] = text
