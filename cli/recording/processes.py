"""Find and end the processes under the program, and no others."""

import contextlib
import os
import signal
import subprocess
import time
from collections.abc import Collection, Iterable
from pathlib import Path

# How long a process has to answer SIGTERM before it is killed.
GRACE_S = 30.0


def parents() -> dict[int, int]:
    """The parent of every running process. Slim containers have no `ps`, and macOS no /proc."""
    if not Path("/proc/self/stat").exists():
        return _parents_from_ps()
    parent_of = {}
    for name in filter(str.isdecimal, os.listdir("/proc")):
        with contextlib.suppress(OSError, ValueError):
            stat = Path("/proc", name, "stat").read_bytes()
            state, parent = stat.rpartition(b")")[2].split()[:2]
            if state != b"Z":
                parent_of[int(name)] = int(parent)
    return parent_of


def _parents_from_ps() -> dict[int, int]:
    command = ["ps", "-A", "-o", "pid=", "-o", "ppid=", "-o", "state="]
    lines = subprocess.run(command, capture_output=True, text=True).stdout.splitlines()
    rows = (line.split() for line in lines)
    return {int(pid): int(parent) for pid, parent, state in rows if state[0] != "Z"}


def descendants(roots: Iterable[int], parent_of: dict[int, int]) -> list[int]:
    """Parents come before their children."""
    found: list[int] = []
    level = set(roots)
    while level := {pid for pid, parent in parent_of.items() if parent in level} - set(found):
        found += sorted(level)
    return found


def send(pids: Iterable[int], number: int) -> None:
    for pid in pids:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(pid, number)


class Shutdown:
    """Ends a process and all below it. Call `advance` until it returns True.

    What `ranks` started, such as DataLoader workers, is left until the ranks have gone: a rank that
    is shutting down in its own way would otherwise crash on its dead workers.
    """

    def __init__(self, root: int, ranks: Collection[int]) -> None:
        parent_of = parents()
        tree = [root, *descendants([root], parent_of)]
        helpers = set(descendants(set(ranks) & set(tree), parent_of)) - set(ranks)
        self._waves = [[p for p in tree if p not in helpers], [p for p in tree if p in helpers]]
        self.had_to_kill = False
        self._begin_wave()

    def _begin_wave(self) -> None:
        send(self._waves[0], signal.SIGTERM)
        self._deadline_s = time.monotonic() + GRACE_S

    def kill(self) -> None:
        self.had_to_kill = True
        send((pid for wave in self._waves for pid in wave), signal.SIGKILL)
        self._waves = []

    def advance(self) -> bool:
        running = parents()
        self._waves = [[pid for pid in wave if pid in running] for wave in self._waves]
        if self._waves and not self._waves[0]:
            del self._waves[0]
            if self._waves:
                self._begin_wave()
        elif self._waves and time.monotonic() > self._deadline_s:
            self.kill()
        return not any(self._waves)
