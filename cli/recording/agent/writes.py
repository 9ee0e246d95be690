"""Tell whether a process is halfway through writing a file. It needs /proc, so Linux."""

from __future__ import annotations

import contextlib
import os
import stat
import time
from collections.abc import Callable, Collection, Iterable

# A file that is open and has not changed for this long is taken for a log, and not waited for.
IDLE_S = 5.0
# The same, for a file that was open at the first step already, and so is most likely a log.
LONG_OPEN_IDLE_S = 0.5
# How long one wait lasts. It starts anew whenever PROGRESS_BYTES are written, up to LONGEST_S.
PATIENCE_S = 5.0
PROGRESS_BYTES = 1 << 20
LONGEST_S = 60.0


def files_being_rewritten(pid: int) -> dict[str, os.stat_result]:
    """Its regular files that are open to write. Appending to one spoils nothing, so those aside."""
    files = {}
    with contextlib.suppress(OSError):
        for descriptor in set(os.listdir(f"/proc/{pid}/fd")) - {"0", "1", "2"}:
            with contextlib.suppress(OSError, IndexError):
                with open(f"/proc/{pid}/fdinfo/{descriptor}") as info:
                    mode = int(info.read().partition("flags:")[2].split()[0], 8)
                link = f"/proc/{pid}/fd/{descriptor}"
                if mode & (os.O_WRONLY | os.O_RDWR) and not mode & os.O_APPEND:
                    path, facts = os.readlink(link), os.stat(link)
                    is_on_disk = facts.st_nlink and not path.startswith("/dev/shm/")
                    if stat.S_ISREG(facts.st_mode) and is_on_disk:
                        files[path] = facts
    return files


def _sizes_of_unfinished(pids: Iterable[int], long_open: Collection[str]) -> dict[str, int]:
    return {
        path: facts.st_size
        for pid in pids
        for path, facts in files_being_rewritten(pid).items()
        if time.time() - facts.st_mtime < (LONG_OPEN_IDLE_S if path in long_open else IDLE_S)
    }


def wait_until_finished(
    list_pids: Callable[[], Iterable[int]],
    long_open: Collection[str],
    is_hurried: Callable[[], bool],
) -> list[str]:
    """Returns the files that were still being written when the wait was given up."""
    began_s = progressed_s = time.monotonic()
    counted_bytes: dict[str, int] = {}
    while sizes := _sizes_of_unfinished(list_pids(), long_open):
        now_s = time.monotonic()
        for path, size in sizes.items():
            if size - counted_bytes.get(path, 0) >= PROGRESS_BYTES:
                counted_bytes[path], progressed_s = size, now_s
        if now_s - progressed_s > PATIENCE_S or now_s - began_s > LONGEST_S or is_hurried():
            break
        time.sleep(0.05)
    return sorted(sizes)
