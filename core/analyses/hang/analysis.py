"""A job's flight-recorder dumps, joined: who holds the others up, where, and why."""

from collections.abc import Iterator, Mapping

from tracegraph.core.analyses.hang.chain import find_links, with_depths
from tracegraph.core.analyses.hang.mismatches import find_mismatches
from tracegraph.core.analyses.hang.results import Hang, RankState
from tracegraph.core.analyses.hang.table import Table
from tracegraph.core.analyses.hang.verdict import Evidence, judge
from tracegraph.core.analyses.hang.waits import find_waits
from tracegraph.core.job.presence import missing_ranks
from tracegraph.core.model.flight import Dump


def _rank_state(table: Table, rank: int) -> RankState:
    dump, first = table.dumps[rank], table.first_row[rank]
    last = first + len(dump) - 1
    stack, owner = table.place(last) if len(dump) else ((), None)
    return RankState(
        rank=rank,
        entry_count=len(dump),
        unfinished_count=int((~table.is_finished[first : last + 1]).sum()),
        is_wrapped=dump.first_record_id > 0,
        last_name=table.calls[table.call[last]].name if len(dump) else None,
        last_group=table.groups[table.group[last]].name if len(dump) else None,
        last_seq_id=int(table.sequence[last]) if len(dump) else None,
        last_owner=owner,
        last_stack=stack,
    )


def _notes(seen: Evidence) -> Iterator[str]:
    if not seen.table.is_world_stated:
        yield (
            f"The dumps do not state the world size, so it is taken to be {seen.table.world_size}. "
            "If higher ranks wrote no dump, give --world-size."
        )
    if seen.waits and not any(wait.stack for wait in seen.waits):
        yield "These dumps hold no stacks."


def hang(dumps: Mapping[int, Dump], *, world_size: int | None = None) -> Hang:
    """`dumps` are by rank, and there must be at least one."""
    table = Table(dumps, world_size)
    pending = find_waits(table)
    wait_at = {(each.group, each.wait.collective_seq_id): i for i, each in enumerate(pending)}
    seen = Evidence(
        table=table,
        waits=[each.wait for each in pending],
        links=find_links(pending),
        mismatches=[
            (mismatch, wait_at.get((group, mismatch.collective_seq_id)))
            for group, mismatch in find_mismatches(table)
        ],
        no_dump=missing_ranks(dumps, table.world_size),
    )
    verdict = judge(seen)
    unseen = (r for wait in seen.waits for r in (*wait.no_dump_ranks, *wait.overwritten_ranks))
    return Hang(
        verdict=verdict.code,
        explanation=verdict.explanation,
        remedy=verdict.remedy,
        culprit_ranks=tuple(sorted(verdict.culprits)),
        suspect_ranks=tuple(sorted({*verdict.suspects, *unseen}.difference(verdict.culprits))),
        no_dump_ranks=tuple(seen.no_dump),
        world_size=table.world_size,
        versions=tuple(sorted({dump.version for dump in dumps.values()})),
        stuck_in=None if verdict.wait is None else seen.waits[verdict.wait],
        chain=with_depths(seen.links, verdict.culprits),
        waits=tuple(seen.waits),
        mismatches=tuple(mismatch for mismatch, _ in seen.mismatches),
        ranks=tuple(_rank_state(table, rank) for rank in table.dumps),
        notes=tuple(_notes(seen)),
    )
