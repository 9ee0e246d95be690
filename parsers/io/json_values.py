"""Walk a large JSON document of any layout, holding one element of its arrays at a time."""

import codecs
import json
import re
from collections.abc import Iterator
from typing import Any

from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.io.limits import MAX_EVENT_BYTES
from tracegraph.parsers.io.stream import ByteStream

_BLOCK_BYTES = 256 << 10
# An error this close to the end of the text may be a value that goes on in the next block.
_NEAR_END = 64
_SPACE = re.compile(r"[ \t\r\n]*")
_DECODER = json.JSONDecoder(strict=False)


class BrokenError(Exception):
    """The document cannot be followed any further. The walker has counted why."""


class Walker:
    """The caller steps through the containers that it knows, and takes or skips what they hold."""

    def __init__(self, stream: ByteStream, diagnostics: Diagnostics, resume: str) -> None:
        """After a damaged element, its array goes on at the end of the pattern `resume`."""
        self._stream, self._diagnostics, self._resume = stream, diagnostics, re.compile(resume)
        self._utf8 = codecs.getincrementaldecoder("utf-8")("replace")
        self._text, self._at = "", 0

    def _fill(self) -> bool:
        rest = self._text[self._at :]
        block = self._stream.read(max(_BLOCK_BYTES, len(rest)))
        if block:
            added = self._utf8.decode(block)
            self._diagnostics.add("invalid_utf8", added.count("\ufffd"))
            self._text, self._at = rest + added, 0
        return bool(block)

    def _offset(self) -> int:
        return max(self._stream.offset - len(self._text) + self._at, 0)

    def _broken(self, is_cut: bool) -> BrokenError:
        detail = "" if is_cut else "and all that follows it"
        if not (is_cut and "truncated" in self._diagnostics):
            code = "truncated" if is_cut else "dropped_event"
            self._diagnostics.add(code, 1, self._offset(), detail)
        return BrokenError()

    def peek(self) -> str:
        """The next character that is not white space. Empty at the end."""
        while True:
            if space := _SPACE.match(self._text, self._at):
                self._at = space.end()
            if self._at < len(self._text) or not self._fill():
                return self._text[self._at : self._at + 1]

    def _expect(self, allowed: str) -> str:
        char = self.peek()
        if not char or char not in allowed:
            raise self._broken(is_cut=not char)
        self._at += 1
        return char

    def _decode(self) -> Any:
        """Raises ValueError for a damaged value."""
        self.peek()
        while True:
            try:
                value, end = _DECODER.raw_decode(self._text, self._at)
            except json.JSONDecodeError as error:
                is_open = error.msg.startswith("Unterminated")
                if not is_open and len(self._text) - error.pos > _NEAR_END:
                    raise
                if len(self._text) - self._at > MAX_EVENT_BYTES:
                    raise
                if not self._fill():
                    raise self._broken(is_cut=True) from None
            except RecursionError:
                raise ValueError from None
            else:
                # A number that ends with the text may have more digits.
                if len(self._text) - end > _NEAR_END or not self._fill():
                    self._at = end
                    return value

    def value(self) -> Any:
        try:
            return self._decode()
        except ValueError:
            raise self._broken(is_cut=False) from None

    def items(self, opener: str = "[", closer: str = "]") -> Iterator[None]:
        """Stops before each element of an array, which the caller must then take or skip."""
        self._expect(opener)
        if self.peek() == closer:
            self._at += 1
            return
        yield
        while self._expect("," + closer) == ",":
            yield

    def keys(self) -> Iterator[str]:
        """Stops before each value of an object, which the caller must then take or skip."""
        for _ in self.items("{", "}"):
            key = self.value()
            self._expect(":")
            yield str(key)

    def elements(self) -> Iterator[Any]:
        """The values of an array. Damaged ones are dropped and counted."""
        for _ in self.items():
            start = self._offset()
            try:
                value = self._decode()
                if self.peek() not in ",]":
                    raise ValueError
            except ValueError:
                self._diagnostics.add("dropped_event", 1, start)
                self._skip_damage()
            else:
                yield value

    def _skip_damage(self) -> None:
        while not (match := self._resume.search(self._text, self._at)):
            self._at = max(self._at, len(self._text) - 4 * _NEAR_END)
            if not self._fill():
                raise BrokenError
        self._at = match.end()

    def skip(self, depth: int = 2) -> None:
        """Pass over a value, piece by piece down to `depth` levels of objects."""
        char = self.peek()
        if char == "{" and depth:
            for _ in self.keys():
                self.skip(depth - 1)
        elif char == "[":
            for _ in self.elements():
                pass
        else:
            self.value()
