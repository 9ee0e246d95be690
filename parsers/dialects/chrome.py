"""Any Chrome trace, as host slices. Every other dialect refines this one."""

import re
from typing import Any, ClassVar, NamedTuple

import numpy as np

from tracegraph.core.args import as_int
from tracegraph.core.arrays import Ints
from tracegraph.core.model import Kind, Lane, Role, Trace
from tracegraph.parsers.columns import Signature
from tracegraph.parsers.draft import Draft, Header
from tracegraph.parsers.events import Events


class Placement(NamedTuple):
    """What the events of one signature are."""

    role: Role
    lane: Lane
    name: str
    kind: Kind = Kind.NONE


class Chrome:
    """A dialect places each signature, then adjusts the draft, then the finished trace."""

    format: ClassVar[str] = "chrome"
    args: ClassVar[frozenset[str]] = frozenset({"name"})  # needed to read the file at all
    # Whether a slice may lack its end because the recording stopped inside it.
    allows_unfinished: ClassVar[bool] = True

    def __init__(self, events: Events) -> None:
        self.events = events

    @classmethod
    def matches(cls, events: Events) -> bool:
        return True

    def header(self) -> Header:
        metadata = self.events.metadata
        info = mapping(metadata.get("distributedInfo"))
        backend = info.get("backend")
        return Header(
            self.format,
            rank=non_negative(info.get("rank")),
            world_size=non_negative(info.get("world_size")) or None,
            base_unix_ns=base_time(metadata),
            backend=backend if isinstance(backend, str) else None,
            metadata=metadata,
        )

    def host_lane(self, event: Signature) -> Lane:
        name = self.events.thread_names.get((event.pid, event.tid))
        return Lane(event.pid, event.tid, name or self.events.process_names.get(event.pid, ""))

    def place(self, event: Signature) -> Placement:
        """The role counts for slices only: instants and counters get theirs from their phase."""
        return Placement(Role.OP, self.host_lane(event), event.name)

    def keeps_flow(self, event: Signature) -> bool:
        return True

    def refine(self, draft: Draft) -> None:
        """Use args: rows are still the file's events, in the file's order."""

    def link(self, trace: Trace) -> Trace:
        """Use flows and nesting."""
        return trace


def mapping(value: Any) -> dict[str, Any]:
    return value if isinstance(value, dict) else {}


def non_negative(value: Any) -> int | None:
    number = as_int(value)
    return number if number is not None and number >= 0 else None


def base_time(metadata: dict[str, Any]) -> int | None:
    for holder in (metadata, mapping(metadata.get("viztracer_metadata"))):
        if (base := as_int(holder.get("baseTimeNanoseconds"))) is not None:
            return base
    micros = as_int(metadata.get("beginningOfTime"))
    return None if micros is None else micros * 1000


def mark_steps(draft: Draft, pattern: str, rows: Ints | None = None) -> bool:
    """Make iterations of the host slices whose whole name matches. Group 1 is the number."""
    match = re.compile(pattern).fullmatch
    if rows is None:
        rows = np.flatnonzero(draft.where_name(match) & (draft.role <= Role.OP))
    found = [match(draft.names.values[name]) for name in draft.name_id[rows].tolist()]
    draft.set_arg("step", rows, [int(m[1]) if m and m.lastindex else -1 for m in found])
    draft.role[rows[draft.role[rows] == Role.OP]] = Role.ANNOTATION
    return bool(rows.size)


def set_correlation(draft: Draft, arg: str, rows: Ints) -> None:
    draft.correlation[rows] = np.maximum(draft.arg(arg).ints(rows), -1)
