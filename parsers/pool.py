"""Worker processes that are safe to start from anywhere.

`multiprocessing` either forks, which is unsafe beside threads or CUDA, or imports the main
module again, which reruns an unguarded script. These workers are fresh interpreters that
import only what a task needs, and they behave alike on every platform.
"""

import contextlib
import gc
import os
import pickle
import queue
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar, cast

from tracegraph.core.errors import TracegraphError

T = TypeVar("T")

_BOOT = "import sys; sys.path[:] = sys.argv[1:]; from tracegraph.parsers.pool import serve; serve()"
# Workers do no linear algebra, and a BLAS thread pool is slow to start.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_PIPE_BYTES = 1 << 20


class WorkerError(TracegraphError):
    """A worker process died."""


def can_start_workers() -> bool:
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def _start_worker() -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        [sys.executable, "-c", _BOOT, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | _ONE_THREAD,
        start_new_session=True,  # Ctrl-C goes to the parent, which then stops its workers
    )
    if sys.platform == "linux":
        import fcntl

        assert process.stdin is not None and process.stdout is not None
        for pipe in (process.stdin, process.stdout):
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return process


class WorkerPool:
    """Runs picklable calls in `size` processes, which start with the first call."""

    def __init__(self, size: int) -> None:
        self.size = size
        self._processes: list[subprocess.Popen[bytes]] = []
        self._idle: queue.SimpleQueue[subprocess.Popen[bytes]] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(size)

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        for process in self._processes:
            process.kill()
        self._threads.shutdown()
        for process in self._processes:
            with contextlib.suppress(OSError), process:
                pass

    def submit(self, task: Callable[[], T]) -> Future[T]:
        while len(self._processes) < self.size:
            try:
                self._processes.append(_start_worker())
            except OSError as error:
                raise WorkerError(f"cannot start a worker: {error}. Try --jobs 1.") from None
            self._idle.put(self._processes[-1])
        return self._threads.submit(self._run, task)

    def _run(self, task: Callable[[], T]) -> T:
        process = self._idle.get()
        assert process.stdin is not None and process.stdout is not None
        try:
            pickle.dump(task, process.stdin, pickle.HIGHEST_PROTOCOL)
            process.stdin.flush()
            size = int.from_bytes(process.stdout.read(8))
            failed, result = pickle.loads(process.stdout.read(size))
        except (OSError, EOFError, pickle.UnpicklingError):
            raise WorkerError(
                "a worker process died, perhaps for lack of memory. Try a lower --jobs."
            ) from None
        finally:
            self._idle.put(process)
        if failed:
            raise result
        return cast(T, result)


def serve() -> None:
    """A worker's main loop. It ends when the parent closes its pipe or dies."""
    results = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    # Decoded events hold no cycles, and scanning them would take a third of the time.
    gc.disable()
    tasks = os.fdopen(0, "rb")
    while tasks.peek(1):
        try:
            reply = (False, pickle.load(tasks)())
        except Exception as error:
            reply = (True, error)
        data = pickle.dumps(reply, pickle.HIGHEST_PROTOCOL)
        results.write(len(data).to_bytes(8) + data)
        results.flush()
        del reply
        gc.collect(0)
