"""Run a per-trace analysis, and keep what is needed to answer once for the job that the traces form."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING, TypeVar

from tracegraph.cli import pipeline
from tracegraph.cli.options import Reading
from tracegraph.core.analyses.job.rank_analysis import with_summary
from tracegraph.core.derived.selection import Selection
from tracegraph.core.model.trace import Trace
from tracegraph.parsers.run.inputs import InputFiles
from tracegraph.parsers.run.results import Results

if TYPE_CHECKING:
    from tracegraph.core.job.summary import RankSummary
    from tracegraph.core.replay.rank import Change

R = TypeVar("R")


def read_job(
    found: InputFiles,
    reading: Reading,
    selection: Selection | None,
    analysis: Callable[[Trace], R],
    change: "Change | None" = None,
) -> "tuple[Results[R], list[RankSummary]]":
    """The results, and the ranks' summaries. There are none unless the traces have several ranks."""
    function = partial(
        with_summary,
        analysis=analysis,
        selection=selection,
        in_job=len(found.sources) > 1,
        change=change,
    )
    both = pipeline.read(found, reading, function)
    summaries = [summary for entry in both.entries if (summary := entry.result[1])]
    is_job = len({summary.rank for summary in summaries} - {None}) > 1
    return both.mapped(lambda pair: pair[0]), summaries * is_job
