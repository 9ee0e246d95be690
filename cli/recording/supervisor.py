"""Run the program once with the agent in it, pass signals on, and stop it when all is written."""

import contextlib
import os
import shlex
import shutil
import signal
import socket
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path

from tracegraph.cli.recording import processes, readiness
from tracegraph.cli.recording.agent import flags, protocol
from tracegraph.cli.recording.agent.protocol import Settings, Status
from tracegraph.cli.streams import say
from tracegraph.core.base.errors import UsageError

POLL_S = 0.05
PAUSE_S = 5.0
CONTROL_PREFIX = ".tracegraph-"
_PASSED_ON = ("SIGINT", "SIGTERM", "SIGHUP", "SIGQUIT", "SIGUSR1", "SIGUSR2")


@dataclass(frozen=True, kw_only=True)
class Outcome:
    statuses: list[Status]
    flags: frozenset[str]  # the files in the control directory
    exit_code: int  # negative for a signal
    stopped: bool  # by tracegraph, because the recording was over
    interrupted: bool  # by Ctrl-C or SIGTERM


def check_command(command: Sequence[str]) -> None:
    """Refuse a typo before an earlier recording is overwritten."""
    if os.name != "posix":
        raise UsageError("record needs Linux or macOS. On Windows, run it under WSL.")
    if shutil.which(command[0]) is None:
        is_script = command[0].endswith(".py")
        hint = f"Try: -- python {shlex.join(command)}" if is_script else "Check its name and PATH."
        raise UsageError(f"{command[0]}: is no program that can be run. {hint}")


def run(command: Sequence[str], settings: Settings) -> Outcome:
    # In the output directory, which a launcher's other machines must be able to reach anyway.
    with tempfile.TemporaryDirectory(
        prefix=CONTROL_PREFIX, dir=settings.directory, ignore_cleanup_errors=True
    ) as control:
        settings.save(control)
        environment = _environment_with_agent(Path(control))
        with _signals_collected() as signals:
            supervisor = _Supervisor(_start(command, environment), control, settings, signals)
            supervisor.wait()
        return Outcome(
            statuses=Status.load_all(control),
            flags=frozenset(os.listdir(control)),
            exit_code=supervisor.child.returncode,
            stopped=supervisor.stopped,
            interrupted=supervisor.interrupts > 0,
        )


def _environment_with_agent(control: Path) -> dict[str, str]:
    """Only the agent goes on the path: tracegraph's own packages would shadow the program's."""
    here, site = Path(__file__).parent, control / "site-packages"
    agent = site / "_tracegraph_agent"
    agent.mkdir(parents=True)
    for source in (here / "agent").glob("*.py"):
        shutil.copyfile(source, agent / source.name)
    shutil.copyfile(here / "bootstrap.py", site / "sitecustomize.py")
    paths = filter(None, [str(site), os.environ.get("PYTHONPATH")])
    return os.environ | {"PYTHONPATH": os.pathsep.join(paths)}


def _start(command: Sequence[str], environment: dict[str, str]) -> subprocess.Popen[bytes]:
    """It shares our terminal, process group and inherited files, so prompts and Ctrl-Z work."""
    try:
        return subprocess.Popen(command, env=environment, close_fds=False)
    except OSError as error:
        raise UsageError(f"{command[0]}: cannot be run: {error.strerror}.") from None


@contextlib.contextmanager
def _signals_collected() -> Iterator[list[int]]:
    received: list[int] = []
    handlers = {
        number: signal.signal(number, lambda number, _: received.append(number))
        for number in (getattr(signal, name) for name in _PASSED_ON)
        if signal.getsignal(number) != signal.SIG_IGN  # as under nohup, which the program inherits
    }
    try:
        yield received
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)


def _is_in_foreground() -> bool:
    """If so, the terminal sends Ctrl-C to the program as well."""
    try:
        with open("/dev/tty", "rb", buffering=0) as terminal:
            return os.tcgetpgrp(terminal.fileno()) == os.getpgrp()
    except OSError:
        return False


class _Supervisor:
    def __init__(
        self, child: subprocess.Popen[bytes], control: str, settings: Settings, signals: list[int]
    ) -> None:
        self.child, self._control, self._settings, self._signals = child, control, settings, signals
        self.stopped = False
        self.interrupts = 0
        self._shutdown: processes.Shutdown | None = None
        self._statuses: list[Status] = []
        self._changed_s = time.monotonic()
        self._ended_s: float | None = None
        self._said: set[str] = set()
        self._host = socket.gethostname()

    def wait(self) -> None:
        while True:
            while self._signals:
                self._pass_on(self._signals.pop(0))
            if self._shutdown is not None:
                if self._shutdown.advance():
                    break
            elif self.child.poll() is not None:
                if self.interrupts > 1 or not self._has_orphans_at_work():
                    break
            elif flags.is_set(flags.SOME_FINISHED, self._control):
                self._look_at_statuses()
            time.sleep(POLL_S)
        self.child.wait()
        if self._shutdown is not None and self._shutdown.had_to_kill:
            say("warning", "the program did not end on SIGTERM, and was killed.")

    def _pass_on(self, number: int) -> None:
        ends_it = number in (signal.SIGINT, signal.SIGTERM)
        self.interrupts += ends_it
        if ends_it and self._shutdown is not None:
            if self.interrupts > 1:
                self._shutdown.kill()
        elif self.child.poll() is not None:
            return  # its process id may be another's by now
        elif number == signal.SIGTERM or (ends_it and self.interrupts > 1):
            self._stop()
        elif not (number in (signal.SIGINT, signal.SIGQUIT) and _is_in_foreground()):
            self.child.send_signal(number)

    def _has_orphans_at_work(self) -> bool:
        """A launcher may leave, on Ctrl-C for one, while the ranks still save what they have."""
        self._ended_s = self._ended_s or time.monotonic()
        states = [protocol.WRITING]
        if time.monotonic() - self._ended_s < PAUSE_S:
            states.append(protocol.RECORDING)
        pids = {
            status.pid
            for status in Status.load_all(self._control)
            if status.host == self._host and status.state in states
        }
        return bool(pids and pids & processes.parents().keys())

    def _look_at_statuses(self) -> None:
        statuses = Status.load_all(self._control)
        if statuses != self._statuses:
            self._statuses, self._changed_s = statuses, time.monotonic()
        if any(status.state == protocol.OWN_PROFILER for status in statuses):
            self._say_once("the program started a profiler of its own, so tracegraph's stays off.")
        if any(status.state == protocol.FAILED and not status.steps_seen for status in statuses):
            self._say_once(
                "the recorder could not start. The reason follows when the program ends."
            )
        quiet_s = time.monotonic() - self._changed_s
        if self.interrupts or not readiness.may_stop(statuses, quiet_s, self._is_running):
            return
        if self._settings.keep_running:
            self._say_once("the recording is over. The analysis follows when the program ends.")
        else:
            self._say_once(
                "the recording is over, so the program is being stopped (SIGTERM). "
                "--keep-running lets it finish."
            )
            self.stopped = True
            self._stop()

    def _is_running(self, status: Status) -> bool:
        """A process on another machine cannot be seen, and is taken to be running."""
        try:
            if status.host == self._host:
                os.kill(status.pid, 0)
        except OSError as error:
            return not isinstance(error, ProcessLookupError)
        return True

    def _say_once(self, message: str) -> None:
        if message not in self._said:
            self._said.add(message)
            if sys.stderr.isatty():
                print(file=sys.stderr)  # the cursor is often at the end of a progress bar
            say("note", message)

    def _stop(self) -> None:
        ranks = [s.pid for s in Status.load_all(self._control) if s.host == self._host]
        self._shutdown = processes.Shutdown(self.child.pid, ranks)
        flags.set_flag(flags.STOPPING, self._control)
