"""analyze, info and iterations."""

from functools import partial
from typing import TYPE_CHECKING, Annotated

from tracegraph.cli.options import Filters, Output, Rates, Reading, Traces, option, refuse

if TYPE_CHECKING:
    from tracegraph.cli.render.document import Block


def analyze(
    traces: Traces, filters: Filters, output: Output, reading: Reading, rates: Rates
) -> None:
    """Show where the time went, and what to do about it.

    Example: tracegraph analyze trace.json.gz
    """
    from tracegraph.cli import pipeline
    from tracegraph.cli.jobs import read_job
    from tracegraph.cli.snapshot_inputs import snapshots_in
    from tracegraph.core.base.results import to_dict
    from tracegraph.core.diagnosis import analyze as core

    found = pipeline.find(traces, reading, output.output)
    if dumped := snapshots_in(found, traces, output.output):
        from tracegraph.cli import snapshots

        refuse("a memory snapshot", rates)
        snapshots.analyze(dumped, filters, output, reading)
        return
    top = core.DEFAULT_TOP if output.top is None else output.top
    analysis = partial(core.analyze, selection=filters.selection, top=top, workload=rates.workload)
    batch, summaries = read_job(found, reading, filters.selection, analysis)
    job = None
    if summaries:
        from tracegraph.core.analyses.job.ranks import job_ranks
        from tracegraph.core.diagnosis.job import job_overview
        from tracegraph.core.job.matching import Job

        matched = Job(summaries)
        job = job_overview(matched, job_ranks(matched), [entry.result for entry in batch.entries])

    def blocks() -> "list[Block]":
        if job:
            from tracegraph.cli.views import job as job_view

            by_rank = {entry.rank: entry.result for entry in batch.entries}
            return job_view.overview(job, traces, output.top, by_rank)
        from tracegraph.cli.views import overview

        return pipeline.trace_blocks(batch, lambda result: overview.analysis(result, output.top))

    pipeline.emit(
        output,
        lambda: pipeline.traces_dict("analyze", batch, output.top) | {"job": to_dict(job)},
        blocks,
        lambda plain: pipeline.trace_rows(plain, "devices"),
    )
    pipeline.finish(reading, batch)


def iterations(traces: Traces, filters: Filters, output: Output, reading: Reading) -> None:
    """List the iterations, each with its time and split.

    Example: tracegraph iterations trace.json.gz --step-marker train_step
    """
    from tracegraph.cli import pipeline
    from tracegraph.cli.views import overview
    from tracegraph.core.analyses import iterations as core

    analysis = partial(core.iterations, selection=filters.selection)
    pipeline.run(
        "iterations", traces, reading, output, analysis, overview.iterations, "iterations.devices"
    )


def info(
    traces: Traces,
    output: Output,
    reading: Reading,
    header: Annotated[
        bool, option("--header", help="Read only the metadata ahead of the events.")
    ] = False,
) -> None:
    """Show what a trace holds: format, devices, streams, event counts.

    Example: tracegraph info --header huge.json.gz
    """
    from tracegraph.cli import pipeline
    from tracegraph.cli.snapshot_inputs import snapshots_in
    from tracegraph.cli.views import info as view
    from tracegraph.core.analyses import info as core
    from tracegraph.core.base.errors import UsageError

    found = pipeline.find(traces, reading, output.output)
    if dumped := snapshots_in(found, traces, output.output):
        from tracegraph.cli import snapshots

        if header:
            raise UsageError("--header does not apply to a memory snapshot")
        refuse("a memory snapshot, which has one row", output, "top")
        snapshots.info(dumped, output, reading)
        return
    if header:
        from tracegraph.parsers.run.headers import read_headers

        refuse("--header", reading, "capture", "communication", "not_communication", "scheduler")
        refuse("--header", output, "top")
        options, ranks = pipeline.read_options(reading), pipeline.wanted_ranks(reading)
        batch = pipeline.report_problems(read_headers(found, options, ranks))
    else:
        batch = pipeline.read(found, reading, core.info)
    csv = "declared_devices" if header else "devices.streams"
    pipeline.show("info", batch, output, view.info, csv)
    pipeline.finish(reading, batch)
