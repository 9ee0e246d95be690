"""report."""

from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

from tracegraph.cli.options import Filters, Reading, Traces, option

if TYPE_CHECKING:
    from tracegraph.core.analyses.analyze import Analysis
    from tracegraph.core.analyses.compare.samples import RankSamples
    from tracegraph.core.analyses.job.summary import RankSummary
    from tracegraph.core.derived.selection import Selection
    from tracegraph.core.model.trace import Trace

MAX_PROBLEMS = 20


def _first_look(
    trace: "Trace", selection: "Selection", compared: bool, in_job: bool
) -> "tuple[Analysis, RankSummary, RankSamples | None]":
    from tracegraph.core.analyses.analyze import analyze
    from tracegraph.core.analyses.compare.samples import rank_samples
    from tracegraph.core.analyses.job.rank_analysis import may_be_in_a_job
    from tracegraph.core.analyses.job.summary import summarise

    summary = summarise(trace, selection, with_graph=may_be_in_a_job(trace, in_job))
    samples = rank_samples(trace, selection) if compared else None
    return analyze(trace, selection), summary, samples


def report(
    traces: Traces,
    filters: Filters,
    reading: Reading,
    output: Annotated[
        Path, option("--output", "-o", metavar="FILE", help="Default: report.html.")
    ] = Path("report.html"),
    baseline: Annotated[
        str | None,
        option("--baseline", metavar="FILE", help="Add what changed since this baseline or trace."),
    ] = None,
) -> None:
    """Write everything into one HTML file that opens offline.

    Example: tracegraph report traces/ -o report.html
    """
    from tracegraph.cli import pipeline, streams
    from tracegraph.cli.render.document import Block, Text
    from tracegraph.cli.report import html, sections
    from tracegraph.cli.sides import SideReader
    from tracegraph.cli.snapshot_inputs import snapshots_in
    from tracegraph.cli.two_pass import TwoPass
    from tracegraph.cli.views import compare
    from tracegraph.cli.views import job as job_views
    from tracegraph.core.analyses.compare.baseline import combine
    from tracegraph.core.analyses.compare.diff import diff
    from tracegraph.core.analyses.job.matching import Job
    from tracegraph.core.analyses.job.overview import job_overview
    from tracegraph.core.derived.selection import Scope

    found, sides = pipeline.find(traces, output), SideReader(filters, reading, [output])
    if dumped := snapshots_in(found, traces, output):
        from tracegraph.cli import snapshots

        snapshots.report(dumped, filters, reading, output, baseline)
        return
    base = (
        None
        if baseline is None
        else sides.stored(baseline, required=True) or sides.measure([baseline])
    )
    selection = sides.filters.selection
    read = TwoPass(
        found,
        sides.reading,
        partial(
            _first_look, selection=selection, compared=bool(base), in_job=len(found.sources) > 1
        ),
    )
    entries = read.batch.entries
    analyses, summaries, samples = zip(*(entry.result for entry in entries), strict=True)

    focus, more = entries[0], []
    opening: list[Block] = sections.trace_findings(analyses[0])
    if len({entry.rank for entry in entries} - {None}) > 1:
        job = job_overview(summaries, analyses)
        late = job.straggler.rank if job.straggler else focus.rank
        focus = next(entry for entry in entries if entry.rank == late)
        opening = job_views.overview(job, traces, 0)
        more.append(sections.job_section(Job(summaries), analyses))
    if len(entries) > 1:
        shown = pipeline.entry_title(focus, entries)
        opening.append(
            Text(f"From Iterations on, this report shows {shown}. --rank picks another.", "faint")
        )
    problems = [f"{path}: {why}" for path, why in read.batch.failed]
    problems += [
        f"{e.path}: {w.message} [{w.code}, count {w.count:,}]" for e in entries for w in e.warnings
    ]
    opening += [Text(f"Warning: {problem}", "bad") for problem in problems[:MAX_PROBLEMS]]
    if len(problems) > MAX_PROBLEMS:
        opening.append(
            Text(f"{len(problems) - MAX_PROBLEMS:,} more warnings are not shown.", "bad")
        )
    title = " ".join(Path(path).name or path for path in traces[:3]) + " ..." * (len(traces) > 3)
    if base is not None:
        changes = compare.diff(diff(base, combine(samples)), 30, str(baseline), title)
        more.insert(0, html.Section("changes", "Changes", changes))

    details = sections.trace_sections(Scope.of(read.trace(focus), selection), focus.result[0])
    streams.write(
        html.page(title, [html.Section("findings", "Findings", opening), *more, *details]), output
    )
    if str(output) != "-":
        streams.write(f"Wrote {output}\n", None)
    pipeline.finish(reading, read.batch)
