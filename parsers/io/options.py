"""How to read a trace. Only `args`, `split`, `capture` and the patterns change the result."""

import os
from collections.abc import Callable
from dataclasses import dataclass, field
from enum import IntEnum

from tracegraph.core.base.errors import UsageError, unknown_choice
from tracegraph.core.model.args import ArgRequest
from tracegraph.parsers.io.extension import extension_file
from tracegraph.parsers.io.limits import MAX_UNPACKED_BYTES

BACKENDS = ("auto", "native", "orjson", "ijson")

# Called with a number of bytes of the file that have just been read.
Progress = Callable[[int], None]


class Split(IntEnum):
    """When the processes of an Nsight export, or of SGLang's merged file, become ranks."""

    NEVER = 0
    IF_STATED = 1  # only if the file states their ranks
    ALWAYS = 2


def usable_cpus() -> int:
    """The CPUs this process may use, within its affinity mask and its container's quota."""
    count = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count()
    try:
        with open("/sys/fs/cgroup/cpu.max") as file:
            quota, period = map(int, file.read().split())
    except (OSError, ValueError):
        return count or 1
    return max(1, min(count or 1, -(-quota // period)))


@dataclass(frozen=True, kw_only=True)
class ReadOptions:
    args: ArgRequest = field(default_factory=ArgRequest)
    communication: tuple[str, ...] = ()
    not_communication: tuple[str, ...] = ()
    capture: tuple[str, ...] = ()
    backend: str = "auto"
    jobs: int | None = None
    cache: bool = True
    max_unpacked_bytes: int = MAX_UNPACKED_BYTES
    split: Split = Split.ALWAYS

    def __post_init__(self) -> None:
        if self.backend not in BACKENDS:
            raise unknown_choice("backend", self.backend, BACKENDS)
        if self.backend == "native" and not extension_file():
            raise UsageError(
                "the native backend is not built. Install tracegraph again where there is a C "
                "compiler, or use the backend auto."
            )
        if self.jobs is not None and self.jobs < 1:
            raise UsageError(f"--jobs must be at least 1, not {self.jobs}")

    def workers(self, default_at_most: int) -> int:
        return self.jobs or min(usable_cpus(), default_at_most)
