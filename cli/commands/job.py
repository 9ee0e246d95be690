"""ranks and collectives."""

from collections.abc import Callable, Sequence
from typing import Any

from tracegraph.cli.options import Filters, Output, Reading, Traces


def _run(
    command: str,
    traces: Sequence[str],
    filters: Filters,
    output: Output,
    reading: Reading,
    question: Callable[[Any, Any], Any],
) -> None:
    from tracegraph.cli import pipeline, printing
    from tracegraph.cli.render.data import flatten
    from tracegraph.cli.trace_files import TraceFiles
    from tracegraph.cli.views import job as views

    files = TraceFiles(pipeline.find(traces, reading, output.output), reading)
    result = question(files, filters.selection)
    printing.answer(
        command,
        result,
        output,
        lambda: getattr(views, command)(result, output.top),
        lambda plain: [flat for row in plain[command] for flat in flatten(row, ())],
        **printing.traces_dict(command, files.results.mapped(lambda _: {}), None),
    )
    pipeline.finish(reading, files.results)


def ranks(traces: Traces, filters: Filters, output: Output, reading: Reading) -> None:
    """Compare a job's ranks, and name the one that holds the others up.

    Example: tracegraph ranks traces/
    """
    from tracegraph.core.analyses.job.ranks import compare_ranks

    _run("ranks", traces, filters, output, reading, compare_ranks)


def collectives(traces: Traces, filters: Filters, output: Output, reading: Reading) -> None:
    """Show collectives by group and size: time, waiting and bandwidth.

    Example: tracegraph collectives traces/
    """
    from tracegraph.core.analyses.job.collectives import list_collectives

    _run("collectives", traces, filters, output, reading, list_collectives)
