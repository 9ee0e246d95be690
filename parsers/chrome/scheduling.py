"""Who decodes batches beside the thread that unpacks the file: nobody, threads or processes."""

from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from functools import partial
from typing import TypeVar

from tracegraph.parsers.build.reader import Pool
from tracegraph.parsers.chrome.backends import Backend
from tracegraph.parsers.chrome.decoding import Decoded, TextBatch

T = TypeVar("T")

# Starting workers costs about as much as decoding this much text in Python.
PARALLEL_FROM_BYTES = 24 << 20
# Threads start at once, but below this there is too little to share.
THREADS_FROM_BYTES = 1 << 20
# Unpacking takes about as long as scanning, so more threads than this would only wait.
MAX_THREADS = 3
# Python is many times slower than the scanner, and holds the interpreter lock. Where it has to
# decode this share of the text, processes do better than threads.
PYTHON_SHARE = 0.25


class _Threads:
    def __init__(self, size: int) -> None:
        self.size, self.executor = size, ThreadPoolExecutor(size)

    def submit(self, task: Callable[[], T]) -> Future[T]:
        try:
            return self.executor.submit(task)
        except RuntimeError:  # no thread can start, so the reader will take the task over
            self.executor.shutdown(wait=False)
            return Future()


class Scheduler:
    """`processes` is None for a single job. Threads take their place where the backend allows."""

    def __init__(self, backend: Backend, processes: Pool | None, expected_bytes: int) -> None:
        self._backend, self._processes, self._expected_bytes = backend, processes, expected_bytes
        self._threads: _Threads | None = None
        if processes and backend.runs_in_threads:
            self._threads = _Threads(min(processes.size, MAX_THREADS))
        self._warm_up: Future[Decoded] | None = None
        self._used_bytes = self._python_bytes = 0

    def __enter__(self) -> "Scheduler":
        return self

    def __exit__(self, *_: object) -> None:
        if self._threads:
            self._threads.executor.shutdown(cancel_futures=True)

    def record(self, decoded: Decoded) -> None:
        self._used_bytes += decoded.used_bytes
        self._python_bytes += decoded.python_bytes

    def pool(self, offset: int) -> Pool | None:
        """Who should get the batch that ends at this byte of the file."""
        needs_python = self._python_bytes > PYTHON_SHARE * max(self._used_bytes, THREADS_FROM_BYTES)
        if self._threads is None or needs_python:
            return self._ready_processes(offset)
        return self._threads if offset >= THREADS_FROM_BYTES else None

    def _ready_processes(self, offset: int) -> Pool | None:
        """Workers start for a large file. This process decodes alone until they are up."""
        if not self._processes or max(self._expected_bytes, offset) < PARALLEL_FROM_BYTES:
            return None
        if self._warm_up is None:
            nothing = TextBatch(b"", 0, lines=False, final=False)
            self._warm_up = self._processes.submit(partial(self._backend.decode, nothing))
        if not self._warm_up.done():
            return None
        self._warm_up.result()  # raises if the worker died
        return self._processes
