"""Unpack a byte stream by its magic bytes, keeping all that unpacks from a damaged one."""

import codecs
import json
import re
import sys
import zlib
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, Protocol

BLOCK_BYTES = 512 << 10
READ_BYTES = 128 << 10
# No text: a tar whose first name is one letter, and a Perfetto trace whose first packet is empty.
_BINARY = re.compile(rb".\0{7}|\n\0\n[^\0]")

Read = Callable[[int], bytes]


class Decompressor(Protocol):
    @property
    def eof(self) -> bool: ...
    @property
    def needs_input(self) -> bool: ...
    @property
    def unused_data(self) -> bytes: ...
    def decompress(self, data: bytes, max_length: int, /) -> bytes: ...


class Codec(NamedTuple):
    magic: tuple[bytes, ...]
    start: Callable[[], tuple[Decompressor, type[Exception]]]


class StreamDamageError(Exception):
    """The stream ended badly. Its text is the code of the warning that says how."""


class _Zlib:
    """zlib behind the interface that the other decompressors share."""

    def __init__(self) -> None:
        self._inflate = zlib.decompressobj(31)
        self.eof, self.needs_input, self.unused_data = False, True, b""

    def decompress(self, data: bytes, max_length: int) -> bytes:
        inflate = self._inflate
        block = inflate.decompress(inflate.unconsumed_tail + data, max_length)
        self.eof, self.unused_data = inflate.eof, inflate.unused_data
        self.needs_input = not inflate.unconsumed_tail and len(block) < max_length
        return block


def _zlib() -> tuple[Decompressor, type[Exception]]:
    return _Zlib(), zlib.error


def _gzip() -> tuple[Decompressor, type[Exception]]:
    try:
        from isal import igzip_lib
    except ImportError:
        return _zlib()
    failure: Any = igzip_lib.IsalError
    return igzip_lib.IgzipDecompressor(flag=igzip_lib.DECOMP_GZIP), failure


def _bzip2() -> tuple[Decompressor, type[Exception]]:
    import bz2

    return bz2.BZ2Decompressor(), OSError


def _xz() -> tuple[Decompressor, type[Exception]]:
    import lzma

    return lzma.LZMADecompressor(), lzma.LZMAError


def zstd_module() -> Any:
    if sys.version_info >= (3, 14):
        from compression import zstd
    else:
        from backports import zstd
    return zstd


def _zstd() -> tuple[Decompressor, type[Exception]]:
    return zstd_module().ZstdDecompressor(), zstd_module().ZstdError


CODECS = {
    "gzip": Codec((b"\x1f\x8b",), _gzip),
    "bz2": Codec((b"BZh",), _bzip2),
    "lzma": Codec((b"\xfd7zXZ\x00",), _xz),
    "zstd": Codec((b"\x28\xb5\x2f\xfd", b"\x50\x2a\x4d\x18"), _zstd),  # pzstd opens with the second
}


def codec_name(head: bytes) -> str | None:
    return next((name for name, codec in CODECS.items() if head.startswith(codec.magic)), None)


def unpack(read: Read, careful_from: int | None = None) -> Iterator[bytes]:
    """The unpacked bytes of every member, in blocks. Raises StreamDamageError at a bad end.

    A decompressor discards the output of a call that fails. So with `careful_from`, only the
    bytes from that offset on are given, one at a time.
    """
    data = read(READ_BYTES)
    name = codec_name(data)
    if name is None:
        while data:
            yield data
            data = read(BLOCK_BYTES)
        return
    codec, position = CODECS[name], 0
    # isal inflates ahead into a buffer of its own, and so fails earlier than it has to.
    start = _zlib if name == "gzip" and careful_from is not None else codec.start
    while data:
        member, failure = start()
        while not member.eof:
            if member.needs_input and not data:
                data = read(READ_BYTES)
            starved = not data and member.needs_input
            ahead = BLOCK_BYTES if careful_from is None else careful_from - position
            try:
                block = member.decompress(data, min(ahead, BLOCK_BYTES) if ahead > 0 else 1)
            except failure:
                raise StreamDamageError("corrupt_stream") from None
            if starved and not block and not member.eof:
                raise StreamDamageError("truncated")
            data, position = b"", position + len(block)
            if block and (careful_from is None or position > careful_from):
                yield block
        data = _next_member(member.unused_data, read)
        if data and not data.startswith(codec.magic):
            raise StreamDamageError("trailing_garbage")


def _next_member(data: bytes, read: Read) -> bytes:
    """What follows a member. Zero padding, as tape and block devices add, is not data."""
    while len(data := data.lstrip(b"\0")) < 8 and (more := read(READ_BYTES)):
        data += more
    return data


def as_utf8(blocks: Iterator[bytes]) -> Iterator[bytes]:
    """The blocks without a byte order mark, and recoded if they are UTF-16 or UTF-32."""
    head = b""
    while len(head) < 8 and (block := next(blocks, b"")):
        head += block
    encoding = json.detect_encoding(head)
    if encoding.startswith("utf-8") or _BINARY.match(head):
        yield head.removeprefix(codecs.BOM_UTF8)
        yield from blocks
        return
    # A bad unit becomes a byte that UTF-8 forbids, and is then reported like any other.
    codecs.register_error("tracegraph", lambda error: ("\udcff", getattr(error, "end", 0)))
    decoder = codecs.getincrementaldecoder(encoding)("tracegraph")
    yield decoder.decode(head).encode("utf-8", "surrogateescape")
    for block in blocks:
        yield decoder.decode(block).encode("utf-8", "surrogateescape")
