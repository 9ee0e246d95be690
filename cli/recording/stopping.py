"""The two ways in which tracegraph ends a program."""

import signal
import time
from collections.abc import Callable, Collection

from tracegraph.cli.recording.agent import flags, process_table, stop
from tracegraph.cli.recording.agent.process_table import Process
from tracegraph.cli.recording.agent.protocol import Status

# How long a process has to answer SIGTERM before it is killed.
GRACE_S = 30.0
# How long another machine has to begin its stop.
ANSWER_S = 10.0
# Where other machines have a tracegraph of their own, how long each gives the rest to freeze.
OTHER_RECORDS_S = 2.0


def freeze_and_kill(
    control: str,
    other_children: Collection[int],
    is_hurried: Callable[[], bool],
    has_ranks_elsewhere: bool,
) -> list[str]:
    """Freeze the program on every machine, and then kill it. Returns warnings."""
    flags.set_flag(flags.STOPPING, control)
    here = stop.Stop(control, other_children, is_hurried)
    machines = {host for host, _ in flags.subjects(flags.HAS_AGENT, control)} - {flags.MACHINE}

    def wait_for(flag: str, patience_s: float) -> set[str]:
        def having_it() -> set[str]:
            return {host for (host,) in flags.subjects(flag, control)} & machines

        here.wait(lambda: having_it() == machines, patience_s)
        return having_it()

    try:
        # The other machines first, since the launcher here passes their output on.
        expected, machines = machines, wait_for(flags.STOP_BEGUN, ANSWER_S)
        machines = wait_for(flags.FROZEN, stop.OTHER_MACHINE_S)
        here.freeze()
        if has_ranks_elsewhere:
            here.wait(lambda: False, OTHER_RECORDS_S)
        flags.set_flag(flags.ALL_FROZEN, control)
        machines = wait_for(flags.KILLING, ANSWER_S)
        # This one may never come: Slurm ends whatever is left as soon as the ranks have gone.
        wait_for(flags.KILLED, stop.FINISH_S)
    finally:
        here.kill()
    warnings = here.warnings
    for host in sorted(expected):
        warnings += [f"on {host}, {text}" for text in stop.warnings_from(host, control)]
        if host not in machines:
            warnings.append(
                f"{host} did not confirm the stop. Check that nothing still runs there."
            )
    return warnings


def terminate(control: str, root: int, is_hurried: Callable[[], bool]) -> list[str]:
    """Send SIGTERM, so that the program can save its work. Returns warnings.

    What the ranks started, such as DataLoader workers, is left until the ranks have gone: a rank
    that is shutting down in its own way would otherwise crash on its dead workers.
    """
    flags.set_flag(flags.STOPPING, control)
    ranks = {status.pid for status in Status.load_all(control) if status.host == flags.MACHINE}
    tree = _at_and_under({root})
    helpers = [p for p in _at_and_under(ranks) if p.pid not in ranks]
    helper_pids = {process.pid for process in helpers}
    for is_helper in (False, True):
        wave = _still_running([p for p in tree if (p.pid in helper_pids) == is_helper])
        process_table.send(wave, signal.SIGTERM)
        deadline_s = time.monotonic() + GRACE_S
        while wave := _still_running(wave):
            if is_hurried() or time.monotonic() > deadline_s:
                process_table.send(_still_running(tree), signal.SIGKILL)
                return ["the program did not end on SIGTERM, and was killed."]
            time.sleep(0.05)
    return []


def _at_and_under(roots: Collection[int]) -> list[Process]:
    generations = process_table.generations(roots, process_table.running())
    return [process for generation in generations for process in generation]


def _still_running(processes: list[Process]) -> list[Process]:
    return [process for process in processes if process_table.exists(process.pid)]
