"""When the program may be stopped: once every rank has written its trace, or never will."""

from collections.abc import Callable, Sequence

from tracegraph.cli.recording.agent import protocol
from tracegraph.cli.recording.agent.protocol import Status

# The least time that a process which reports nothing new is waited for, once another has finished.
PATIENCE_S = 60.0


def stepping(statuses: Sequence[Status]) -> list[Status]:
    """The processes that the recording is about. Beside training, one that only calls a module helps."""
    trains = any(status.counted_by == protocol.BY_OPTIMIZER for status in statuses)
    return [s for s in statuses if not (trains and s.counted_by == protocol.BY_MODULE)]


def may_stop(
    statuses: Sequence[Status], quiet_s: float, is_running: Callable[[Status], bool]
) -> bool:
    """`quiet_s` is the time since any status changed."""
    ranks = stepping(statuses)
    # Where only the program's own profiler ran, the program is left to finish that.
    done = [s for s in ranks if s.state == protocol.COMPLETE or _failed_while_stepping(s)]
    pending = [s for s in ranks if s.state not in protocol.FINAL_STATES and is_running(s)]
    if not done or any(status.state == protocol.WRITING for status in pending):
        return False
    if quiet_s > max(PATIENCE_S, 2 * max(status.elapsed_s for status in done)):
        return True
    world_size = max(status.world_size or 1 for status in done)
    # A launcher may create the optimizer or try the model, but it has no rank.
    if any(s.rank is not None or (s.steps_seen and world_size == 1) for s in pending):
        return False
    seen = len({status.rank for status in ranks} - {None}) or 1
    if seen >= world_size:
        return True
    # The others are on machines with a tracegraph of their own, or are slow to start.
    has_local_ranks = seen >= max(status.local_world_size or 1 for status in done)
    return has_local_ranks and any(status.ran_on for status in done)


def _failed_while_stepping(status: Status) -> bool:
    return status.state == protocol.FAILED and status.steps_seen > 0
