"""A forward-only view of a stream of blocks, with look-ahead and push-back."""

from collections import deque
from collections.abc import Iterator

# Blocks are joined up to this size, so that a look ahead never has to visit very many.
_SMALL_BLOCK_BYTES = 64 << 10


class ByteStream:
    """The blocks are kept as they come, so that each byte is copied only when it is asked for."""

    def __init__(self, blocks: Iterator[bytes]) -> None:
        self._blocks = blocks
        self._ahead: deque[bytes] = deque()
        self._position = 0  # in the first of `_ahead`
        self._ahead_bytes = 0  # from there on
        self.offset = 0  # of the next byte, in the whole stream

    def available(self, size: int) -> int:
        """`size`, or the number of bytes that are left if that is smaller."""
        while self._ahead_bytes < size:
            parts, size_read = [], 0
            wanted = min(size - self._ahead_bytes, _SMALL_BLOCK_BYTES)
            while size_read < wanted and (block := next(self._blocks, None)) is not None:
                parts.append(block)
                size_read += len(block)
            if not size_read:
                return self._ahead_bytes
            self._ahead.append(b"".join(parts))
            self._ahead_bytes += size_read
        return size

    def peek(self, size: int, skip: int = 0) -> bytes:
        """The next `size` bytes, without the first `skip` of them; fewer only at the end."""
        stop = self._position + self.available(size)
        start, parts = self._position + skip, []
        for block in self._ahead:
            if stop <= 0:
                break
            parts.append(memoryview(block)[max(start, 0) : stop])
            start, stop = start - len(block), stop - len(block)
        return b"".join(parts)

    def advance(self, size: int) -> None:
        """Past bytes that were peeked at."""
        self._position += size
        self._ahead_bytes -= size
        self.offset += size
        while self._ahead and self._position >= len(self._ahead[0]):
            self._position -= len(self._ahead.popleft())

    def read(self, size: int) -> bytes:
        data = self.peek(size)
        self.advance(len(data))
        return data

    def unread(self, data: bytes) -> None:
        """Put back the bytes that were read last."""
        before_the_block = len(data) - self._position
        if before_the_block > 0:
            self._ahead.appendleft(data[:before_the_block])
        self._position = max(-before_the_block, 0)
        self._ahead_bytes += len(data)
        self.offset -= len(data)

    def next_byte(self) -> bytes:
        """Skip white space, and peek at the byte after it: empty at the end."""
        size = 64
        while data := self.peek(size):
            rest = data.lstrip()
            self.advance(len(data) - len(rest))
            if rest:
                return rest[:1]
            size = min(size * 4, 1 << 20)
        return b""

    def drain(self) -> None:
        while size := self.available(1 << 20):
            self.advance(size)
