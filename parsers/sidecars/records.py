"""Columns from the lists of dicts that PyTorch dumps. A value of the wrong type raises."""

from array import array
from collections.abc import Iterable, Sequence
from functools import lru_cache
from itertools import repeat
from operator import itemgetter
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import Ints
from tracegraph.core.base.errors import LimitError
from tracegraph.core.semantics.frames import Frame, Stack

Records = Sequence[dict[str, Any]]
MAX_FRAMES = 10_000


def listed(value: Any) -> Sequence[Any]:
    if not isinstance(value, list | tuple):
        raise TypeError
    return value


def text(value: Any) -> str:
    if not isinstance(value, str):
        raise TypeError
    return value if value.isascii() else value.encode("utf-8", "replace").decode()


def optional(records: Records, key: str, default: Any) -> Iterable[Any]:
    return map(dict.get, records, repeat(key), repeat(default))


def integers(values: Iterable[Any]) -> Ints:
    """Unlike numpy, `array` refuses a float or a text. XPU's addresses wrap past int64."""
    values = list(values)
    try:
        return np.frombuffer(array("q", values), np.int64)
    except OverflowError:
        return np.frombuffer(array("Q", values), np.int64)


def column(records: Records, key: str, default: int | None = None) -> Ints:
    """Without a `default`, every record must have the key."""
    if default is None:
        return integers(map(itemgetter(key), records))
    return integers(optional(records, key, default))


@lru_cache(1 << 16)
def _shared_frame(filename: str, line: int, name: str) -> Frame:
    return Frame(text(filename), line % 2**32, text(name))


class StackTable:
    """Numbers the distinct stacks of one file. Number 0 is the empty one.

    A file shares one dict among all the uses of a frame, so a list of frames is first looked up
    by the identities of its items. Those hold as long as the file's data is alive.
    """

    def __init__(self) -> None:
        self._numbers: dict[Stack, int] = {(): 0}
        self._by_identity: dict[tuple[int, ...], int] = {(): 0}
        self._frames: dict[int, Frame] = {}

    @property
    def stacks(self) -> tuple[Stack, ...]:
        return tuple(self._numbers)

    def numbers(self, lists: Iterable[Any]) -> Ints:
        known, numbers = self._by_identity, []
        for frames in lists:
            key = tuple(map(id, frames or ()))
            number = known.get(key)
            if number is None:
                number = known[key] = self._add(frames)
            numbers.append(number)
        return np.array(numbers, np.int64)

    def _add(self, frames: Any) -> int:
        if len(listed(frames)) > MAX_FRAMES:
            raise LimitError(f"a stack in it has more than {MAX_FRAMES:,} frames.")
        known = self._frames.get
        stack = tuple([known(id(frame)) or self._frame(frame) for frame in frames])
        return self._numbers.setdefault(stack, len(self._numbers))

    def _frame(self, record: dict[str, Any]) -> Frame:
        filename, line, name = record["filename"], record["line"], record["name"]
        if type(line) is not int or type(filename) is not str or type(name) is not str:
            raise TypeError
        frame = self._frames[id(record)] = _shared_frame(filename, line, name)
        return frame
