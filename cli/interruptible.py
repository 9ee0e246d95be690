"""Run native code so that Ctrl-C and SIGTERM still end the command."""

import os
import time
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from typing import TypeVar

from tracegraph.cli.exit_codes import EXIT_INTERRUPTED

R = TypeVar("R")
POLL_SECONDS, GRACE_SECONDS = 0.05, 1.0


def run_interruptibly(work: Callable[[], R], cancel: Callable[[], None] = lambda: None) -> R:
    """The result of `work`. On an interrupt, `cancel` is called until `work` has stopped.

    Python handles a signal only on the main thread, and there a library may put it off or turn
    it into an error of its own. So `work` runs on another thread.
    """
    running: Future[R] = Future()  # in case the interrupt comes while the thread starts
    with ThreadPoolExecutor(1) as executor:
        try:
            running = executor.submit(work)
            # With a timeout, since a signal that another thread receives wakes no wait.
            while not running.done():
                wait([running], POLL_SECONDS)
        except KeyboardInterrupt:
            deadline = time.monotonic() + GRACE_SECONDS
            while not running.done():
                if time.monotonic() > deadline:
                    os._exit(EXIT_INTERRUPTED)  # an orderly exit would wait for the thread
                cancel()
                wait([running], POLL_SECONDS)
            raise
    return running.result()
