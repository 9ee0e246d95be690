"""Whom one rank talks to: the groups that its header lists, and the peers of its transfers."""

import hashlib
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, as_of_join, is_any, no_rows, take
from tracegraph.core.model.args import as_int
from tracegraph.core.model.recording import once_per_trace
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.collectives import ONE_WAY, POINT_TO_POINT, Operation, operation_of
from tracegraph.core.semantics.host import Purpose

WORLD = "world"


class ListedGroup(NamedTuple):
    """One of `distributedInfo.pg_config`. Its ranks would make a large job's summaries quadratic."""

    members: str  # the same for groups of the same ranks
    size: int
    name: str
    description: str | None


class Legs(NamedTuple):
    """The sends and receives with a known peer. A batched kernel has several."""

    instance: Ints
    peer: Ints
    sends: Bools
    # 0, or where only the peer's place in an unnamed group is known: a number for the group that
    # would make it this peer. The job decides between those.
    candidate: Ints

    @staticmethod
    def in_order(parts: "Iterable[Legs]") -> "Legs":
        """All of them, in order of instance."""
        legs = Legs(*map(np.concatenate, zip(*parts, strict=True)))
        return legs.where(np.argsort(legs.instance, kind="stable"))

    def where(self, at: Ints | Bools) -> "Legs":
        return Legs(self.instance[at], self.peer[at], self.sends[at], self.candidate[at])


def members_key(ranks: Iterable[int]) -> str:
    return hashlib.blake2b(np.array(sorted(ranks), np.int64).tobytes(), digest_size=8).hexdigest()


def _ranks_in(value: Any) -> list[int] | None:
    if isinstance(value, str):
        try:
            value = json.loads(value)
        except (ValueError, RecursionError):
            return None  # Kineto cuts a long list short, with an ellipsis
    is_list = isinstance(value, list) and all(type(r) is int and 0 <= r < 2**31 for r in value)
    return value if is_list else None


def _listed(trace: Trace) -> dict[ListedGroup, Sequence[int]]:
    """The distinct groups of several ranks that this rank is in. Empty if any cannot be read."""
    info = trace.metadata.get("distributedInfo")
    config = info.get("pg_config") if isinstance(info, dict) else None
    by_members: dict[str, tuple[ListedGroup, Sequence[int]]] = {}
    for entry in config if isinstance(config, list) else ():
        ranks = _ranks_in(entry.get("ranks")) if isinstance(entry, dict) else None
        if ranks is None:
            return {}
        size = len(ranks) or as_int(entry.get("pg_size")) or trace.world_size or 0
        is_world = size == trace.world_size
        if not (ranks or is_world):
            return {}
        if size > 1 and (is_world or trace.rank in ranks):
            members, text = WORLD if is_world else members_key(ranks), entry.get("pg_desc")
            group = ListedGroup(members, size, str(entry.get("pg_name")), text and str(text))
            by_members.setdefault(members, (group, ranks or range(size)))
    return dict(by_members.values())


@once_per_trace
def listed_groups(trace: Trace) -> tuple[ListedGroup, ...]:
    return tuple(_listed(trace))


@once_per_trace
def has_only_the_world(trace: Trace) -> bool:
    """Whether all its communication must be among all the ranks."""
    return trace.world_size == 2 or [g.members for g in listed_groups(trace)] == [WORLD]


def _stated_peers(trace: Trace, rows: Ints) -> tuple[Ints, Bools]:
    to, of = (trace.arg(name).ints(rows) for name in ("dst_rank", "src_rank"))
    return np.where(to >= 0, to, of), to >= 0


def _called_peers(trace: Trace) -> tuple[Ints, Ints, Bools]:
    """`c10d::send` and `c10d::recv_`, each with its third input: the peer's place in its group."""
    rows = np.flatnonzero(trace.purpose == Purpose.COLLECTIVE_CALL)
    operation = trace.by_name(operation_of, rows)
    is_one_way = is_any(operation, ONE_WAY)
    rows, operation = rows[is_one_way], operation[is_one_way]
    places = [
        as_int(inputs[2]) if isinstance(inputs, list) and len(inputs) == 4 else None
        for inputs in trace.arg("concrete_inputs").values(rows)
    ]
    place = np.array([-1 if p is None or p >= 2**31 else p for p in places], np.int64)
    return rows, place, operation == Operation.SEND


def _carriers(trace: Trace, ops: Ints, call: Ints, can_carry: Ints) -> Ints:
    """For each op, the instance that is issued next on its thread, or -1."""
    lane, start, calls = trace.lane_id, trace.start_ns, call[can_carry]
    later = as_of_join(
        lane[calls], trace.window_ns - start[calls], lane[ops], trace.window_ns - start[ops]
    )
    return take(can_carry, later)


def _in_world(trace: Trace, place: Ints, members: Sequence[str | None]) -> Ints:
    """The ranks at these places of their groups, or -1."""
    if has_only_the_world(trace):
        return place
    known = {text: _ranks_in(text) or [] for text in set(members)}
    pairs = zip(place.tolist(), members, strict=True)
    return np.array([known[m][p] if 0 <= p < len(known[m]) else -1 for p, m in pairs], np.int64)


def _candidates(trace: Trace, instance: Ints, place: Ints, sends: Bools) -> Iterator[Legs]:
    """These legs, as they would be in each of the rank's groups."""
    for group, ranks in _listed(trace).items():
        if place.size and place.max() < len(ranks):
            peer = np.array([ranks[at] for at in place.tolist()], np.int64)
            number = 1 if group.members == WORLD else int(group.members, 16) >> 2 | 2
            yield Legs(instance, peer, sends, np.full(len(peer), number))


def find_legs(
    trace: Trace, rows: Ints, call: Ints, holder: Ints, members: Sequence[str | None]
) -> Legs:
    """`rows` are the collectives, each with its call, the row with its args, and its group's ranks."""
    operation = trace.collective[rows]
    if not is_any(operation, POINT_TO_POINT).any():
        return Legs(no_rows(), no_rows(), np.zeros(0, bool), no_rows())
    can_carry = np.flatnonzero(is_any(operation, POINT_TO_POINT) & (call >= 0))
    ops = np.union1d(trace.arg("dst_rank").rows, trace.arg("src_rank").rows)
    ops, parts = ops[trace.on_host[ops]], list[Legs]()
    if ops.size:
        (peer, sends), instance = _stated_peers(trace, ops), _carriers(trace, ops, call, can_carry)
    else:
        ops, place, sends = _called_peers(trace)
        instance = _carriers(trace, ops, call, can_carry)
        peer = _in_world(trace, place, [members[i] if i >= 0 else None for i in instance.tolist()])
        is_open = (instance >= 0) & (place >= 0) & (peer < 0)
        parts += _candidates(trace, instance[is_open], place[is_open], sends[is_open])
    known = (instance >= 0) & (peer >= 0)
    rest = np.setdiff1d(np.flatnonzero(is_any(operation, ONE_WAY)), instance[known])
    own_peer = _stated_peers(trace, holder[rest])[0]
    if trace.world_size == 2 and trace.rank in (0, 1):
        own_peer[own_peer < 0] = 1 - trace.rank
    rest, own_peer = rest[own_peer >= 0], own_peer[own_peer >= 0]
    parts.append(Legs(instance, peer, sends, 0 * peer).where(known))
    parts.append(Legs(rest, own_peer, operation[rest] == Operation.SEND, 0 * rest))
    return Legs.in_order(parts)
