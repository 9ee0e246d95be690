"""The thread that started the profiler. Stopping it from any other crashes the process."""

from __future__ import annotations

import os
import threading
from collections.abc import Callable

# How long another thread waits for this one to reach the end of a step.
PATIENCE_S = 5.0


class _EndOfThread:
    """Python drops a thread's local data on that thread, just before a `join` returns."""

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._on_end = on_end
        self._owner = (os.getpid(), threading.get_ident())

    def __del__(
        self,
        getpid: Callable[[], int] = os.getpid,
        get_ident: Callable[[], int] = threading.get_ident,
    ) -> None:
        # It is also dropped in a forked child, and at exit, when this module's names may be gone.
        if self._owner == (getpid(), get_ident()):
            self._on_end()


class ProfilerThread:
    """Create it on the thread. `on_end` is called there if the thread ends before the process."""

    _local = threading.local()

    def __init__(self, on_end: Callable[[], None]) -> None:
        self._ident = threading.get_ident()
        self._requests: list[Callable[[], None]] = []
        self._request_taken = threading.Event()
        if self._ident != threading.main_thread().ident and not hasattr(self._local, "end"):
            self._local.end = _EndOfThread(on_end)

    @property
    def is_current(self) -> bool:
        return threading.get_ident() == self._ident

    def ask(self, action: Callable[[], None]) -> None:
        """Have the thread run `action` in `serve`. Returns when it has begun, or after a while."""
        self._request_taken.clear()
        self._requests.append(action)
        self._request_taken.wait(PATIENCE_S)

    def withdraw(self, action: Callable[[], None]) -> bool:
        """Whether `action` had not been run."""
        is_waiting = action in self._requests
        if is_waiting:
            self._requests.remove(action)
        return is_waiting

    def serve(self) -> None:
        while self.is_current and self._requests:
            self._request_taken.set()
            self._requests.pop(0)()
