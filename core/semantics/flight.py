"""What the name of a flight-recorder entry shows about its operation."""

import re
from typing import NamedTuple

DEFAULT_GROUP = "default_pg"

# Ranks within the group, as in "nccl:send 0->1" and "nccl:recv 0<-8".
_TRANSFER = re.compile(r"(send|recv) (\d{1,7})(?:->|<-)(\d{1,7})$")
# Each rank's sizes are its own affair in these. Uneven lists are gathered and scattered as "_oop".
_UNEVEN = re.compile(r"(?i)all_?to_?all|^(scatter|gather)$|_oop$|_v$|sparse")
# No member can finish one of these before all have joined it.
_NEEDS_ALL = re.compile(r"(?i)all_?(reduce|gather|to_?all)|reduce_scatter|barrier")


class Operation(NamedTuple):
    name: str  # without the backend
    is_send: bool
    peer: int | None  # of a send or a receive, as a position in the group
    has_equal_sizes: bool
    needs_all: bool
    closes_batch: bool  # it stands for the entries just before it, which never change state


def operation_of(profiling_name: str) -> Operation:
    name = profiling_name.rpartition(":")[2]
    transfer = _TRANSFER.match(name)
    return Operation(
        name=name,
        is_send=transfer is not None and transfer[1] == "send",
        peer=int(transfer[3]) if transfer else None,
        has_equal_sizes=not _UNEVEN.search(name),
        needs_all=_NEEDS_ALL.search(name) is not None,
        closes_batch=name == "coalesced",
    )
