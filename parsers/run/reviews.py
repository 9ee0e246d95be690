"""What is settled about a kind of input only after its files are read."""

import os
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import TYPE_CHECKING

from tracegraph.core.base.errors import UsageError
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.core.model.flight import Dump
from tracegraph.parsers.run.registry import DUMP
from tracegraph.parsers.run.results import Entry
from tracegraph.parsers.sidecars import flight

if TYPE_CHECKING:
    from tracegraph.core.analyses.snapshot.results import SnapshotMemory


def one_dump_for_each_rank(entries: Iterable[Entry[Dump]]) -> Iterable[Entry[Dump]]:
    """The dumps with their ranks. Of a pickle and its JSON twin, the pickle has the stacks."""
    kept: dict[int, Entry[Dump]] = {}
    for entry in sorted(entries, key=lambda entry: ".json" in os.path.basename(entry.path)):
        if (rank := flight.rank_of(entry.path)) is None:
            raise UsageError(f"{entry.path}: its rank is unknown. {DUMP.expected}")
        first = kept.setdefault(rank, replace(entry, rank=rank))
        if entry.path not in (first.path, f"{first.path}.json"):
            raise UsageError(
                f"{first.path} and {entry.path} are both of rank {rank}. Give one job's dumps."
            )
    return kept.values()


def with_history_warnings(
    entries: "Iterable[Entry[SnapshotMemory]]",
) -> "Iterator[Entry[SnapshotMemory]]":
    """The snapshots, with a warning where the replay of a history missed its end state."""
    for entry in entries:
        diagnostics, devices = Diagnostics(entry.warnings), entry.result.devices
        doubtful = sum(not each.history.is_consistent for each in devices if each.history)
        detail = "the history does not lead to the end state"
        diagnostics.add("inconsistent_record", doubtful, detail=detail)
        yield replace(entry, warnings=diagnostics.warnings())
