"""Cut a Perfetto trace into packets, and parse them a batch at a time."""

import zlib
from collections.abc import Iterator
from contextlib import suppress
from itertools import pairwise, takewhile
from typing import Any

from tracegraph.core.base.errors import LimitError
from tracegraph.core.base.units import format_bytes
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.io import wire
from tracegraph.parsers.io.compression import zstd_module
from tracegraph.parsers.io.limits import MAX_EVENT_BYTES
from tracegraph.parsers.io.messages import Schema
from tracegraph.parsers.io.stream import ByteStream

# The field numbers of protos/perfetto/trace/.
SCHEMA = Schema(
    {
        "Packet": "8 timestamp uint, 58 clock_id uint, 10 sequence uint, 13 flags uint,"
        "41 state_cleared bool, 42 previous_dropped uint, 87 is_first bool, 12 interned Interned,"
        "59 defaults Defaults, 11 event Event|, 60 track Track|, 6 snapshot Snapshot|,"
        "35 stats Stats|, 50 deflated bytes|, 133 zstd bytes|",
        "Event": "9 type uint, 11 track uint, 10 name_iid uint, 23 name bytes,"
        "3 category_iids uint*, 22 categories bytes*, 4 annotations Annotation*,"
        "47 flows fixed*, 48 last_flows fixed*, 36 old_flows uint*, 42 old_last_flows uint*,"
        "30 counter int|, 44 double_counter double|, 16 absolute_us int, 6 legacy Legacy",
        "Legacy": "1 name_iid uint, 2 phase int, 3 duration_us int",
        "Annotation": "1 name_iid uint, 10 name bytes, 2 bool bool|, 3 uint uint|, 4 int int|,"
        "5 double double|, 6 string bytes|, 7 pointer uint|, 9 json bytes|, 17 string_iid uint|,"
        "11 entries Annotation*, 12 elements Annotation*",
        "Track": "1 uuid uint, 5 parent uint, 2 name bytes, 10 static_name bytes,"
        "3 process Process, 4 thread Thread, 8 counter Counter",
        "Process": "1 pid int, 6 name bytes",
        "Thread": "1 pid int, 2 tid int, 5 name bytes",
        "Counter": "4 multiplier int, 5 is_incremental bool, 6 unit bytes",
        "Interned": "1 categories Text*, 2 names Text*, 3 keys Text*, 29 strings Text*",
        "Text": "1 iid uint, 2 text bytes",
        "Defaults": "58 clock_id uint, 11 event EventDefaults",
        "EventDefaults": "11 track uint",
        "Snapshot": "1 clocks Clock*",
        "Clock": "1 id uint, 2 timestamp uint, 3 is_incremental bool, 4 unit_ns uint",
        "Stats": "1 buffers BufferStats*",
        "BufferStats": "3 overwritten uint, 18 discarded uint, 19 writer_losses uint",
    }
)
_TAG = 0x0A  # of field 1, with a length
_BLOCK_BYTES, _SMALL_BLOCK_BYTES = 256 << 10, 1 << 10
# After damage, reading resumes where this many packets follow each other.
_RUN = 4


def _packet_at(data: bytes, at: int) -> tuple[int, int]:
    """Where the packet's content starts and ends."""
    if data[at] != _TAG:
        raise wire.FramingError
    size, start = wire.varint(data, at + 1)
    if size > MAX_EVENT_BYTES:
        raise wire.FramingError
    return start, start + size


def _starts_a_run(data: bytes, at: int, is_last_block: bool) -> bool:
    spans: list[tuple[int, int]] = []
    try:
        while len(spans) < _RUN and (at < len(data) or not is_last_block):
            start, at = _packet_at(data, at)
            spans.append((start, at))
    except (wire.FramingError, IndexError):
        return False
    view = memoryview(data)
    packets = (SCHEMA.parse("Packet", view[start:end]) for start, end in spans)
    # The entries of interned data are framed like packets, but have none of these fields.
    return at <= len(data) and all(
        p is not None and (p.sequence or p.WhichOneof("value")) for p in packets
    )


class Packets:
    """Gives None in the place of what is damaged."""

    def __init__(self, diagnostics: Diagnostics, max_unpacked_bytes: int) -> None:
        self._diagnostics, self._limit, self._inflated = diagnostics, max_unpacked_bytes, 0

    def read(self, stream: ByteStream, is_nested: bool = False) -> Iterator[Any]:
        for packet in self._framed(stream, is_nested):
            which = packet and packet.WhichOneof("value")
            if which not in ("deflated", "zstd"):
                yield packet
            elif is_nested:
                self._diagnostics.add("dropped_event", detail="packets are compressed twice")
            else:
                yield from self.read(ByteStream(self._inflate(which, getattr(packet, which))), True)

    def _inflate(self, codec: str, data: bytes) -> Iterator[bytes]:
        is_zlib = codec == "deflated"
        inflater: Any = zlib.decompressobj() if is_zlib else zstd_module().ZstdDecompressor()
        with suppress(zlib.error if is_zlib else zstd_module().ZstdError):
            while not inflater.eof and (block := inflater.decompress(data, _BLOCK_BYTES)):
                data = inflater.unconsumed_tail if is_zlib else b""
                self._inflated += len(block)
                if self._inflated > self._limit:
                    raise LimitError(
                        f"its packets unpack to more than {format_bytes(self._limit)}. "
                        "If that is expected, raise the limit with --max-unpacked."
                    )
                yield block
        self._diagnostics.add("corrupt_stream", not inflater.eof)

    def _framed(self, stream: ByteStream, is_nested: bool) -> Iterator[Any]:
        size = _BLOCK_BYTES
        while data := stream.peek(size):
            bounds, is_cut, needed = [0], False, 0
            try:
                while bounds[-1] < len(data):
                    needed = _packet_at(data, bounds[-1])[1]
                    if needed > len(data):
                        raise wire.CutError
                    bounds.append(needed)
            except wire.FramingError as error:
                is_cut = isinstance(error, wire.CutError)
            if len(bounds) == 1 and is_cut and len(data) == size:
                size = max(needed, size + wire.MAX_HEAD_BYTES)
                continue
            size = min(2 * size, _BLOCK_BYTES)
            packets = self._parse(memoryview(data), bounds)
            yield from packets
            stream.advance(bounds[len(packets)])
            if not packets or len(packets) < len(bounds) - 1:
                # Small blocks next, so that dense damage does not frame the same packets often.
                size, offset = _SMALL_BLOCK_BYTES, None if is_nested else stream.offset
                is_end = not self._resume(stream) and is_cut and len(bounds) == 1
                if not (is_end and "truncated" in self._diagnostics):
                    self._diagnostics.add("truncated" if is_end else "dropped_event", 1, offset)
                yield None

    def _parse(self, data: memoryview, bounds: list[int]) -> list[Any]:
        """The packets between these bounds, up to the first damaged one."""
        if (whole := SCHEMA.parse_list("Packet", data[: bounds[-1]])) is not None:
            packets: list[Any] = whole.items[:]
            return packets
        each = (SCHEMA.parse_list("Packet", data[start:end]) for start, end in pairwise(bounds))
        return [one.items[0] for one in takewhile(lambda one: one is not None, each)]

    def _resume(self, stream: ByteStream) -> bool:
        """Move past a damaged packet, whose length cannot be trusted. False if none follows."""
        stream.advance(1)
        while data := stream.peek(_BLOCK_BYTES):
            is_last = len(data) < _BLOCK_BYTES
            stop = len(data) if is_last else len(data) // 2
            at = data.find(_TAG, 0, stop)
            while at >= 0 and not _starts_a_run(data, at, is_last):
                at = data.find(_TAG, at + 1, stop)
            stream.advance(stop if at < 0 else at)
            if at >= 0:
                return True
        return False
