"""What each Python process of the program does when it is stopped. `stop` is the other side.

A process learns of the stop in one of two ways. One that uses PyTorch, or is on another machine,
has a thread that looks for flags: its main thread may be inside a collective, where no signal
handler runs. Any other gets a signal, so that a launcher or a worker needs no extra thread.

Every Python under the program imports this as it starts, so slower imports wait until they are used.
"""

from __future__ import annotations

import _signal  # type: ignore[import-not-found]  # `signal` would import `enum`
import _thread
import itertools
import os
import sys
import time

from . import flags

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Iterator
    from typing import Any

# Python programs have no use for it, and a process without a handler ignores it.
WAKE_SIGNAL = _signal.SIGURG
POLL_S = 0.2


class Responder:
    def __init__(self) -> None:
        self.is_stopping = False
        self._is_installed = False
        self._is_watching = False
        self._is_responding = False
        self._blocks_new_files = False
        self._flushing = _thread.allocate_lock()
        self._parent = 0
        self._inherited: dict[int, int] = {}  # the inode of each descriptor that a fork passed on

    def install(self) -> None:
        self._is_installed = True
        _signal.signal(WAKE_SIGNAL, lambda *_: self._respond())
        os.register_at_fork(before=self._before_fork, after_in_child=self._after_fork)
        _register()
        if not flags.is_supervised():
            self.watch()
        self._respond()  # it may have started too late for the signal

    def watch(self) -> None:
        if self._is_installed and not self._is_watching:
            self._is_watching = True
            # Not with `threading`: a program that joins all its threads would wait for this one.
            _thread.start_new_thread(all, (self._polling(),))
            flags.set_flag(flags.about_this_process(flags.WATCHING))

    def _before_fork(self) -> None:
        self._parent = os.getpid()

    def _after_fork(self) -> None:
        self._is_watching, self._flushing = False, _thread.allocate_lock()
        self._is_responding = False
        self._inherited = _inodes_of_descriptors()
        _register()

    def _polling(self) -> Iterator[object]:
        """Sleeps until the stop, and then follows it, as it is iterated over.

        It is made of built-ins, since a Python loop would be in the trace of --stacks.
        """
        stopping = os.path.join(flags.CONTROL, flags.STOPPING)
        checks = itertools.starmap(os.access, itertools.repeat((stopping, os.F_OK)))
        until_stopping = iter(checks.__next__, True)
        sleeps = map(time.sleep, itertools.repeat(POLL_S))
        return itertools.chain(zip(until_stopping, sleeps), iter(self._follow_stop, None))

    def _follow_stop(self) -> None:
        if not flags.is_supervised():
            stop_this_machine()
        while os.path.isdir(flags.CONTROL):
            self._respond()
            time.sleep(0.02)
        self.flush_and_raise(_signal.SIGKILL)  # tracegraph has given up on this machine

    def _respond(self) -> None:
        """An error must not reach the program, where it would run `finally` blocks."""
        if self._is_responding or not flags.is_set(flags.STOPPING):
            return
        self._is_responding = True
        try:
            self._follow_flags()
        except Exception:
            pass  # the signal came halfway through an import that is needed here, and comes again
        finally:
            self._is_responding = False

    def _follow_flags(self) -> None:
        self.is_stopping = True
        if not self._blocks_new_files and flags.is_set(
            flags.about(flags.NO_NEW_FILES, flags.MACHINE)
        ):
            import warnings

            from . import buffers  # noqa: F401 (now, while the control directory still exists)

            # The tracker removes the semaphores of the killed processes, and would call them leaked.
            warnings.filterwarnings("ignore", "resource_tracker")
            sys.addaudithook(_block_truncation)
            self._blocks_new_files = True
        if flags.is_set(flags.about_this_process(flags.FLUSH)):
            self.flush_and_raise(_signal.SIGSTOP)

    def flush_and_raise(self, number: int) -> None:
        """It does not return. The process signals itself, so that no thread writes any more."""
        from . import buffers

        if self._flushing.acquire(blocking=False):
            try:
                buffers.flush_all(self._descriptors_shared_with_parent())
            finally:
                os.kill(os.getpid(), number)
        buffers.wait_to_be_killed()

    def _descriptors_shared_with_parent(self) -> list[int]:
        if not self._inherited or os.getppid() != self._parent:
            return []  # a daemon has taken over the files of the parent that it left
        current = _inodes_of_descriptors()
        return [number for number, inode in self._inherited.items() if current.get(number) == inode]


def _register() -> None:
    flags.set_flag(flags.about_this_process(flags.HAS_AGENT))
    # After an exec, the process id is the same and the thread is gone.
    flags.clear(flags.about_this_process(flags.WATCHING))


def _inodes_of_descriptors() -> dict[int, int]:
    """Without the standard streams, which a worker prints to as well."""
    folder = "/proc/self/fd" if os.path.isdir("/proc/self/fd") else "/dev/fd"
    inodes = {}
    for descriptor in map(int, os.listdir(folder)):
        try:
            if descriptor > 2:
                inodes[descriptor] = os.fstat(descriptor).st_ino
        except OSError:
            pass  # the one that listed the folder
    return inodes


def _block_truncation(event: str, arguments: tuple[Any, ...]) -> None:
    """A thread that began to rewrite a file now would leave it empty or half written."""
    if event == "open" and arguments[2] & os.O_TRUNC and not isinstance(arguments[0], int):
        from . import buffers

        if not os.fsdecode(arguments[0]).startswith(flags.CONTROL):
            buffers.wait_to_be_killed()


def stop_this_machine() -> None:
    """Where tracegraph cannot do it. The first to ask starts a process that outlives the others."""
    import subprocess

    site = os.path.join(flags.CONTROL, "site-packages")
    source = (
        f"import sys; sys.path.insert(0, {site!r}); from {__package__}.stop import main; main()"
    )
    try:
        open(os.path.join(flags.CONTROL, flags.about(flags.STOP_BEGUN, flags.MACHINE)), "x").close()
        subprocess.Popen(
            [sys.executable, "-S", "-c", source],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.DEVNULL,
            stderr=subprocess.DEVNULL,
            start_new_session=True,
        )
    except OSError:
        pass  # another process was first


RESPONDER = Responder()
