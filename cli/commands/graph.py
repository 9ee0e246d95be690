"""critical-path and what-if."""

from functools import partial
from typing import Annotated

from tracegraph.cli.options import Filters, Output, Reading, Traces, option


def critical_path(
    traces: Traces,
    filters: Filters,
    output: Output,
    reading: Reading,
    segments: Annotated[
        bool, option("--segments", help="List the path piece by piece, in order of time.")
    ] = False,
) -> None:
    """Find the chain of work that sets the step's length.

    Example: tracegraph critical-path trace.json.gz
    """
    from tracegraph.cli import pipeline, printing
    from tracegraph.cli.jobs import read_job
    from tracegraph.cli.views import graph
    from tracegraph.core.analyses import critical_path as core

    analysis = partial(core.critical_path, selection=filters.selection, segments=segments)
    csv = "iterations.segments" if segments else "iterations.by_cause"
    batch, summaries = read_job(
        pipeline.find(traces, reading, output.output), reading, filters.selection, analysis
    )
    job, blocks = None, None
    if summaries:
        from tracegraph.cli.views import job_graph
        from tracegraph.core.analyses.job.critical_path import job_path
        from tracegraph.core.job.matching import Job

        job = job_path(Job(summaries))
        blocks = None if segments else job_graph.critical_path(job, output.top)
    printing.show("critical-path", batch, output, graph.critical_path, csv, {"job": job}, blocks)
    pipeline.finish(reading, batch)


def what_if(
    traces: Traces,
    filters: Filters,
    output: Output,
    reading: Reading,
    speedup: Annotated[
        list[str] | None,
        option(
            "--speedup",
            metavar="REGEX=N",
            help="Make these kernels, ops or this family N times as fast.",
        ),
    ] = None,
    remove: Annotated[
        list[str] | None,
        option("--remove", metavar="REGEX", help="Make these kernels or ops take no time."),
    ] = None,
    no_host_overhead: Annotated[
        bool, option("--no-host-overhead", help="No dispatch cost, as with CUDA graphs.")
    ] = False,
    no_data_loading: Annotated[
        bool, option("--no-data-loading", help="Every batch is ready at once.")
    ] = False,
    no_communication: Annotated[
        bool, option("--no-communication", help="Collectives take no time.")
    ] = False,
    no_host_syncs: Annotated[
        bool, option("--no-host-syncs", help="The host never waits for the device.")
    ] = False,
    python_frames: Annotated[
        bool, option("--python-frames", help="Let --speedup and --remove match Python frames.")
    ] = False,
    fix_rank: Annotated[
        list[str] | None,
        option("--fix-rank", metavar="N", help="In a job, these ranks run like their peers."),
    ] = None,
    balance: Annotated[
        bool, option("--balance", help="In a job, each rank has the mean compute.")
    ] = False,
    network: Annotated[
        float | None,
        option("--network", metavar="N", help="In a job, transfers are N times as fast."),
    ] = None,
    on_rank: Annotated[
        list[str] | None,
        option("--on-rank", metavar="N", help="In a job, make the change on only these ranks."),
    ] = None,
) -> None:
    """Estimate the step time after a change, before making it.

    Example: tracegraph what-if trace.json.gz --speedup 'gemm=2' --no-data-loading
    """
    from tracegraph.cli import pipeline, printing
    from tracegraph.cli.jobs import read_job
    from tracegraph.cli.views import graph
    from tracegraph.core.analyses.job import changes
    from tracegraph.core.base.errors import UsageError
    from tracegraph.core.diagnosis import what_if as core

    own = core.asked_change(
        [core.parse_speedup(text) for text in speedup or ()],
        remove or (),
        python_frames,
        no_host_overhead=no_host_overhead,
        no_data_loading=no_data_loading,
        no_communication=no_communication,
        no_host_syncs=no_host_syncs,
    )
    change = changes.JobChange(
        own=own,
        fix_ranks=tuple(sorted(pipeline.listed_ranks(fix_rank, "--fix-rank"))),
        balance=balance,
        network=network,
        on_ranks=tuple(sorted(pipeline.listed_ranks(on_rank, "--on-rank"))),
    )
    found = pipeline.find(traces, reading, output.output)
    analysis = partial(
        changes.predict_rank,
        selection=filters.selection,
        change=change,
        in_job=len(found.sources) > 1,
    )
    batch, summaries = read_job(found, reading, filters.selection, analysis, own)
    changes.require_matches(entry.result.matches for entry in batch.entries if entry.result.matches)
    job, blocks = None, None
    if summaries:
        from tracegraph.cli.views import job_graph
        from tracegraph.core.analyses.job.what_if import predict
        from tracegraph.core.job.matching import Job

        job = predict(Job(summaries), change)
        blocks = job_graph.what_if(job, output.top)
    elif change.needs_a_job:
        raise UsageError(
            "--fix-rank, --balance, --network and --on-rank need the traces of several ranks. "
            "Give the job's directory."
        )
    printing.show("what-if", batch, output, graph.what_if, "scenarios", {"job": job}, blocks)
    pipeline.finish(reading, batch)
