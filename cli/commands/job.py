"""ranks and collectives."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import TYPE_CHECKING, Any

from tracegraph.cli.options import Filters, Output, Reading, Traces

if TYPE_CHECKING:
    from tracegraph.core.derived.selection import Selection
    from tracegraph.core.job.summary import RankSummary
    from tracegraph.core.model.trace import Trace


def _summary(trace: "Trace", selection: "Selection", replays: bool, in_job: bool) -> "RankSummary":
    """A rank by itself holds nobody up, so it needs no graph."""
    from tracegraph.core.analyses.job.rank_analysis import may_be_in_a_job
    from tracegraph.core.job.summary import summarise

    return summarise(trace, selection, with_graph=replays and may_be_in_a_job(trace, in_job))


def _run(
    command: str,
    traces: Sequence[str],
    filters: Filters,
    output: Output,
    reading: Reading,
    analysis: Callable[[Any], Any],
) -> None:
    from tracegraph.cli import pipeline, printing
    from tracegraph.cli.render.data import flatten
    from tracegraph.cli.views import job as views
    from tracegraph.core.base.results import to_dict
    from tracegraph.core.job.matching import Job

    found = pipeline.find(traces, reading, output.output)
    summary = partial(
        _summary,
        selection=filters.selection,
        replays=command == "ranks",
        in_job=len(found.sources) > 1,
    )
    batch = pipeline.read(found, reading, summary)
    result = analysis(Job([entry.result for entry in batch.entries]))
    inputs = printing.traces_dict(command, batch.mapped(lambda _: {}), None)
    printing.emit(
        output,
        lambda: printing.schema(command) | to_dict(result, output.top) | inputs,
        lambda: getattr(views, command)(result, output.top),
        lambda plain: [flat for row in plain[command] for flat in flatten(row, ())],
    )
    pipeline.finish(reading, batch)


def ranks(traces: Traces, filters: Filters, output: Output, reading: Reading) -> None:
    """Compare a job's ranks, and name the one that holds the others up.

    Example: tracegraph ranks traces/
    """
    from tracegraph.core.analyses.job.ranks import job_ranks

    _run("ranks", traces, filters, output, reading, job_ranks)


def collectives(traces: Traces, filters: Filters, output: Output, reading: Reading) -> None:
    """Show collectives by group and size: time, waiting and bandwidth.

    Example: tracegraph collectives traces/
    """
    from tracegraph.core.analyses.job.collectives import job_collectives

    _run("collectives", traces, filters, output, reading, job_collectives)
