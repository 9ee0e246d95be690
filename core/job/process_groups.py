"""Find the process group of collectives that do not name one: its members end together.

Two ranks' clocks differ by a constant, so "together" is a constant difference between their ends.
"""

from collections import defaultdict
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, factorize, groups
from tracegraph.core.base.symbols import Symbols
from tracegraph.core.job.instances import Collective
from tracegraph.core.job.peers import WORLD, Legs, ListedGroup, members_key
from tracegraph.core.job.table import InstanceTable
from tracegraph.core.semantics.collectives import EQUAL_SIZES, ONE_WAY, Operation

# Members end within this time of each other, on a device and on the host...
DEVICE_TOLERANCE_NS, HOST_TOLERANCE_NS = 25_000, 1_000_000
# ...in this share of their collectives. The root of a broadcast, for one, ends early.
TOGETHER_SHARE = 0.6
# From this many on, the collectives of one operation and size are evidence by themselves.
ENOUGH_INSTANCES = 4


class _Series(NamedTuple):
    """Collectives of one trace that are taken to be of one group."""

    trace: int
    rows: Ints
    judged: Ints


class _Group(NamedTuple):
    series: Sequence[int]
    listed: ListedGroup | None


def names_its_members(collective: Collective) -> bool:
    """A batch of sends and receives involves only some of its group, unless that is a pair."""
    is_some = collective.operation == Operation.SEND_RECV and collective.group_size != 2
    return collective.group_source == "evidence" or (
        collective.group_source is not None and not is_some
    )


def _together(ends: Ints, seed: Ints, tolerance_ns: int) -> Bools:
    """Which rows of `ends` keep time with `seed`."""
    difference = ends - seed
    offset = np.sort(difference, axis=1)[:, [len(seed) // 2]]
    agree: Bools = (np.abs(difference - offset) <= tolerance_ns).mean(axis=1) >= TOGETHER_SHARE
    # Any two loops of one steady period keep time. That counts only if their clocks agree too.
    intervals = np.diff(seed)
    if len(intervals) > 1 and (np.abs(np.diff(intervals)) > 2 * tolerance_ns).mean() >= 0.5:
        return agree
    return agree & (np.abs(offset[:, 0]) <= tolerance_ns)


def _listed(
    table: InstanceTable, alike: Sequence[_Series], ends: Ints, tolerance_ns: int
) -> Iterator[_Group]:
    """The largest listed groups whose recorded members all keep time."""
    members: dict[str, list[int]] = defaultdict(list)
    listed: dict[str, ListedGroup] = {}
    for at, series in enumerate(alike):
        for group in table.ranks[series.trace].instances.listed_groups:
            members[group.members].append(at)
            listed[group.members] = group
    is_free = np.ones(len(alike), bool)
    for group in sorted(listed.values(), key=lambda group: -group.size):
        own = np.array(members[group.members])
        least = max(group.size - len(table.missing_ranks), 2)
        for seed in own[[alike[at].trace == alike[own[0]].trace for at in own]]:
            joined = own[is_free[own] & _together(ends[own], ends[seed], tolerance_ns)]
            traces = {alike[at].trace for at in joined}
            if len(traces) == len(joined) >= least and len(traces) == len(
                {alike[a].trace for a in own}
            ):
                is_free[joined] = False
                yield _Group(joined.tolist(), group)


def _unlisted(
    alike: Sequence[_Series], left: Ints, ends: Ints, tolerance_ns: int
) -> Iterator[_Group]:
    while len(left) > 1:
        is_member = _together(ends[left], ends[left[0]], tolerance_ns)
        members, left = left[is_member].tolist(), left[1:][~is_member[1:]]
        if len({alike[at].trace for at in members}) > 1:
            yield _Group(members, None)


def _groups_among(table: InstanceTable, alike: Sequence[_Series]) -> Iterator[_Group]:
    """`alike` have the same collectives in the same order."""
    ends, first = np.array([table.end_ns[series.judged] for series in alike]), alike[0].rows[:1]
    tolerance_ns = HOST_TOLERANCE_NS if table.on_host[first[0]] else DEVICE_TOLERANCE_NS
    is_transfer = table.collectives[table.collective[first[0]]].operation == Operation.SEND_RECV
    is_open = np.array(
        [is_transfer or not table.ranks[s.trace].instances.listed_groups for s in alike]
    )
    if not is_transfer:
        yield from _listed(table, alike, ends, tolerance_ns)
    yield from _unlisted(alike, np.flatnonzero(is_open), ends, tolerance_ns)


def _in_group(
    table: InstanceTable, collective: Collective, ranks: set[int], listed: ListedGroup | None
) -> Collective:
    size: int | None
    if listed:
        size, members, source = listed.size, listed.members, "pg_config"
        collective = collective._replace(group=listed.name, description=listed.description)
    else:
        size, source = None if table.missing_ranks else len(ranks), "evidence"
        members = WORLD if size and size == table.world_size else members_key(ranks)
    own_bytes = collective.member_bytes
    return collective._replace(
        members=members,
        group_size=size or collective.group_size,
        size_bytes=own_bytes * size if own_bytes and size else collective.size_bytes,
        group_source=source,
    )


def _alike_series(
    table: InstanceTable, rows: Ints, key: Ints, token: Ints, least: int
) -> list[list[_Series]]:
    """Cut `rows` by `key`, and put together the series that have the same tokens in the same order."""
    is_judged = table.judged & (table.column("in_order") > 0)
    by_signature: dict[tuple[int, bytes], list[_Series]] = defaultdict(list)
    for _, at in groups(key[rows]):
        own = rows[at]
        if len(judged := own[is_judged[own]]) >= least:
            signature = int(table.run[own[0]]), token[judged].tobytes()
            by_signature[signature].append(_Series(int(table.trace[own[0]]), own, judged))
    return list(by_signature.values())


def _resolve(
    table: InstanceTable,
    symbols: Symbols[Collective],
    rows: Ints,
    key: Ints,
    token: Ints,
    least: int,
) -> Ints:
    """Give groups to the series that `key` cuts `rows` into. Returns the rows that are left."""
    is_left = np.ones(len(token), bool)
    for alike in _alike_series(table, rows, key, token, least):
        for group in list(_groups_among(table, alike)):
            own = np.concatenate([alike[at].rows for at in group.series])
            ranks = set(table.numbers[table.trace[own]].tolist())
            for index, at in groups(table.collective[own]):
                described = _in_group(table, symbols.values[index], ranks, group.listed)
                table.collective[own[at]] = symbols.id(described)
            is_left[own] = False
    table.collectives = symbols.values
    return rows[is_left[rows]]


def infer_groups(table: InstanceTable) -> None:
    """Describe the table's collectives again, with the groups that the evidence shows."""
    is_unknown = table.where([not names_its_members(c) for c in table.collectives])
    rows: Ints = np.flatnonzero(is_unknown & ~table.has_legs & ~table.is_operation(ONE_WAY))
    if not rows.size or len(table.ranks) < 2:
        return
    size = np.where(table.is_operation(EQUAL_SIZES), table.numbered("size_bytes"), -1)
    kind, _ = factorize(table.numbered("name", "on_host"), size)
    token, _ = factorize(kind, table.iteration)
    stream, _ = factorize(table.trace, table.column("stream"))
    symbols = Symbols(table.collectives)
    # Groups can share a stream, so operations and sizes are tried apart first.
    rows = _resolve(table, symbols, rows, factorize(stream, kind)[0], token, ENOUGH_INSTANCES)
    _resolve(table, symbols, rows, stream, token, 1)


def infer_peers(table: InstanceTable) -> None:
    """Give legs to sends and receives that name no peer: a stream of each, that end together."""
    rows = np.flatnonzero(table.is_operation(ONE_WAY) & ~table.has_legs & ~table.on_host)
    if not rows.size:
        return
    sends, parts = table.is_operation([Operation.SEND]), [table.legs]
    key, _ = factorize(table.trace, table.column("stream"), sends)
    token, _ = factorize(table.numbered("group", "size_bytes"), table.iteration)
    for alike in _alike_series(table, rows, key, token, 2):
        ends = np.array([table.end_ns[series.judged] for series in alike])
        is_send = sends[[series.rows[0] for series in alike]]
        free = np.flatnonzero(~is_send)
        for at in np.flatnonzero(is_send).tolist():
            near = free[_together(ends[free], ends[at], DEVICE_TOLERANCE_NS)]
            if near.size:
                other = near[np.abs(np.diff(ends[near] - ends[at])).sum(1).argmin()]
                free = free[free != other]
                for own, peer in ((alike[at], alike[other]), (alike[other], alike[at])):
                    peers = np.full(len(own.rows), table.numbers[peer.trace])
                    parts.append(Legs(own.rows, peers, sends[own.rows], 0 * peers))
    table.set_legs(Legs.in_order(parts))
