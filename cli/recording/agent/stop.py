"""End the program's processes on one machine, so that none runs what it would run on exit.

Any signal that can be caught would run a handler, and a process that sees another one die runs
its error handling. So all are frozen with SIGSTOP before any is killed with SIGKILL.
"""

from __future__ import annotations

import contextlib
import glob
import json
import os
import signal
import time
from collections.abc import Callable, Collection

from . import flags, process_table, writes
from .process_table import Process
from .protocol import Status
from .responder import WAKE_SIGNAL

FLUSH_S = 10.0  # for a process to write out its buffers
DRAIN_S = 0.2  # for a process to read what the ones under it have flushed into its pipes
FREEZE_S = 2.0
FINISH_S = 5.0  # for a filter or a cleaner to end by itself
EXIT_S = 30.0  # for a killed process to go: giving back a GPU's memory takes a while
# The longest that `Stop.freeze` is expected to take on another machine.
OTHER_MACHINE_S = 2 * writes.LONGEST_S + 3 * FLUSH_S

_SHELLS = frozenset("sh bash dash ash zsh ksh fish csh tcsh".split())
# These hold the program's output until their input ends, so they are left to finish.
_FILTERS = frozenset("tee cat grep egrep sed awk gawk mawk cut tr gzip pigz bzip2 xz zstd".split())
# These remove the shared memory and semaphores of processes that have died.
_CLEANERS = ("resource_tracker import main", "torch_shm_manager")


def _ends_by_itself(process: Process) -> bool:
    return process.name in _FILTERS or any(name in process.command for name in _CLEANERS)


class Stop:
    """Call `freeze`, and then `kill`."""

    def __init__(
        self,
        control: str,
        other_children: Collection[int] = (),
        is_hurried: Callable[[], bool] = lambda: False,
    ) -> None:
        self._control, self._other_children, self._is_hurried = control, other_children, is_hurried
        self._statuses = [s for s in Status.load_all(control) if s.host == flags.MACHINE]
        self.warnings: list[str] = []

    def freeze(self) -> None:
        self._let_writes_finish()
        # A shell with job control would go on to its next command when a child freezes.
        shells = [process for process in self._processes() if process.name in _SHELLS]
        process_table.send(shells, signal.SIGSTOP)
        self._flush()
        self._wake(list(filter(_ends_by_itself, self._processes())))
        self._signal_until_none_left(
            signal.SIGSTOP,
            lambda: [p for p in self._processes() if not (p.is_frozen or _ends_by_itself(p))],
            FREEZE_S,
        )

    def kill(self) -> None:
        killed = self._processes()
        # Children first: the kernel wakes a frozen process group when its parent dies.
        self._signal_until_none_left(
            signal.SIGKILL,
            lambda: [p for p in self._processes()[::-1] if not _ends_by_itself(p)],
            EXIT_S,
        )
        self.wait(lambda: not self._processes(), FINISH_S)
        if survivors := self._signal_until_none_left(signal.SIGKILL, self._processes, FREEZE_S):
            self.warnings.append(f"could not end {_described(survivors)}.")
        for process in killed:
            # A tensor that was on its way between two processes.
            for path in glob.glob(f"/dev/shm/torch_{process.pid}_*"):
                with contextlib.suppress(OSError):
                    os.remove(path)

    def wait(self, is_done: Callable[[], bool], patience_s: float) -> None:
        deadline_s = time.monotonic() + patience_s
        while not (is_done() or self._is_hurried()) and time.monotonic() < deadline_s:
            time.sleep(0.02)

    def _generations(self) -> list[list[Process]]:
        return process_table.of_program(self._control, self._other_children)

    def _processes(self) -> list[Process]:
        """Parents come before their children."""
        return [process for generation in self._generations() for process in generation]

    def _has_flag(self, name: str, process: Process) -> bool:
        return flags.is_set(flags.about(name, flags.MACHINE, process.pid), self._control)

    def _can_respond(self, process: Process) -> bool:
        """A process that had the agent may have become another program since."""
        has_agent = self._has_flag(flags.HAS_AGENT, process)
        return has_agent and process_table.catches(process.pid, WAKE_SIGNAL)

    def _wake(self, processes: list[Process]) -> None:
        asleep = [p for p in processes if not self._has_flag(flags.WATCHING, p)]
        process_table.send(filter(self._can_respond, asleep), WAKE_SIGNAL)

    def _let_writes_finish(self) -> None:
        """At first new files may be begun too, since a checkpoint can have several."""
        self._wait_for_writes()
        flags.set_flag(flags.about(flags.NO_NEW_FILES, flags.MACHINE), self._control)
        self._wake(self._processes())
        for path in self._wait_for_writes():
            self.warnings.append(f"{path} was still being written, and may be incomplete.")

    def _wait_for_writes(self) -> list[str]:
        return writes.wait_until_finished(
            lambda: [process.pid for process in self._processes() if not _ends_by_itself(process)],
            {path for status in self._statuses for path in status.open_at_first_step},
            self._is_hurried,
        )

    def _flush(self) -> None:
        """The ranks first, and then upwards, which is the way that output is passed on."""
        asked: set[int] = set()
        ranks = {status.pid for status in self._statuses if status.steps_seen}
        waves = [[p for p in self._processes() if p.pid in ranks], *self._generations()[::-1]]
        for wave in waves:
            wave = [p for p in wave if p.pid not in asked and not _ends_by_itself(p)]
            if wave := list(filter(self._can_respond, wave)):
                if asked:
                    self.wait(lambda: False, DRAIN_S)
                asked.update(process.pid for process in wave)
                self._flush_wave(wave)

    def _flush_wave(self, wave: list[Process]) -> None:
        """Each freezes itself when it has flushed."""
        for process in wave:
            flags.set_flag(flags.about(flags.FLUSH, flags.MACHINE, process.pid), self._control)
        pids = {process.pid for process in wave}

        def unflushed() -> list[Process]:
            return [p for p in self._processes() if p.pid in pids and not p.is_frozen]

        def wake_the_rest() -> bool:
            """A process that was busy importing a module may have missed the signal before."""
            rest = unflushed()
            self._wake(rest)
            return not rest

        self.wait(wake_the_rest, FLUSH_S)
        if late := unflushed():
            self.warnings.append(
                f"{_described(late)} did not flush, so buffered output may be lost."
            )

    def _signal_until_none_left(
        self, number: int, list_targets: Callable[[], list[Process]], patience_s: float
    ) -> list[Process]:
        """A process may start another between being listed and being signalled."""
        deadline_s = time.monotonic() + patience_s
        while (targets := list_targets()) and time.monotonic() < deadline_s:
            process_table.send(targets, number)
            time.sleep(0.005)
        return targets


def _described(processes: list[Process]) -> str:
    return ", ".join(f"process {process.pid} ({process.name})" for process in processes)


def _report_path(control: str, machine: str) -> str:
    return os.path.join(control, f"{machine}.warnings")


def warnings_from(machine: str, control: str) -> list[str]:
    try:
        with open(_report_path(control, machine)) as file:
            return list(json.load(file))
    except (OSError, ValueError):
        return []


def main() -> None:
    """Stop a machine on which tracegraph does not run, in step with the other machines."""
    stop = Stop(flags.CONTROL)
    try:
        stop.freeze()
        with open(_report_path(flags.CONTROL, flags.MACHINE), "w") as file:
            json.dump(stop.warnings, file)
        flags.set_flag(flags.about(flags.FROZEN, flags.MACHINE))
        stop.wait(
            lambda: flags.is_set(flags.ALL_FROZEN) or not os.path.isdir(flags.CONTROL),
            OTHER_MACHINE_S,
        )
    finally:
        flags.set_flag(flags.about(flags.KILLING, flags.MACHINE))
        stop.kill()
        flags.set_flag(flags.about(flags.KILLED, flags.MACHINE))
