"""Where a trace's bytes come from: a file, a member of an archive, or standard input."""

import hashlib
import io
import os
import stat
import sys
from collections.abc import Generator, Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass, replace

from tracegraph.core.base.errors import LimitError, ReadError, TracegraphError
from tracegraph.core.base.units import format_bytes
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.parsers.io import archives
from tracegraph.parsers.io.compression import Read, StreamDamageError, as_utf8, unpack
from tracegraph.parsers.io.options import Progress

STDIN = "-"
SIDE_FILE_BYTES = 4 << 20


@dataclass(frozen=True)
class Source:
    path: str  # as the user would write it; for a member, ARCHIVE/MEMBER
    file: str  # on disk, absolute, or STDIN
    size_bytes: int | None = None  # packed; None for a pipe
    member: archives.Member | None = None
    discovered: bool = False  # found in a directory or archive, rather than named
    rest: tuple["Source", ...] = ()  # the further files of a trace that is stored in slices
    side_files: tuple["Source", ...] = ()
    host_index: int | None = None  # its place in a job that has a file per host
    content: bytes | None = None  # of a pipe that was read to its end

    @classmethod
    def of_file(cls, path: str, discovered: bool = False) -> "Source":
        if path == STDIN:
            return cls(path, STDIN)
        try:
            status = os.stat(path)
        except (OSError, ValueError) as error:
            raise read_error(error) from None
        size = status.st_size if stat.S_ISREG(status.st_mode) else None
        return cls(path, os.path.abspath(path), size, discovered=discovered)

    @property
    def name(self) -> str:
        return os.path.basename(self.path)

    @property
    def folder(self) -> str:
        return os.path.dirname(self.path if self.member else self.file)

    @property
    def total_bytes(self) -> int:
        return sum(part.size_bytes or 0 for part in (self, *self.rest))

    @contextmanager
    def open(self) -> Iterator[Read]:
        """The stored bytes, still packed."""
        try:
            if self.content is not None:
                yield io.BytesIO(self.content).read
            elif self.file == STDIN:
                if sys.stdin is None or sys.stdin.isatty():
                    raise ReadError("nothing is piped in. Try: cat trace.json.gz | tracegraph ...")
                yield sys.stdin.buffer.read
            elif self.member is not None:
                with archives.open_member(self.file, self.member) as read:
                    yield read
            else:
                with open(self.file, "rb") as file:
                    yield file.read
        except OSError as error:
            raise read_error(error) from None

    def is_stored_as(self, magic: bytes) -> bool:
        """Whether it is a file of its own that starts so, which another program can then open."""
        if self.file == STDIN or self.member is not None or self.size_bytes is None:
            return False
        with self.open() as read:
            return read(len(magic)) == magic

    def blocks(
        self, diagnostics: Diagnostics, limit: int, progress: Progress | None = None
    ) -> Generator[bytes, None, None]:
        """The unpacked bytes, with text as UTF-8. Damage to the packing becomes a warning."""
        total = 0
        for part in (self, *self.rest):
            for block in as_utf8(part._unpacked(diagnostics, progress)):
                total += len(block)
                if total > limit:
                    raise LimitError(
                        f"it unpacks to more than {format_bytes(limit)}. "
                        "If that is expected, raise the limit with --max-unpacked."
                    )
                yield block

    def _unpacked(self, diagnostics: Diagnostics, progress: Progress | None) -> Iterator[bytes]:
        position, careful_from = 0, None
        if self.member is not None and self.member.damage:
            diagnostics.add(self.member.damage)
        while True:
            try:
                with self.open() as read:
                    for block in unpack(_reporting(read, progress), careful_from):
                        position += len(block)
                        yield block
                return
            except StreamDamageError as damage:
                first_failure = str(damage) == "corrupt_stream" and careful_from is None
                if not first_failure or self.size_bytes is None:
                    diagnostics.add(str(damage), offset=position)
                    return
                careful_from, progress = position, None

    def head(self, size: int) -> bytes:
        """The first unpacked bytes. Not for a pipe, which can be read only once."""
        data = bytearray()
        with closing(replace(self, rest=()).blocks(Diagnostics(), sys.maxsize)) as blocks:
            for block in blocks:
                data += block
                if len(data) >= size:
                    break
        return bytes(data[:size])

    def text(self) -> str:
        """A small side file's content."""
        return self.head(SIDE_FILE_BYTES).decode("utf-8", "replace")

    def digest(self) -> str:
        """A hash of the stored bytes."""
        digest = hashlib.sha256()
        for part in (self, *self.rest):
            if part.member is not None:
                digest.update(archives.member_digest(part.file, part.member))
                continue
            with part.open() as read:
                while block := read(1 << 20):
                    digest.update(block)
        for side in self.side_files:
            digest.update(f"{side.name}\0{side.digest()}".encode("utf-8", "replace"))
        return digest.hexdigest()


def _reporting(read: Read, progress: Progress | None) -> Read:
    def reporting(size: int) -> bytes:
        data = read(size)
        if progress is not None:
            progress(len(data))
        return data

    return reporting


@contextmanager
def errors_of(path: object) -> Iterator[None]:
    """Put the file's path in front of an error's message."""
    try:
        yield
    except TracegraphError as error:
        raise type(error)(f"{path}: {error}") from None


def read_error(error: OSError | ValueError) -> ReadError:
    if isinstance(error, FileNotFoundError):
        return ReadError("no such file. Check the path.")
    if isinstance(error, PermissionError):
        return ReadError("permission denied. Check the file's owner and mode.")
    return ReadError(f"cannot be read: {getattr(error, 'strerror', None) or error}.")
