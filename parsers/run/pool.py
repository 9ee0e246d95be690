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
import signal
import subprocess
import sys
import threading
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Any, NoReturn, TypeVar, cast

from tracegraph.core.base.errors import TracegraphError

T = TypeVar("T")

_BOOT = (
    "import sys; sys.path[:] = sys.argv[1:]; from tracegraph.parsers.run.pool import serve; serve()"
)
# Workers do no linear algebra, and a BLAS thread pool is slow to start.
_ONE_THREAD = {"OPENBLAS_NUM_THREADS": "1", "OMP_NUM_THREADS": "1"}
_PIPE_BYTES = 1 << 20
# How long a worker that is stopped in the middle of a task has to remove its unfinished files.
_CLEAN_UP_SECONDS = 1


class WorkerError(TracegraphError):
    """A worker process died."""


def can_start_workers() -> bool:
    return bool(sys.executable) and not getattr(sys, "frozen", False)


def _start_worker(scratch: str | None) -> "subprocess.Popen[bytes]":
    process = subprocess.Popen(
        [sys.executable, "-c", _BOOT, *map(str, sys.path)],
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
        env=os.environ | _ONE_THREAD | ({"TMPDIR": scratch} if scratch else {}),
        start_new_session=True,  # Ctrl-C goes to the parent, which then stops its workers
    )
    if sys.platform == "linux":
        import fcntl

        assert process.stdin is not None and process.stdout is not None
        for pipe in (process.stdin, process.stdout):
            with contextlib.suppress(OSError):
                fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)
    return process


class _Worker:
    """One process. A second caller can write its task while the first still awaits its result."""

    def __init__(self, scratch: str | None) -> None:
        self.process = _start_worker(scratch)
        self._writing, self._reading = threading.Lock(), threading.Lock()

    def call(self, task: object) -> tuple[bool, Any]:
        tasks, results = self.process.stdin, self.process.stdout
        assert tasks is not None and results is not None
        with self._writing:
            pickle.dump(task, tasks, pickle.HIGHEST_PROTOCOL)
            tasks.flush()
            self._reading.acquire()  # before the next task is written, to keep results in order
        try:
            reply: tuple[bool, Any] = pickle.loads(results.read(int.from_bytes(results.read(8))))
            return reply
        finally:
            self._reading.release()


class WorkerPool:
    """Runs picklable calls in `size` processes, which start with the first call.

    Each is given `depth` calls at a time. Two keep it busy while this process is busy as well.
    """

    def __init__(self, size: int, depth: int = 1) -> None:
        self.size, self.depth = size, depth
        self._workers: list[_Worker] = []
        self._free: queue.SimpleQueue[_Worker] = queue.SimpleQueue()
        self._threads = ThreadPoolExecutor(size * depth)
        self._scratch: str | None = None  # the workers' TMPDIR, which outlives a killed one

    def __enter__(self) -> "WorkerPool":
        return self

    def __exit__(self, error_type: object, *_: object) -> None:
        self._threads.shutdown(wait=False, cancel_futures=True)
        if error_type is not None:
            self._interrupt_workers()
        for worker in self._workers:
            worker.process.kill()
        self._threads.shutdown()
        for worker in self._workers:
            with contextlib.suppress(OSError), worker.process:
                pass
        if self._scratch:
            import shutil

            shutil.rmtree(self._scratch, ignore_errors=True)

    def _interrupt_workers(self) -> None:
        deadline = time.monotonic() + _CLEAN_UP_SECONDS
        for worker in self._workers:
            worker.process.terminate()
        for worker in self._workers:
            with contextlib.suppress(subprocess.TimeoutExpired):
                worker.process.wait(max(deadline - time.monotonic(), 0))

    def submit(self, task: Callable[[], T]) -> Future[T]:
        if not self._workers:
            import tempfile

            with contextlib.suppress(OSError):  # only a packed database needs it
                self._scratch = self._scratch or tempfile.mkdtemp(prefix="tracegraph-")
            try:
                self._workers.extend(_Worker(self._scratch) for _ in range(self.size))
            except OSError as error:
                raise WorkerError(f"cannot start a worker: {error}. Try --jobs 1.") from None
            for worker in self._workers * self.depth:
                self._free.put(worker)
        return self._threads.submit(self._run, task)

    def _run(self, task: Callable[[], T]) -> T:
        worker = self._free.get()
        try:
            failed, result = worker.call(task)
        except (OSError, EOFError, pickle.UnpicklingError):
            raise WorkerError(
                "a worker process died, perhaps for lack of memory. Try a lower --jobs."
            ) from None
        finally:
            self._free.put(worker)
        if failed:
            raise result
        return cast(T, result)


def _unwind(*_: object) -> NoReturn:
    signal.signal(signal.SIGTERM, signal.SIG_IGN)
    raise SystemExit(1)


def serve() -> None:
    """A worker's main loop. It ends when the parent closes its pipe or dies."""
    signal.signal(signal.SIGTERM, _unwind)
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
