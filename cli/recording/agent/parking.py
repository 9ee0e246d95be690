"""A rank that has written its trace waits between two steps, where it is safe to stop it."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import time

from . import buffers, flags, process_table, responder
from .protocol import Settings


def park(settings: Settings, steps_after_trace: int) -> bool:
    """Wait to be stopped or sent on. Returns whether to park again after the next step."""
    for stream in (sys.stdout, sys.stderr):
        with contextlib.suppress(AttributeError, OSError, ValueError):
            stream.flush()  # so that the program's output comes before tracegraph's
    while True:
        if flags.is_set(flags.STOPPING):
            buffers.wait_to_be_killed()
        if flags.is_set(flags.INTERRUPTED) or flags.is_set(flags.about_this_process(flags.RUN_ON)):
            return False
        if flags.is_set(flags.about_this_process(flags.ONE_MORE_STEP, steps_after_trace)):
            return True
        _stop_if_abandoned(settings)
        time.sleep(0.02)


def _stop_if_abandoned(settings: Settings) -> None:
    """Without tracegraph, the rank would wait and hold its GPU for ever."""
    if not os.path.isdir(flags.CONTROL):
        responder.RESPONDER.flush_and_raise(signal.SIGKILL)
    if flags.is_supervised() and not process_table.exists(settings.supervisor_pid):
        flags.set_flag(flags.ALL_FROZEN)  # no one is left to keep the machines in step
        flags.set_flag(flags.STOPPING)
        responder.stop_this_machine()
