"""The entries of all ranks in one table, and the members of each process group."""

import json
from collections.abc import Iterable, Mapping

import numpy as np

from tracegraph.core.base.arrays import (
    Bools,
    Ints,
    groups,
    last_true,
    no_rows,
    run_ends,
    run_starts,
)
from tracegraph.core.base.errors import UsageError
from tracegraph.core.base.symbols import Symbols
from tracegraph.core.model.flight import Call, Dump, GroupKey, State
from tracegraph.core.semantics.flight import DEFAULT_GROUP, operation_of
from tracegraph.core.semantics.frames import owner_of, stack_lines


def _joined(columns: Iterable[Ints | Bools]) -> Ints:
    return np.concatenate([no_rows(), *columns])


def _listed_groups(dumps: Iterable[Dump]) -> dict[str, dict[GroupKey, set[int]]]:
    """By name, the groups whose members some rank lists."""
    by_name: dict[str, dict[GroupKey, set[int]]] = {}
    for key in {key for dump in dumps for key in dump.groups}:
        if members := set(json.loads(key.ranks)):
            by_name.setdefault(key.name, {})[key] = members
    return by_name


def _completed(key: GroupKey, rank: int, listed: dict[str, dict[GroupKey, set[int]]]) -> GroupKey:
    """A rank that does not list a group's members shares the list of one that does."""
    candidates = listed.get(key.name, {})
    if key in candidates:
        return key
    return min((other for other, ranks in candidates.items() if rank in ranks), default=key)


class Table:
    """Rows are in order of rank, and within a rank in order of recording."""

    def __init__(self, dumps: Mapping[int, Dump], world_size: int | None) -> None:
        self.dumps = dict(sorted(dumps.items()))
        each = list(self.dumps.values())
        counts = [len(dump) for dump in each]
        self.first_row = dict(zip(self.dumps, (np.cumsum(counts) - counts).tolist(), strict=True))
        self.rank: Ints = np.repeat(list(self.dumps), counts)

        keys: Symbols[GroupKey] = Symbols()
        calls: Symbols[Call] = Symbols()
        listed_keys = _listed_groups(each)
        self.group = _joined(
            keys.ids(_completed(key, rank, listed_keys) for key in dump.groups)[dump.group]
            for rank, dump in self.dumps.items()
        )
        self.call = _joined(calls.ids(dump.calls)[dump.call] for dump in each)
        self.groups, self.calls = keys.values, calls.values
        self.operations = [operation_of(call.name) for call in self.calls]
        self.sequence = _joined(dump.sequence for dump in each)
        self.state = _joined(dump.state for dump in each)
        self.is_transfer = self._transfers(_joined(dump.is_transfer for dump in each) != 0)
        is_retired = _joined(dump.is_retired for dump in each) != 0
        self.launch_row = self._launch_rows()
        self.is_finished = self._finished(is_retired | (self.state == State.COMPLETED))

        self._listed: list[list[int]] = [json.loads(key.ranks) for key in self.groups]
        least = 1 + max(*self.dumps, *(max(ranks, default=0) for ranks in self._listed), 0)
        if world_size is not None and world_size < least:
            raise UsageError(f"--world-size is {world_size}, but the dumps name rank {least - 1}")
        self.world_size = world_size or least
        self.is_world_stated = world_size is not None or any(self._listed)
        collectives = np.flatnonzero(~self.is_transfer)
        self.collectives = {
            key: self._since_restart(collectives[at]) for key, at in groups(self.group[collectives])
        }

    def _since_restart(self, rows: Ints) -> Ints:
        """A group that is destroyed and made again keeps its name, and counts from the start."""
        is_first = run_starts(self.rank[rows])
        restarts = np.append(False, self.sequence[rows[1:]] < self.sequence[rows[:-1]])
        series = np.cumsum(is_first | restarts)
        return rows[np.isin(series, series[run_ends(self.rank[rows])])]

    def _of_operation(self, flags: Iterable[bool]) -> Bools:
        return np.array(list(flags), bool)[self.call]

    def _transfers(self, is_stated: Bools) -> Bools:
        """The entry that closes a batch of sends and receives is not always marked as one."""
        is_transfer = is_stated | self._of_operation(op.peer is not None for op in self.operations)
        closes = self._of_operation(op.closes_batch for op in self.operations)
        closes &= ~run_starts(self.rank) & ~run_starts(self.group) & np.roll(is_transfer, 1)
        self.sequence[closes] = np.roll(self.sequence, 1)[closes]
        return is_transfer | closes

    def _launch_rows(self) -> Ints:
        """For each entry, the first of its launch: its neighbours with the same number."""
        columns = (self.rank, self.group, self.sequence, self.is_transfer)
        return last_true(np.logical_or.reduce([run_starts(column) for column in columns]))

    def _finished(self, is_stated: Bools) -> Bools:
        """Which entries are finished. Only the last entry of a coalesced launch records that."""
        closes = self._of_operation(op.closes_batch for op in self.operations) | ~self.is_transfer
        closed = np.zeros(len(is_stated), bool)
        closed[self.launch_row[is_stated & closes & run_ends(self.launch_row)]] = True
        return is_stated | closed[self.launch_row]

    def known_members(self, group: int) -> list[int] | None:
        """The group's ranks in its own order. gloo lists none, but the default group has all."""
        key = self.groups[group]
        is_default = key.description == DEFAULT_GROUP or key.name == "0"
        return self._listed[group] or (list(range(self.world_size)) if is_default else None)

    def place(self, row: int) -> tuple[tuple[str, ...], str | None]:
        """An entry's stack as text, and the user's line in it."""
        rank = int(self.rank[row])
        dump = self.dumps[rank]
        stack = dump.stacks[int(dump.stack[row - self.first_row[rank]])]
        owner = owner_of(stack)
        return stack_lines(stack), str(owner) if owner else None
