"""A per-trace analysis of a trace that may be one rank of a job."""

from collections.abc import Callable
from typing import TYPE_CHECKING, TypeVar

from tracegraph.core.derived.selection import Selection
from tracegraph.core.model.trace import Trace

if TYPE_CHECKING:
    from tracegraph.core.job.summary import RankSummary
    from tracegraph.core.replay.rank import Change

R = TypeVar("R")


def may_be_in_a_job(trace: Trace, in_job: bool) -> bool:
    """`in_job` says that there are several files. The ranks of a merged file come from one."""
    return in_job or trace.shares_its_file


def with_summary(
    trace: Trace,
    analysis: Callable[[Trace], R],
    selection: Selection | None,
    in_job: bool,
    change: "Change | None" = None,
) -> "tuple[R, RankSummary | None]":
    """The result, and what the job needs of the trace if it may be one of several."""
    result = analysis(trace)
    if not may_be_in_a_job(trace, in_job):
        return result, None
    from tracegraph.core.job.summary import summarise

    return result, summarise(trace, selection, change=change)
