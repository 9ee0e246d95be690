"""Find the processes of the program on this machine, and no others."""

from __future__ import annotations

import contextlib
import os
import subprocess
from collections.abc import Collection, Iterable
from dataclasses import dataclass


@dataclass(frozen=True)
class Process:
    pid: int
    parent: int
    is_frozen: bool
    command: str
    python_path: str

    @property
    def name(self) -> str:
        return os.path.basename(self.command.partition(" ")[0])


def running() -> list[Process]:
    """Slim containers have no `ps`, and macOS no /proc."""
    return _from_proc() if os.path.exists("/proc/self/stat") else _from_ps()


def _read(pid: int, name: str) -> str:
    """Empty for a process that has ended, or is another user's."""
    try:
        with open(f"/proc/{pid}/{name}", "rb") as file:
            return os.fsdecode(file.read())
    except OSError:
        return ""


def _from_proc() -> list[Process]:
    processes = []
    for pid in map(int, filter(str.isdecimal, os.listdir("/proc"))):
        fields = _read(pid, "stat").rpartition(")")[2].split()
        if fields and fields[0] not in "ZX":
            python_path = f"\0{_read(pid, 'environ')}".partition("\0PYTHONPATH=")[2]
            processes.append(
                Process(
                    pid=pid,
                    parent=int(fields[1]),
                    is_frozen=fields[0] in "Tt",
                    command=_read(pid, "cmdline").replace("\0", " "),
                    python_path=python_path.partition("\0")[0],
                )
            )
    return processes


def _from_ps() -> list[Process]:
    """`e` puts the environment after the command."""
    arguments = ["ps", "axeww", "-o", "pid=", "-o", "ppid=", "-o", "state=", "-o", "command="]
    with subprocess.Popen(arguments, stdout=subprocess.PIPE) as ps:
        rows = [os.fsdecode(line).split(None, 3) for line in ps.communicate()[0].splitlines()]
    return [
        Process(
            pid=int(pid),
            parent=int(parent),
            is_frozen=state[0] in "Tt",
            command=command,
            python_path=command.partition(" PYTHONPATH=")[2],
        )
        for pid, parent, state, command in (row for row in rows if len(row) == 4)
        if state[0] != "Z" and int(pid) != ps.pid
    ]


def generations(roots: Collection[int], processes: list[Process]) -> list[list[Process]]:
    """The processes at and under `roots`, in lists of which each holds the children of the last."""
    members, new = set(), set(roots)
    while new:
        members |= new
        new = {process.pid for process in processes if process.parent in new} - members
    levels = []
    level = [p for p in processes if p.pid in members and p.parent not in members]
    while level:
        levels.append(level)
        parents = {process.pid for process in level}
        level = [process for process in processes if process.parent in parents]
    return levels


def of_program(control: str, other_children: Collection[int] = ()) -> list[list[Process]]:
    """The program's `generations`: this process's children, and all with the agent on their path.

    The path finds a process that has left its parent, or that a launcher's daemon has started.
    """
    myself = os.getpid()
    processes = [process for process in running() if process.pid != myself]
    # Only the name, which is random, since another machine may mount the directory elsewhere.
    marker = f"{os.path.basename(control)}/site-packages"
    roots = [
        process.pid
        for process in processes
        if marker in process.python_path
        or (process.parent == myself and process.pid not in other_children)
    ]
    return generations(roots, processes)


def catches(pid: int, number: int) -> bool:
    """Whether it has a handler for a signal. True where the system does not say."""
    mask = _read(pid, "status").partition("SigCgt:")[2].split()
    return not mask or bool(int(mask[0], 16) >> (number - 1) & 1)


def exists(pid: int) -> bool:
    try:
        os.kill(pid, 0)
    except OSError as error:
        return not isinstance(error, ProcessLookupError)
    return _read(pid, "stat").rpartition(")")[2].split()[:1] != ["Z"]


def send(processes: Iterable[Process], number: int) -> None:
    for process in processes:
        with contextlib.suppress(ProcessLookupError, PermissionError):
            os.kill(process.pid, number)
