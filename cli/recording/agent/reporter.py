"""One process's status, and the names of its files."""

from __future__ import annotations

import os
import time
from typing import Any

from . import flags, process
from .protocol import FINAL_STATES, Settings, Status


def describe(error: BaseException) -> str:
    first_line = str(error).strip().partition("\n")[0]
    return f"{type(error).__name__}: {first_line}"


class Reporter:
    def __init__(self, torch: Any, settings: Settings) -> None:
        self._torch, self._settings = torch, settings
        self._began_s = time.monotonic()
        self._stem: str | None = None
        self.status = Status(host=flags.MACHINE, pid=os.getpid())

    @property
    def finished(self) -> bool:
        return self.status.state in FINAL_STATES

    @property
    def scratch(self) -> str:
        """A path of this process's own for unfinished files, on the output's file system."""
        return os.path.join(flags.CONTROL, f"{self.status.host}-{self.status.pid}")

    def save(self, state: str | None = None) -> None:
        if state is not None:
            self.status.state = state
            self.status.elapsed_s = time.monotonic() - self._began_s
        self.status.save(flags.CONTROL)
        if self.finished:
            flags.set_flag(flags.SOME_FINISHED)

    def warn(self, message: str) -> None:
        if message not in self.status.warnings:
            self.status.warnings.append(message)
        self.save()

    def output_path(self, suffix: str) -> str:
        if self._stem is None:
            process.fill_in_rank(self._torch, self.status)
            self._stem = self._claim_stem()
        return os.path.join(self._settings.directory, self._stem + suffix)

    def _claim_stem(self) -> str:
        """Processes may share a rank or have none: a sweep's trials, or a restarted worker."""
        first = "record" if self.status.rank is None else f"record-rank{self.status.rank}"
        stem, number = first, 1
        while True:
            try:
                open(os.path.join(flags.CONTROL, f"{stem}.claim"), "x").close()
                return stem
            except FileExistsError:
                number += 1
                stem = f"{first}-process{number}"
