"""Look at the start of a pipe without losing it for the reader that comes next."""

import weakref
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, field

from tracegraph.parsers.io.compression import Read
from tracegraph.parsers.io.sources import Source, read_error


class _Tape:
    """A pipe that is opened once, and the bytes that were looked at so far."""

    def __init__(self, pipe: Source) -> None:
        stack = ExitStack()
        self.read = stack.enter_context(pipe.open())
        weakref.finalize(self, stack.close)
        self.kept, self.is_keeping = bytearray(), False


@dataclass(frozen=True)
class _PeekablePipe(Source):
    tape: _Tape = field(kw_only=True)

    @contextmanager
    def open(self) -> Iterator[Read]:
        tape, position = self.tape, 0

        def read(size: int) -> bytes:
            nonlocal position
            data = bytes(tape.kept[position : position + size])
            if len(data) < size:
                fresh = tape.read(size - len(data))
                if tape.is_keeping:
                    tape.kept += fresh
                data += fresh
            position += len(data)
            return data

        try:
            yield read
        except OSError as error:
            raise read_error(error) from None

    def head(self, size: int) -> bytes:
        self.tape.is_keeping = True
        try:
            return super().head(size)
        finally:
            self.tape.is_keeping = False


def peekable(source: Source) -> Source:
    """A source whose `head` can be asked for, and which can then be read once, from its start."""
    if source.size_bytes is not None or isinstance(source, _PeekablePipe):
        return source
    return _PeekablePipe(source.path, source.file, tape=_Tape(source))
