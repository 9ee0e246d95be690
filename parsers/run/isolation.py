"""Read untrusted pickles in a worker process whose memory and processor time are capped."""

import contextlib
import os
import signal
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from functools import partial

from tracegraph.core.base.errors import LimitError, ReadError, TracegraphError
from tracegraph.core.base.units import format_bytes
from tracegraph.parsers.io.sources import Source
from tracegraph.parsers.run.pool import WorkerError, WorkerPool, can_start_workers
from tracegraph.parsers.run.reading import rank_in_name
from tracegraph.parsers.run.results import Entry, R, Results
from tracegraph.parsers.sidecars import pickles

# Real files take 6 to 15 times their size in memory, and a second for each 30 MB.
BASE_BYTES, BYTES_PER_BYTE = 128 << 20, 40
BASE_SECONDS, BYTES_PER_SECOND = 2, 2 << 20
MACHINE_SHARE = 0.75
TASK_FILES, TASK_BYTES = 32, 8 << 20

_HOSTILE = "It is damaged, or made to exhaust its reader."


class _Allowance:
    """Caps on this process, which rise with each byte that it reads. Past the time, it dies."""

    def __init__(self) -> None:
        self._bytes = BASE_BYTES + self._address_space()
        self._seconds = float(BASE_SECONDS)

    @staticmethod
    def _address_space() -> int:
        try:
            with open("/proc/self/statm") as file:
                return int(file.read().split()[0]) * os.sysconf("SC_PAGE_SIZE")
        except OSError:
            return sys.maxsize  # unknown, so the memory stays uncapped

    def extend(self, read_bytes: int) -> None:
        if sys.platform != "win32":
            left = self._seconds or signal.getitimer(signal.ITIMER_PROF)[0]
            signal.setitimer(signal.ITIMER_PROF, left + read_bytes / BYTES_PER_SECOND)
            self._seconds = 0
            if self._bytes < sys.maxsize:
                self._bytes += BYTES_PER_BYTE * read_bytes
                machine = os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGE_SIZE")
                _cap_memory(min(self._bytes, int(MACHINE_SHARE * machine)))

    def lift(self) -> None:
        if sys.platform != "win32":
            signal.setitimer(signal.ITIMER_PROF, 0)
            _cap_memory(None)


def _cap_memory(size_bytes: int | None) -> None:
    if sys.platform != "win32":
        import resource

        hard = resource.getrlimit(resource.RLIMIT_AS)[1]
        with contextlib.suppress(ValueError, OSError):  # then a lower cap is in force already
            resource.setrlimit(resource.RLIMIT_AS, (size_bytes or hard, hard))
        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _read(source: Source, reader: Callable[[pickles.Input], R], limit: int) -> Results[R]:
    allowance = _Allowance()
    try:
        allowance.extend(0)
        file = pickles.Input(source, limit, allowance.extend)
        result = reader(file)
    except MemoryError:
        why = (
            f"it takes more than {BYTES_PER_BYTE} times its size in memory, or more than there is."
        )
        return Results(failed=[(source.path, f"{why} {_HOSTILE}")])
    except TracegraphError as error:
        return Results.of_error(source, error)
    finally:
        allowance.lift()
    return Results(
        [Entry(source.path, rank_in_name(source.path), file.diagnostics.warnings(), result)]
    )


def _read_all(
    sources: Sequence[Source], reader: Callable[[pickles.Input], R], limit: int
) -> list[Results[R]]:
    """The results of one task. This runs in the worker."""
    return [_read(source, reader, limit) for source in sources]


def _portable(source: Source) -> Source:
    """The source, with a pipe's content in it: a worker cannot read this process's pipe."""
    if source.size_bytes is not None:
        return source
    content = bytearray()
    with source.open() as read:
        while block := read(1 << 20):
            content += block
            if len(content) > pickles.MAX_BYTES:
                raise LimitError(
                    f"{source.path}: it is larger than {format_bytes(pickles.MAX_BYTES)}."
                )
    return Source(source.path, source.file, len(content), content=bytes(content))


def _tasks(sources: Sequence[Source]) -> Iterator[list[Source]]:
    """The sources in groups, so that small files go to the worker together."""
    task: list[Source] = []
    for source in map(_portable, sources):
        if len(task) == TASK_FILES or sum(each.total_bytes for each in task) >= TASK_BYTES:
            yield task
            task = []
        task.append(source)
    if task:
        yield task


def read_each(
    sources: Sequence[Source], reader: Callable[[pickles.Input], R], limit: int
) -> Iterator[Results[R]]:
    """For each source, its entry or its error. `reader` must be picklable."""
    if not can_start_workers():
        raise ReadError("pickles are read in a worker process, which cannot be started here.")
    todo = deque(_tasks(sources))
    while todo:
        with WorkerPool(1) as pool, contextlib.suppress(WorkerError):
            while todo:
                yield from pool.submit(partial(_read_all, todo[0], reader, limit)).result()
                todo.popleft()
            return
        # The worker died. Of several files, find the one that it died of.
        lost = todo.popleft()
        if len(lost) > 1:
            todo.extendleft([source] for source in reversed(lost))
        else:
            why = f"its reader ran past its time limit, crashed or did not start. {_HOSTILE}"
            yield Results(failed=[(lost[0].path, why)])
