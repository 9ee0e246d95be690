"""Find and read the flight-recorder dumps of one job."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tracegraph.cli import pipeline, streams
from tracegraph.core.base.errors import UsageError
from tracegraph.core.model.flight import Dump
from tracegraph.parsers.io.discovery import discover
from tracegraph.parsers.io.limits import MAX_UNPACKED_BYTES
from tracegraph.parsers.run.batch import Batch, Entry
from tracegraph.parsers.run.isolation import read_each
from tracegraph.parsers.sidecars import flight, pickles

EXPECTED = "Expected a file for each rank, with the rank at the end of its name, such as trace_7."


def _may_be_a_dump(head: bytes, name: str) -> bool:
    """A rank that dies while writing leaves an empty or a cut file."""
    is_cut = not head or pickles.is_pickle(head)
    return flight.is_dump(head) or (is_cut and flight.rank_of(name) is not None)


def _one_for_each_rank(entries: Sequence[Entry[Dump]]) -> list[Entry[Dump]]:
    """Of a pickle and its JSON twin, the pickle has the stacks."""
    kept: dict[int, Entry[Dump]] = {}
    for entry in sorted(entries, key=lambda entry: ".json" in os.path.basename(entry.path)):
        if (rank := flight.rank_of(entry.path)) is None:
            raise UsageError(f"{entry.path}: its rank is unknown. {EXPECTED}")
        first = kept.setdefault(rank, replace(entry, rank=rank))
        if entry.path not in (first.path, f"{first.path}.json"):
            raise UsageError(
                f"{first.path} and {entry.path} are both of rank {rank}. Give one job's dumps."
            )
    return list(kept.values())


def read_dumps(paths: Sequence[str], target: Path | None) -> Batch[Dump]:
    """A damaged dump counts as a missing one. A path that leads to none is an error."""
    found = discover(paths, _may_be_a_dump)
    if unusable := [(path, why) for path, why in found.failed if path in paths]:
        path, why = unusable[0]
        is_empty = why.startswith("it holds no trace")
        raise UsageError(
            f"{path}: {f'it holds no flight-recorder dump. {EXPECTED}' if is_empty else why}"
        )
    streams.check_target(target, (source.file for source in found.sources))
    batch = Batch.join(found, read_each(found.sources, flight.read_dump, MAX_UNPACKED_BYTES))
    if not batch.entries and not batch.failed:
        raise UsageError(f"no flight-recorder dump was found. {EXPECTED}")
    batch.entries = _one_for_each_rank(batch.entries)
    return pipeline.report_problems(batch)
