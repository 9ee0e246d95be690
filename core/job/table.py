"""The collectives of all ranks as one table, before anything is matched."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, distinct_count, factorize
from tracegraph.core.base.errors import UsageError
from tracegraph.core.base.intervals import union_lengths
from tracegraph.core.base.symbols import Symbols, intern
from tracegraph.core.job.instances import Collective
from tracegraph.core.job.peers import Legs
from tracegraph.core.job.presence import missing_ranks, run_numbers
from tracegraph.core.job.summary import RankSummary
from tracegraph.core.semantics.collectives import Operation


class InstanceTable:
    """A row for each collective on each trace. Traces that repeat a rank belong to later runs."""

    def __init__(self, ranks: Sequence[RankSummary]) -> None:
        if not ranks:
            raise UsageError("no trace was given")
        self.ranks = ranks = sorted(ranks, key=lambda rank: (rank.rank is None, rank.rank))
        self.runs = run_numbers(rank.rank for rank in ranks)
        self.numbers = np.array([-1 if rank.rank is None else rank.rank for rank in ranks])
        symbols: Symbols[Collective] = Symbols()
        self.collective = np.concatenate(
            [symbols.ids(r.instances.collectives)[r.instances.collective] for r in ranks]
        )
        self.collectives = symbols.values
        counts = [len(rank.instances.collective) for rank in ranks]
        self.trace = np.repeat(np.arange(len(ranks)), counts)
        self.run = np.array(self.runs)[self.trace]
        self.iteration, self.duration_ns = self.column("iteration"), self.column("duration_ns")
        self.exposed_ns, self.end_ns = self.column("exposed_ns"), self.column("end_ns")
        self.device, self.blocked_ns = self.column("device"), self.column("blocked_ns")
        legs = [rank.instances.legs for rank in ranks]
        first_row = np.repeat(np.cumsum(counts) - counts, [len(own.peer) for own in legs])
        joined = Legs(*map(np.concatenate, zip(*legs, strict=True)))
        self.set_legs(self._settled(joined._replace(instance=joined.instance + first_row)))

    def set_legs(self, legs: Legs) -> None:
        self.legs = legs
        self.has_legs: Bools = np.bincount(legs.instance, minlength=len(self.trace)) > 0

    def _settled(self, legs: Legs) -> Legs:
        """Of the groups that a transfer could be in, the one in which every send has its receive."""
        if not legs.candidate.any():
            return legs
        row, peer, sends, candidate = legs
        own, judged = self.numbers[self.trace[row]], self.judged[row]
        group, _ = factorize(self.run[row], candidate)
        pair, _ = factorize(group, np.where(sends, own, peer), np.where(sends, peer, own))
        is_odd = (np.bincount(pair, np.where(sends, 1, -1) * judged)[pair] != 0) | (own == peer)
        fits = (candidate != 0) & (np.bincount(group, is_odd)[group] == 0)
        is_only = np.bincount(row, fits)[row] == np.bincount(row)[row] / distinct_count(row, group)
        return legs.where((candidate == 0) | (fits & is_only))

    def column(self, name: str) -> Ints:
        return np.concatenate([getattr(rank.instances, name) for rank in self.ranks])

    def numbered(self, *fields: str) -> Ints:
        """For each row, a number that is the same where these fields of its collective are."""
        _, number = intern(tuple(getattr(c, name) for name in fields) for c in self.collectives)
        return number.take(self.collective)

    def where(self, flags: Sequence[bool]) -> Bools:
        """From a flag for each of `collectives` to one for each row."""
        return np.array(flags, bool).take(self.collective)

    def is_operation(self, operations: Sequence[Operation]) -> Bools:
        return self.where([c.operation in operations for c in self.collectives])

    @cached_property
    def on_host(self) -> Bools:
        return self.where([c.on_host for c in self.collectives])

    @cached_property
    def judged(self) -> Bools:
        """The rows in iterations that are complete on every rank of their run, or else all."""
        judged = np.zeros(len(self.trace), bool)
        for run in set(self.runs):
            members = [rank for rank, own in zip(self.ranks, self.runs, strict=True) if own == run]
            complete = frozenset.intersection(*(rank.complete_iterations for rank in members))
            at = self.run == run
            steady = at & np.isin(self.iteration, list(complete))
            judged |= steady if steady.any() else at
        return judged

    @cached_property
    def step_counts(self) -> Ints:
        """For each trace, how many iterations its judged rows are in; at least 1."""
        trace = self.trace[self.judged]
        first = factorize(trace, self.iteration[self.judged])[1]
        return np.maximum(np.bincount(trace[first], minlength=len(self.ranks)), 1)

    def per_step_ns(self, rows: Ints | Bools, length_ns: Ints) -> Ints:
        """For each trace, the time an iteration under the first `length_ns` for which rows block.

        Several that run at once count once.
        """
        start = self.end_ns[rows] - self.blocked_ns[rows]
        total = union_lengths(self.trace[rows], start, start + length_ns[rows], len(self.ranks))
        return total // self.step_counts

    @cached_property
    def world_size(self) -> int | None:
        return max((rank.world_size for rank in self.ranks if rank.world_size), default=None)

    @cached_property
    def missing_ranks(self) -> tuple[int, ...]:
        return missing_ranks([rank.rank for rank in self.ranks], self.world_size)
