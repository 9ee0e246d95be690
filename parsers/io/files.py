"""Write a file whole or not at all."""

import contextlib
import os
import re
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

_DESCRIPTOR = re.compile(r"(/dev|/proc/[0-9]+(/task/[0-9]+)?)/fd/[0-9]{1,9}")
_MAX_LINKS = 40  # as many as Linux follows


def descriptor_link(path: Path) -> Path | None:
    """The entry of /dev/fd or /proc/PID/fd that `path` leads to, as /dev/stdout does."""
    # One link at a time, since `realpath` would go on to the file behind the descriptor.
    for _ in range(_MAX_LINKS):
        path = Path(os.path.realpath(path.parent), path.name)
        if _DESCRIPTOR.fullmatch(str(path)):
            return path
        if not path.is_symlink():
            break
        path = path.parent / path.readlink()
    return None


def _open_descriptor(link: Path) -> BinaryIO:
    if not (link.is_relative_to("/dev") or link.is_relative_to(os.path.realpath("/proc/self"))):
        return open(link, "ab")  # another process's
    # What Python has printed so far may be on its way to the same place.
    for stream in filter(None, (sys.stdout, sys.stderr)):
        with contextlib.suppress(OSError, ValueError):
            stream.flush()
    # Opening it by name would empty the file, and lose the position that the shell shares with us.
    return open(int(link.name), "wb", closefd=False)


@contextlib.contextmanager
def atomic_file(path: Path) -> Iterator[BinaryIO]:
    """A file that takes the place of `path` only if the block ends without an error.

    An open descriptor, a device or a pipe is written to where it stands, and never replaced.
    """
    link = descriptor_link(path)
    if link or (path.exists() and not path.is_file()):
        with _open_descriptor(link) if link else open(path, "wb") as file:
            yield file
        return
    path = Path(os.path.realpath(path))
    temporary = path.with_name(f".{path.name[-100:]}.{os.urandom(6).hex()}.tmp")
    try:
        with open(temporary, "xb") as file:
            yield file
        with contextlib.suppress(FileNotFoundError):
            os.chmod(temporary, path.stat().st_mode)
        os.replace(temporary, path)
    finally:
        temporary.unlink(missing_ok=True)
