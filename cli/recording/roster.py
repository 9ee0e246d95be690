"""Which ranks the command has started, including those that have not run a step yet."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

from tracegraph.cli.recording.agent import flags, places
from tracegraph.cli.recording.agent.protocol import Status


@dataclass(frozen=True, kw_only=True)
class Roster:
    # Places in the job, such as RANK=3, at which a process has started and none has run a step.
    without_step: frozenset[str] = frozenset()
    late: frozenset[str] = frozenset()  # those of them whose process is still running
    # Whether the job's other ranks, if it has any, are not this command's to start.
    is_all_started: bool = False


def load(
    control: str, ranks: Sequence[Status], command_pid: int, is_running: Callable[[str, int], bool]
) -> Roster:
    announced = [
        (host, int(pid), place) for host, pid, place in flags.subjects(flags.PLACE, control)
    ]
    stepped = [status for status in ranks if status.steps_seen]
    stepped_processes = {(status.host, status.pid) for status in stepped}
    # A worker inherits its rank's place, and a launcher may have inherited tracegraph's.
    accounted = {place for host, pid, place in announced if (host, pid) in stepped_processes}
    is_spawned = any(place.startswith(places.SPAWNED) for place in accounted)
    accounted |= {places.label("RANK", status.rank) for status in stepped}
    accounted |= set(places.in_environment())
    waiting = [(host, pid, place) for host, pid, place in announced if place not in accounted]
    local_size = max((status.local_world_size or 0 for status in stepped), default=0)
    if any(status.in_process_group for status in stepped):
        is_all_started = True  # no rank joins the group before all have started
    elif any(status.host != flags.MACHINE for status in stepped):
        is_all_started = False  # the launcher reaches other machines, and one may be slow
    elif local_size:
        is_all_started = len({status.rank for status in stepped}) >= local_size
    else:
        is_one_rank = (flags.MACHINE, command_pid) in stepped_processes or any(
            places.label("RANK", status.rank) in places.in_environment() for status in stepped
        )
        is_all_started = is_one_rank or is_spawned
    return Roster(
        without_step=frozenset(place for _, _, place in waiting),
        late=frozenset(place for host, pid, place in waiting if is_running(host, pid)),
        is_all_started=is_all_started,
    )


def ranks_without_step(ranks: Sequence[Status]) -> list[int]:
    world_size = max((status.world_size or 0 for status in ranks if status.steps_seen), default=0)
    stepped = {status.rank for status in ranks if status.steps_seen}
    return [] if None in stepped else [rank for rank in range(world_size) if rank not in stepped]


def lost_ranks(ranks: Sequence[Status], roster: Roster) -> list[int]:
    """Those of `ranks_without_step` that are not another machine's to record."""
    return [
        rank
        for rank in ranks_without_step(ranks)
        if not roster.is_all_started or places.label("RANK", rank) in roster.without_step
    ]
