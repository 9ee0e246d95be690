"""Cut an event array into batches at guessed boundaries, and decode them in order.

A guess can lie inside a string or inside args. But a batch that begins at a true boundary and
parses also ends at one, so each result is accepted only after the one before it. When a batch
leaves bytes unused, the work in flight is dropped and cutting starts again from there.
"""

from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from functools import partial

from tracegraph.core.base.errors import LimitError
from tracegraph.core.base.units import format_bytes
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.build.reader import Pool
from tracegraph.parsers.chrome.boundaries import last_boundary
from tracegraph.parsers.chrome.decoding import MAX_FAST_BYTES, Decoded, TextBatch
from tracegraph.parsers.chrome.events import Document
from tracegraph.parsers.chrome.salvage import byte_offset, salvage
from tracegraph.parsers.chrome.scheduling import Scheduler
from tracegraph.parsers.io import limits
from tracegraph.parsers.io.stream import ByteStream

BATCH_BYTES = 4 << 20
# Batches start small, so that a file of many small documents is not read ahead in vain.
FIRST_BATCH_BYTES = 4 << 10


class _Task:
    """A batch that a worker decodes, or this process if it gets there first."""

    def __init__(self, batch: TextBatch, call: Callable[[], Decoded], pool: Pool | None) -> None:
        self.batch, self._call = batch, call
        self.future: Future[Decoded] = pool.submit(call) if pool else Future()

    def take_over(self) -> bool:
        """Decode it here, unless that is done or under way."""
        if not self.future.cancel():
            return False
        self.future = Future()
        try:
            self.future.set_result(self._call())
        except LimitError as error:  # it counts only if the batch turns out to begin at a boundary
            self.future.set_exception(error)
        return True


def _first_result(pending: deque[_Task]) -> Decoded:
    """Rather than wait for it, decode the batches that no worker has begun."""
    first = pending[0]
    while not first.future.done() and any(task.take_over() for task in pending):
        pass
    return first.future.result()


def oversized(what: str, offset: int) -> LimitError:
    return LimitError(
        f"the {what} at byte {offset:,} is longer than {format_bytes(limits.MAX_EVENT_BYTES)}. "
        "The file is probably damaged."
    )


@dataclass
class EventReader:
    stream: ByteStream
    decode: Callable[[TextBatch], Decoded]
    scheduler: Scheduler
    diagnostics: Diagnostics
    suspect_offsets: dict[str, int]

    def read(self, document: Document, lines: bool) -> bool:
        """Read events up to the array's closing bracket. False if the file ends first."""
        pending: deque[_Task] = deque()
        size, unused, in_flight = min(FIRST_BATCH_BYTES, BATCH_BYTES), 0, 1
        while True:
            while len(pending) < in_flight and (batch := self._cut(size, unused, lines, pending)):
                pending.append(self._start(batch))
                size, unused = min(size * 4, BATCH_BYTES), 0
            if not pending:
                return False
            decoded, batch = _first_result(pending), pending.popleft().batch
            self._accept(batch, decoded, document)
            rest = batch.data[decoded.used_bytes :]
            if not rest and not decoded.closed:
                pool = self.scheduler.pool(self.stream.offset)
                in_flight = min(in_flight + 1, 3 * pool.size + 3) if pool else 1
                continue
            self.stream.unread(b"".join([rest, *(later.batch.data for later in pending)]))
            while pending:
                pending.pop().future.cancel()
            if decoded.closed or batch.final:
                return decoded.closed
            if len(rest) > limits.MAX_EVENT_BYTES:
                raise oversized("event", self.stream.offset)
            unused, in_flight = len(rest), 1

    def _cut(self, size: int, unused: int, lines: bool, pending: deque[_Task]) -> TextBatch | None:
        stream = self.stream
        # What is in flight may have to be put back as it was, white space included.
        if not pending:
            stream.next_byte()
        size = max(size, min(4 * unused, limits.MAX_EVENT_BYTES) + 1)
        available = stream.available(size)
        if not available or (pending and stream.peek(16).isspace() and stream.peek(size).isspace()):
            return None
        least = max(unused, size // 2) if available == size else unused
        end = last_boundary(stream, available, least)
        final = end is None and available < size
        if end is None and not final:
            end = stream.peek(size).rfind(b"}", max(unused, size // 2)) + 1
        offset = stream.offset
        return TextBatch(stream.read(end or available), offset, lines, final)

    def _start(self, batch: TextBatch) -> _Task:
        is_small = len(batch.data) <= MAX_FAST_BYTES
        pool = self.scheduler.pool(self.stream.offset) if is_small else None
        return _Task(batch, partial(self.decode, batch), pool)

    def _accept(self, batch: TextBatch, decoded: Decoded, document: Document) -> None:
        self.scheduler.record(decoded)
        for warning in decoded.warnings:
            self.diagnostics.merge(warning)
        events_before = 0
        for chunk in decoded.chunks:
            if new := chunk.suspects.keys() - self.suspect_offsets.keys():
                salvaged = salvage(batch.data, batch.lines, batch.final)
                for code in new:
                    index = events_before + chunk.suspects[code]
                    start = salvaged.starts[index] if index < len(salvaged.starts) else 0
                    self.suspect_offsets[code] = batch.offset + byte_offset(salvaged.text, start)
            events_before += int(chunk.counts.sum())
            document.columns.add(chunk)
