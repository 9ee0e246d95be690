"""Each process says which rank it is as soon as it can, so that a late one is waited for."""

from __future__ import annotations

import os

from . import flags

# How torchrun, Slurm, Open MPI and MPICH number the processes that they start.
VARIABLES = ("RANK", "SLURM_PROCID", "OMPI_COMM_WORLD_RANK", "PMI_RANK")
SPAWNED = "mp.spawn index"


def label(kind: str, number: object) -> str:
    return f"{kind}={number}"


def in_environment() -> list[str]:
    numbered = [name for name in VARIABLES if os.environ.get(name, "").isdecimal()]
    return [label(name, os.environ[name]) for name in numbered]


def announce(place: str, pid: int) -> None:
    flags.set_flag(flags.about(flags.PLACE, flags.MACHINE, pid, place))
