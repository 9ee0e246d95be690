"""What is unfinished in each group, and where each of its members is."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from tracegraph.core.analyses.hang.results import Ranks, Wait
from tracegraph.core.analyses.hang.table import Table
from tracegraph.core.base.arrays import Ints, groups, run_ends, run_starts
from tracegraph.core.base.text import natural_key
from tracegraph.core.model.flight import Dump, State

COLLECTIVE, TRANSFER = "collective", "transfer"


class Pending(NamedTuple):
    wait: Wait
    group: int
    rows: dict[int, int]  # for each waiting rank, the first entry of its launch


def _described(table: Table, row: int, kind: str, waiting: Ranks) -> Wait:
    group, call = int(table.group[row]), table.calls[table.call[row]]
    stack, owner = table.place(row)
    return Wait(
        kind=kind,
        group=table.groups[group].name,
        description=table.groups[group].description,
        name=call.name,
        collective_seq_id=int(table.sequence[row]) if kind == COLLECTIVE else None,
        has_known_members=table.known_members(group) is not None,
        waiting_ranks=waiting,
        input_sizes=call.input_sizes,
        dtypes=call.dtypes,
        stack=stack,
        owner=owner,
    )


def _may_have_arrived(dump: Dump, number: int, needs_all: bool) -> bool:
    """For a member with no entry of the group. Its ring may have overwritten the one in question.

    Its counters remain, but under numbers of its own, so any group without entries could be it.
    """
    if not dump.first_record_id:
        return False
    if not dump.status:
        return True
    shown = set(dump.local_group_id.tolist())
    unseen = [status for group, status in dump.status.items() if group not in shown]
    return any(
        status.last_enqueued >= number
        and (status.last_completed < status.last_enqueued or not needs_all)
        for status in unseen
    )


def _lost_the_start(table: Table, row: int) -> bool:
    """Whether the collective before this one, a rank's oldest in its group, is unfinished too."""
    rank = int(table.rank[row])
    dump = table.dumps[rank]
    status = dump.status.get(int(dump.local_group_id[row - table.first_row[rank]]))
    if not dump.first_record_id or table.is_finished[row]:
        return False
    # A send or a receive moves the same counters.
    has_transfers = dump.is_transfer[dump.group == dump.group[row - table.first_row[rank]]].any()
    return (
        status is None or has_transfers or max(status.last_completed, 0) + 1 < table.sequence[row]
    )


def _given_up(table: Table, rows: Ints) -> int | None:
    """The number of a collective that ended though a member was one short of it.

    gloo retires a collective that times out just like one that succeeds.
    """
    last = rows[run_ends(table.rank[rows])]
    number = int(table.sequence[last].max())
    ahead = last[table.sequence[last] == number]
    is_one_short = (table.sequence[last] == number - 1).any()
    ends_dump = (np.searchsorted(table.rank, table.rank[ahead], "right") == ahead + 1).all()
    needs_all = all(table.operations[call].needs_all for call in set(table.call[ahead].tolist()))
    succeeded = (table.state[ahead] == State.COMPLETED).any()
    return number if is_one_short and ends_dump and needs_all and not succeeded else None


def _collective(table: Table, group: int, rows: Ints) -> Pending | None:
    unfinished = rows[~table.is_finished[rows]]
    number = int(table.sequence[unfinished].min()) if unfinished.size else _given_up(table, rows)
    if number is None:
        return None
    # For each rank, its entry of that number, or else the next one that it still has.
    later = rows[table.sequence[rows] >= number]
    later = later[np.lexsort((table.is_finished[later], table.sequence[later], table.rank[later]))]
    later = later[run_starts(table.rank[later])]
    waiting = later[~table.is_finished[later]] if unfinished.size else later
    exact = waiting[table.sequence[waiting] == number]
    usual = Counter(table.call[exact].tolist()).most_common(1)[0][0]
    row = int(exact[table.call[exact] == usual][0])

    seen, arrived = set(table.rank[rows].tolist()), set(table.rank[later].tolist())
    others = sorted(set(table.known_members(group) or seen) - arrived)
    needs_all = table.operations[usual].needs_all
    overwritten = {
        rank
        for rank in others
        if rank in table.dumps and rank not in seen
        if _may_have_arrived(table.dumps[rank], number, needs_all)
    }
    oldest = np.intersect1d(rows[run_starts(table.rank[rows])], waiting)
    is_started = table.state[exact] == State.STARTED
    ranks = table.rank[waiting].tolist()
    wait = replace(
        _described(table, row, COLLECTIVE, tuple(ranks)),
        absent_ranks=tuple(r for r in others if r in table.dumps and r not in overwritten),
        finished_ranks=tuple(sorted(arrived.difference(ranks))),
        no_dump_ranks=tuple(rank for rank in others if rank not in table.dumps),
        overwritten_ranks=tuple(sorted(overwritten)),
        not_started_ranks=tuple(table.rank[exact[~is_started & is_started.any()]].tolist()),
        is_start_overwritten=len(exact) < len(waiting)
        or any(_lost_the_start(table, each) for each in oldest.tolist()),
        has_ended=not unfinished.size,
    )
    return Pending(wait, group, dict(zip(ranks, table.launch_row[waiting].tolist(), strict=True)))


def _transfers(table: Table) -> Iterator[Pending]:
    """For each sender and receiver, the first unfinished entry of either."""
    sides: dict[tuple[int, int | None, int | None], dict[int, int]] = defaultdict(dict)
    rows = np.flatnonzero(table.is_transfer & ~table.is_finished)
    for group, at in groups(table.group[rows]):
        members = table.known_members(group) or []
        for row in rows[at].tolist():
            rank, operation = int(table.rank[row]), table.operations[table.call[row]]
            if operation.closes_batch and table.launch_row[row] != row:
                continue
            is_named = operation.peer is not None and operation.peer < len(members)
            peer = members[operation.peer or 0] if is_named else None
            sender, receiver = (rank, peer) if operation.is_send else (peer, rank)
            sides[group, sender, receiver].setdefault(rank, row)
    for (group, *ends), first in sides.items():
        others = sorted(rank for rank in ends if rank is not None and rank not in first)
        wait = replace(
            _described(table, min(first.values()), TRANSFER, tuple(sorted(first))),
            has_known_members=None not in ends,
            absent_ranks=tuple(rank for rank in others if rank in table.dumps),
            no_dump_ranks=tuple(rank for rank in others if rank not in table.dumps),
        )
        yield Pending(wait, group, {r: int(table.launch_row[row]) for r, row in first.items()})


def find_waits(table: Table) -> list[Pending]:
    collectives = (_collective(table, group, rows) for group, rows in table.collectives.items())
    return sorted(
        [*filter(None, collectives), *_transfers(table)],
        key=lambda each: (each.wait.kind, natural_key(each.wait.group), each.wait.waiting_ranks),
    )
