"""Guess where one event ends and the next begins. A guess can lie inside a string or args."""

import re
from collections import deque

from tracegraph.parsers.chrome.repair import BOUNDARY, EVENT_START
from tracegraph.parsers.io.stream import ByteStream

_BOUNDARY = re.compile(BOUNDARY.encode())
_BOUNDARY_WITH_COMMA = re.compile(rf"\}}\s*+,\s*+{EVENT_START}".encode())


def first_boundary(data: bytes, beyond: int, lines: bool) -> int | None:
    """The end of what looks like the first event to end past `beyond`."""
    # A cut where an array lacks its comma would hide that damage.
    match = (_BOUNDARY if lines else _BOUNDARY_WITH_COMMA).search(data, beyond)
    return match.start() + 1 if match else None


def last_boundary(stream: ByteStream, size: int, beyond: int) -> int | None:
    """The end of what looks like the last whole event in the next `size` bytes, past `beyond`."""
    reach = 2048
    while True:
        low = max(beyond, size - reach)
        if last := deque(_BOUNDARY.finditer(stream.peek(size, skip=low)), maxlen=1):
            return low + last[0].start() + 1
        if low == beyond:
            return None
        reach *= 16
