"""Read the members of a zip or tar archive in place."""

import atexit
import hashlib
import importlib
import io
import os
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import lru_cache, partial
from typing import IO, Any, NamedTuple, cast

from tracegraph.core.base.errors import ReadError, TracegraphError
from tracegraph.parsers.io.compression import BLOCK_BYTES, Read, codec_name, zstd_module

# A packed tar can only be read forwards, and going back means unpacking it again from its start.
# So small members, such as the side files of a trace, are kept when it is listed...
SMALL_MEMBER_BYTES = 64 << 10
MAX_KEPT_BYTES = 64 << 20
# ...and so are the last bytes read, since a file's start is looked at before it is read.
REWIND_BYTES = 4 << 20
_TAR_BLOCK_BYTES = 512


class Member(NamedTuple):
    name: str
    size_bytes: int
    kind: str  # "zip" or "tar"
    position: int  # the index in a zip, or the offset in an unpacked tar
    content: bytes | None = None  # of a small one
    damage: str | None = None  # a warning's code, if the packing around the tar ends badly


def archive_kind(head: bytes) -> str | None:
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    return "tar" if head[257:263] in (b"ustar\0", b"ustar ") else None


@contextmanager
def _archive_errors() -> Iterator[None]:
    # The archive and codec libraries raise a dozen unrelated types for a damaged file.
    try:
        yield
    except (TracegraphError, MemoryError):
        raise
    except Exception as error:
        raise ReadError(f"the archive is damaged or encrypted: {error}.") from None


class _Tar:
    """A tar's unpacked bytes, as a file that can go back a little at no cost."""

    def __init__(self, file: str) -> None:
        with open(file, "rb") as raw:
            codec = codec_name(raw.read(8))
        self.is_packed = codec is not None
        opener: Any = open
        if codec is not None:
            opener = (zstd_module() if codec == "zstd" else importlib.import_module(codec)).open
        self._open: Callable[[], IO[bytes]] = partial(opener, file, "rb")
        self._stream = self._open()
        self._recent = bytearray()  # the bytes before the stream's position
        self._position = 0

    def tell(self) -> int:
        return self._position

    def seek(self, position: int) -> None:
        self._position = position

    def read(self, size: int) -> bytes:
        behind = self._stream.tell() - self._position
        try:
            if not 0 <= behind <= len(self._recent):
                self._recent, behind = bytearray(), 0
                self._stream.seek(self._position)
            start = len(self._recent) - behind
            self._recent += self._stream.read(max(size - behind, 0))
        except BaseException:
            # A decompressor is of no use after it has failed.
            self._stream.close()
            self._stream, self._recent = self._open(), bytearray()
            raise
        data = bytes(memoryview(self._recent)[start : start + size])
        del self._recent[:-REWIND_BYTES]
        self._position += len(data)
        return data

    def close(self) -> None:
        self._stream.close()


def members(file: str, kind: str) -> Iterator[Member]:
    """The regular files of an archive. Raises ReadError where a damaged one stops."""
    if kind == "zip":
        import zipfile

        with _archive_errors(), _kept_open(file, zipfile.ZipFile) as archive:
            for index, entry in enumerate(archive.infolist()):
                if not entry.is_dir():
                    yield Member(entry.filename, entry.file_size, kind, index)
        return
    listed: list[Member] = []
    try:
        with _archive_errors(), _kept_open(file, _Tar) as tar:
            _list_tar(tar, listed)
            damage = _damage_of_packing(tar)
    except ReadError:
        yield from listed
        raise
    # One checksum covers them all, so any of them may hold the changed byte.
    yield from (member._replace(damage=damage) for member in listed)


def _list_tar(tar: _Tar, listed: list[Member]) -> None:
    import tarfile

    room_bytes = MAX_KEPT_BYTES if tar.is_packed else 0
    tar.seek(0)
    with tarfile.open(fileobj=cast(IO[bytes], tar), mode="r:") as listing:
        for info in listing:
            if not info.isfile():
                continue
            listed.append(Member(info.name, info.size, "tar", info.offset_data))
            if info.size <= min(SMALL_MEMBER_BYTES, room_bytes):
                tar.seek(info.offset_data)
                listed[-1] = listed[-1]._replace(content=tar.read(info.size))
                room_bytes -= info.size
        tar.seek(listing.offset)
    # tarfile takes a damaged header for the end, which is a block of zeros.
    if any(tar.read(_TAR_BLOCK_BYTES)):
        raise tarfile.ReadError("a header is unreadable, so the files after it are lost")


def _damage_of_packing(tar: _Tar) -> str | None:
    """Read on to the checksum, which comes after the last member and its padding."""
    try:
        while tar.is_packed and tar.read(BLOCK_BYTES):
            pass
    except EOFError:
        return "truncated"
    except MemoryError:
        raise
    except Exception as error:
        return "trailing_garbage" if "Not a gzipped file" in str(error) else "corrupt_stream"
    return None


_Identity = tuple[str, int, int, int, int]


def _identity(file: str) -> _Identity:
    """With the process, since a forked one would share the position in an open file."""
    status = os.stat(file)
    return file, status.st_size, status.st_mtime_ns, status.st_ctime_ns, os.getpid()


_idle: dict[_Identity, Any] = {}


@atexit.register
def _close_idle() -> None:
    for identity in list(_idle):
        if (archive := _idle.pop(identity, None)) is not None:
            archive.close()


@contextmanager
def _kept_open(file: str, opener: Callable[[str], Any]) -> Iterator[Any]:
    """The last archive stays open, so that a zip's index is read once, and a tar read on."""
    identity = _identity(file)
    with _archive_errors():
        archive = _idle.pop(identity, None) or opener(file)
    try:
        yield archive
    finally:
        _close_idle()
        _idle[identity] = archive


@contextmanager
def open_member(file: str, member: Member) -> Iterator[Read]:
    remaining = member.size_bytes

    def read(size: int) -> bytes:
        nonlocal remaining
        with _archive_errors():
            data: bytes = stream.read(min(size, remaining))
        remaining -= len(data)
        return data

    if member.content is not None:
        stream = io.BytesIO(member.content)
        yield read
    elif member.kind == "zip":
        import zipfile

        with _kept_open(file, zipfile.ZipFile) as archive:
            with _archive_errors():
                stream = archive.open(archive.infolist()[member.position])
            with stream:
                yield read
    else:
        with _kept_open(file, _Tar) as stream:
            stream.seek(member.position)
            yield read


@lru_cache(maxsize=1)
def _file_digest(identity: _Identity) -> bytes:
    with open(identity[0], "rb") as file:
        return hashlib.file_digest(file, "sha256").digest()


def member_digest(file: str, member: Member) -> bytes:
    return _file_digest(_identity(file)) + str(member.position).encode()
