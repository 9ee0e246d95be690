"""What a killed program cannot put right itself: its orphans, and the terminal."""

import contextlib
import ctypes
import os
import sys
from collections.abc import Callable, Iterator

from tracegraph.cli.recording.agent import process_table

_PR_SET_CHILD_SUBREAPER = 36
_SHOW_CURSOR_AND_RESET_COLOURS = b"\x1b[?25h\x1b[0m"


def children() -> set[int]:
    """Those that tracegraph has before it starts the program, such as a shell's `>(tee log)`."""
    return {process.pid for process in process_table.running() if process.parent == os.getpid()}


@contextlib.contextmanager
def orphans_adopted() -> Iterator[None]:
    """On Linux, a process whose parent ends becomes tracegraph's child, where it can be found."""
    prctl = getattr(ctypes.CDLL(None), "prctl", lambda *_: None)
    prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    try:
        yield
    finally:
        prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(0))


def reap_orphans(command_pid: int) -> None:
    """An adopted process that has ended looks alive to the program until it is waited for."""
    if sys.platform == "linux":
        with contextlib.suppress(ChildProcessError):
            while ended := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if ended.si_pid == command_pid:
                    return  # its exit code is for Popen to collect
                os.waitpid(ended.si_pid, 0)


def is_in_foreground() -> bool:
    """If so, the terminal sends Ctrl-C to the program as well."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


def save_terminal() -> Callable[[], None]:
    """Returns what restores it. A progress bar hides the cursor, and a prompt turns echo off."""
    import termios  # Windows has none, and must get as far as record's own error

    modes = None
    with contextlib.suppress(OSError, termios.error), open("/dev/tty", "rb") as terminal:
        modes = termios.tcgetattr(terminal) if is_in_foreground() else None

    def restore() -> None:
        if modes is not None and is_in_foreground():
            with contextlib.suppress(OSError, termios.error), open("/dev/tty", "wb") as terminal:
                termios.tcsetattr(terminal, termios.TCSANOW, modes)
                if sys.stdout.isatty() or sys.stderr.isatty():
                    terminal.write(_SHOW_CURSOR_AND_RESET_COLOURS)

    return restore
