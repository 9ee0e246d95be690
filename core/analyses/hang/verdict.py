"""Why the job hangs, and who is to blame, as far as the dumps show."""

from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from tracegraph.core.analyses.hang.chain import in_cycles
from tracegraph.core.analyses.hang.results import Link, Mismatch, Wait
from tracegraph.core.analyses.hang.table import Table
from tracegraph.core.job.presence import ranks_text

HEALTHY, NEVER_ARRIVED, NO_DUMP, DEADLOCK = "healthy", "never_arrived", "no_dump", "deadlock"
WRAPPED, ALL_ARRIVED, UNKNOWN = "wrapped", "all_arrived", "unknown"

_BIGGER_RING = "Raise TORCH_FR_BUFFER_SIZE, or dump sooner after the hang begins."
_DIFFERS = {"operation": "the operation", "dtype": "the data type", "size": "the size"}


@dataclass(frozen=True, kw_only=True)
class Evidence:
    table: Table
    waits: Sequence[Wait]
    links: Sequence[Link]
    mismatches: Sequence[tuple[Mismatch, int | None]]  # each with the wait that it is in
    no_dump: Sequence[int]

    @property
    def idle(self) -> set[int]:
        """The ranks that have a dump, and wait nowhere."""
        waiting = {r for wait in self.waits for r in (*wait.waiting_ranks, *wait.overwritten_ranks)}
        return self.table.dumps.keys() - waiting

    @property
    def absent(self) -> set[int]:
        return self.idle & {rank for wait in self.waits for rank in wait.absent_ranks}


def _largest(links: Iterable[Link]) -> Link | None:
    return max(links, key=lambda link: len(link.ranks), default=None)


class HangCause(NamedTuple):
    code: str
    explanation: str
    remedy: str | None = None
    wait: int | None = None
    culprits: Collection[int] = ()
    suspects: Collection[int] = ()


def group_text(place: Wait | Mismatch) -> str:
    is_described = place.description not in ("", "undefined")
    return f"group {place.group}" + (f" ({place.description})" if is_described else "")


def wait_text(wait: Wait) -> str:
    number = "" if wait.collective_seq_id is None else f" #{wait.collective_seq_id}"
    return f"{wait.name}{number} of {group_text(wait)}"


def _mismatch_verdict(
    mismatches: Sequence[tuple[Mismatch, int | None]], absent: set[int]
) -> HangCause:
    first, wait = mismatches[0]
    who = "The ranks disagree"
    if first.odd_ranks:
        who = f"{ranks_text(first.odd_ranks).capitalize()} disagreed with the others"
    text = (
        f"{who} on {_DIFFERS[first.kind]} of collective #{first.collective_seq_id} of "
        f"{group_text(first)}."
    )
    if first.is_finished:
        text += " It ended on every rank, so it failed or gave wrong results."
    if not first.odd_ranks:
        text += " There is no majority, so the dumps do not show who is wrong."
    return HangCause(
        f"{first.kind}_mismatch",
        text,
        "Compare the calls below. TORCH_DISTRIBUTED_DEBUG=DETAIL makes PyTorch check each one.",
        wait,
        {rank for each, _ in mismatches for rank in each.odd_ranks} | absent,
        {r for each, _ in mismatches if not each.odd_ranks for v in each.variants for r in v.ranks},
    )


def _stuck_in_a_mismatch(seen: Evidence) -> HangCause | None:
    stuck = [pair for pair in seen.mismatches if pair[1] is not None]
    return _mismatch_verdict(stuck, seen.absent) if stuck else None


def _other_mismatch(seen: Evidence) -> HangCause | None:
    return _mismatch_verdict(seen.mismatches, set()) if seen.mismatches else None


def _never_arrived(seen: Evidence) -> HangCause | None:
    if not (culprits := seen.absent):
        return None
    lacking = [i for i, wait in enumerate(seen.waits) if not culprits.isdisjoint(wait.absent_ranks)]
    near = [link for link in seen.links if link.wait in lacking]
    link = _largest([link for link in near if culprits.issuperset(link.waits_for)] or near)
    index = link.wait if link else lacking[0]
    wait = seen.waits[index]
    who = ranks_text(culprits.intersection(wait.absent_ranks)).capitalize()
    text = f"{who} never arrived at {wait_text(wait)}."
    if elsewhere := culprits.difference(wait.absent_ranks):
        text += f" Other ranks wait for {ranks_text(elsewhere)}."
    if wait.has_ended:
        text += " It has ended on the others, which takes a timeout or an error."
    remedy = (
        f"Nothing that was recorded holds up {ranks_text(culprits)}. Read the log there, or run "
        "`py-spy dump`: look for an exception, a stuck data loader, or a branch that skips the call."
    )
    return HangCause(NEVER_ARRIVED, text, remedy, index, culprits)


def _deadlock(seen: Evidence) -> HangCause | None:
    cycle = in_cycles(seen.links)
    if (link := _largest(cycle)) is None:
        return None
    ranks = {rank for each in cycle for rank in each.ranks}
    odd = ranks.difference(link.ranks)
    has_majority = len(odd) < len(link.ranks)
    other = next(each for each in cycle if not set(each.ranks).isdisjoint(link.waits_for))
    return HangCause(
        DEADLOCK,
        f"The ranks wait for each other in a circle: {ranks_text(link.ranks)} in "
        f"{wait_text(seen.waits[link.wait])}, but {ranks_text(other.ranks)} in "
        f"{wait_text(seen.waits[other.wait])}.",
        "Make every rank issue its collectives, sends and receives in the same order.",
        link.wait,
        odd if has_majority else (),
        () if has_majority else ranks,
    )


def _no_dump(seen: Evidence) -> HangCause | None:
    """Blame ranks without a dump, but only if all others arrived: they may be waiting too."""
    unexplained = [
        link
        for link in seen.links
        for wait in [seen.waits[link.wait]]
        if wait.no_dump_ranks and not wait.absent_ranks and not wait.overwritten_ranks
    ]
    if (link := _largest(unexplained)) is None:
        return None
    wait = seen.waits[link.wait]
    if 2 * len(seen.no_dump) > seen.table.world_size:
        return HangCause(
            UNKNOWN,
            f"{ranks_text(link.ranks).capitalize()} stopped in {wait_text(wait)}, but most ranks "
            "have no dump, so the cause is unknown.",
            "Gather the dumps of every host in one folder.",
            link.wait,
        )
    culprits = {rank for each in unexplained for rank in seen.waits[each.wait].no_dump_ranks}
    return HangCause(
        NO_DUMP,
        f"There is no dump of {ranks_text(culprits)}, and every other member has arrived at "
        f"{wait_text(wait)}.",
        "A rank that crashes or is killed writes no dump. Read its log and its host's kernel log, "
        "and check that its file was not left behind.",
        link.wait,
        culprits,
    )


def _unexplained(seen: Evidence) -> HangCause | None:
    link = _largest(each for each in seen.links if not each.waits_for)
    if (link := link or _largest(seen.links)) is None:
        return None
    wait = seen.waits[link.wait]
    stopped = f"{ranks_text(wait.waiting_ranks).capitalize()} stopped in {wait_text(wait)}"
    if wait.overwritten_ranks:
        text = (
            f"{stopped}. The ring of {ranks_text(wait.overwritten_ranks)} has wrapped, and no "
            "longer shows whether that call was made."
        )
        return HangCause(WRAPPED, text, _BIGGER_RING, link.wait, (), wait.overwritten_ranks)
    if wait.is_start_overwritten:
        text = f"{stopped}, but the ring has wrapped, and the call where this began may be gone."
        return HangCause(WRAPPED, text, _BIGGER_RING, link.wait)
    if not wait.has_known_members:
        text = f"{stopped}. The dumps do not list that group's members, so the cause is unknown."
        remedy = "Check whether a rank that waits nowhere belongs to the group."
        return HangCause(UNKNOWN, text, remedy, link.wait, (), {*seen.idle, *seen.no_dump})
    text = f"{stopped}. Every member has arrived, so the dumps blame no rank."
    if wait.not_started_ranks:
        text += f" It has yet to start on the device of {ranks_text(wait.not_started_ranks)}."
    remedy = (
        "Suspect the network, a device, or an earlier kernel that never ends; NCCL_DEBUG=INFO "
        "helps. If the job was running, this collective may just have been in flight."
    )
    return HangCause(ALL_ARRIVED, text, remedy, link.wait, (), wait.not_started_ranks)


def _nothing_unfinished(seen: Evidence) -> HangCause:
    dumps = seen.table.dumps
    busy = {
        rank
        for rank, dump in dumps.items()
        if any(status.last_completed < status.last_enqueued for status in dump.status.values())
        if dump.first_record_id or not len(dump)
    }
    if busy:
        text = f"The counters of {ranks_text(busy)} show unfinished work, but its entries are gone."
        return HangCause(WRAPPED, text, _BIGGER_RING, None, (), busy)
    if not any(len(dump) or dump.status for dump in dumps.values()):
        remedy = "Set TORCH_FR_BUFFER_SIZE, to 2000 for instance, before the job starts."
        return HangCause(UNKNOWN, "The dumps are empty: nothing was recorded.", remedy)
    if seen.no_dump:
        text = f"No rank with a dump is waiting, but there is none of {ranks_text(seen.no_dump)}."
        return HangCause(UNKNOWN, text, "Gather every rank's dump.", None, (), seen.no_dump)
    return HangCause(HEALTHY, "No rank is waiting in a recorded call, and the ranks agree on all.")


# The first that applies is the verdict.
_TESTS = (_stuck_in_a_mismatch, _never_arrived, _deadlock, _no_dump, _other_mismatch, _unexplained)


def judge(seen: Evidence) -> HangCause:
    return next(filter(None, (test(seen) for test in _TESTS)), None) or _nothing_unfinished(seen)
