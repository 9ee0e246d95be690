"""When the program may be stopped: once every rank has written its trace, or never will."""

from collections.abc import Callable, Sequence

from tracegraph.cli.recording.agent import protocol
from tracegraph.cli.recording.agent.protocol import Status
from tracegraph.cli.recording.roster import Roster, ranks_without_step

# The least time that a process which reports nothing new is waited for, once another has finished.
PATIENCE_S = 60.0
_NO_ROSTER = Roster()


def stepping(statuses: Sequence[Status]) -> list[Status]:
    """The processes that the recording is about. Beside training, one that only calls a module helps."""
    trains = any(status.counted_by == protocol.BY_OPTIMIZER for status in statuses)
    return [s for s in statuses if not (trains and s.counted_by == protocol.BY_MODULE)]


def may_stop(
    statuses: Sequence[Status],
    quiet_s: float,
    is_running: Callable[[Status], bool],
    roster: Roster = _NO_ROSTER,
) -> bool:
    """`quiet_s` is the time since any recording made progress."""
    ranks = stepping(statuses)
    done = list(filter(_is_done, ranks))
    pending = _pending(ranks, is_running)
    if not done or any(status.state == protocol.WRITING for status in pending):
        return False
    if quiet_s > max(PATIENCE_S, 2 * max(status.elapsed_s for status in done)):
        return True
    if pending or roster.late:
        return False
    if not ranks_without_step(ranks):
        return True
    # The others have a tracegraph of their own. A step's collectives show that they have written.
    parked = [status for status in done if status.state == protocol.COMPLETE and is_running(status)]
    return roster.is_all_started and all(status.steps_after_trace for status in parked)


def needed_for_another_step(
    statuses: Sequence[Status],
    quiet_s: float,
    is_running: Callable[[Status], bool],
    roster: Roster,
) -> list[Status]:
    """The parked ranks that an unfinished one may be waiting for.

    Each further step takes the program nearer to saving something, so a late rank is no reason.
    """
    ranks = stepping(statuses)
    parked = [status for status in ranks if status.state == protocol.COMPLETE]
    pending = _pending(ranks, is_running)
    if not pending and not roster.late and roster.is_all_started:
        return [status for status in parked if not status.steps_after_trace]
    halfway = [s for s in pending if s.steps_seen and s.state != protocol.WRITING]
    # Without a process group, ranks seldom depend on each other.
    may_be_blocked = (
        any(status.in_process_group for status in halfway)
        or any(status.steps_after_trace for status in parked)
        or quiet_s > PATIENCE_S / 2
    )
    return parked if halfway and may_be_blocked else []


def _pending(ranks: Sequence[Status], is_running: Callable[[Status], bool]) -> list[Status]:
    """A launcher may create the optimizer or try the model, but it has no rank."""
    has_ranks = any((status.world_size or 1) > 1 for status in ranks if _is_done(status))
    return [
        status
        for status in ranks
        if status.state not in protocol.FINAL_STATES and is_running(status)
        if status.rank is not None
        or status.state == protocol.WRITING
        or (status.steps_seen and not has_ranks)
    ]


def _is_done(status: Status) -> bool:
    """Where only the program's own profiler ran, the program is left to finish that."""
    if status.state == protocol.ENDED_EARLY:
        return status.steps_after_trace > 0  # its loop has moved to another thread
    if status.state == protocol.FAILED:
        return status.steps_seen > 0
    return status.state == protocol.COMPLETE
