"""The report of traces: read them all, choose those that get views of their own, and write it."""

from collections.abc import Iterable, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import NamedTuple

from tracegraph.cli import pipeline
from tracegraph.cli.comparison import Side, SideReader
from tracegraph.cli.report import html
from tracegraph.cli.report import job as job_report
from tracegraph.cli.report.changes import changes_view
from tracegraph.cli.report.html import PackedTrace
from tracegraph.cli.report.inputs import InputNames
from tracegraph.cli.report.model import View
from tracegraph.cli.report.trace import packed_trace
from tracegraph.core.analyses.job.rank_analysis import may_be_in_a_job
from tracegraph.core.analyses.job.ranks import Ranks, job_ranks
from tracegraph.core.base.errors import UsageError
from tracegraph.core.compare.baseline import Baseline, KindPatterns
from tracegraph.core.compare.diff import Diff, diff
from tracegraph.core.compare.samples import RankSamples, rank_samples
from tracegraph.core.compare.sides import Unmeasured, measured
from tracegraph.core.derived.selection import Scope, Selection
from tracegraph.core.diagnosis.analyze import Analysis, analyze
from tracegraph.core.diagnosis.job import job_overview
from tracegraph.core.job.matching import Job
from tracegraph.core.job.summary import RankSummary, summarise
from tracegraph.core.model.trace import Trace
from tracegraph.parsers.run.inputs import InputFiles
from tracegraph.parsers.run.results import Entry
from tracegraph.parsers.run.two_pass import TwoPass

MAX_TRACES = 8
# The first traces are the straggler and its peer. Further ones are added while there is room.
FIRST_TRACES, FIRST_SLICES, FURTHER_SLICES = 2, 120_000, 40_000
MAX_PACKED_BYTES = 8_500_000


class FirstLook(NamedTuple):
    analysis: Analysis
    summary: RankSummary
    samples: RankSamples | None


def _first_look(
    trace: Trace, selection: Selection, compared: Selection | None, in_job: bool
) -> FirstLook:
    summary = summarise(trace, selection, with_graph=may_be_in_a_job(trace, in_job))
    samples = rank_samples(trace, compared) if compared else None
    return FirstLook(analyze(trace, selection), summary, samples)


def _label(entry: Entry[FirstLook], ranks: Ranks | None, at: int) -> str:
    if ranks is None:
        return entry.path + f" (rank {entry.rank})" * (entry.rank is not None)
    if entry.rank is None:
        return entry.path
    has_runs = any(row.run for row in ranks.ranks)
    is_late = at in job_report.stragglers(ranks)
    return f"rank {entry.rank}" + f", run {entry.run}" * has_runs + " (straggler)" * is_late


def _zero_ns(ranks: Ranks | None, summaries: Sequence[RankSummary], at: int) -> int | None:
    offset_ns = ranks.ranks[at].clock_offset_ns if ranks else None
    if ranks is None or offset_ns is None or ranks.ranks[at].run:
        return None
    return summaries[at].zero_ns - offset_ns - summaries[0].zero_ns


def _packed(
    read: TwoPass[FirstLook],
    selection: Selection,
    order: Iterable[int],
    ranks: Ranks | None,
    inputs: InputNames,
) -> dict[int, PackedTrace]:
    """By position in the input, as many of `order` as fit."""
    entries, shared_steps = read.results.entries, list[int]()
    summaries = [entry.result.summary for entry in entries]
    found: dict[int, PackedTrace] = {}
    for at in list(dict.fromkeys(order))[:MAX_TRACES]:
        entry, is_first = entries[at], len(found) < FIRST_TRACES
        trace = read.trace(entry)
        packed, steps = packed_trace(
            Scope.of(trace, selection),
            entry.result.analysis,
            label=_label(entry, ranks, at),
            inputs=inputs,
            most_slices=FIRST_SLICES if is_first else FURTHER_SLICES,
            more_views=[] if ranks else job_report.collectives_view(Job([summaries[at]])),
            in_job=ranks is not None,
            shared_steps=shared_steps,
        )
        trace.forget()
        size = sum(len(each.packed) for each in (*found.values(), packed))
        if found and size > MAX_PACKED_BYTES:
            break
        found[at] = replace(packed, zero_ns=_zero_ns(ranks, summaries, at))
        shared_steps = shared_steps or steps * (ranks is not None)
    return found


def _changes(
    read: TwoPass[FirstLook], sampled: Selection, new: InputFiles, base: Side, sides: SideReader
) -> Diff:
    def sample(selection: Selection, _: KindPatterns) -> list[RankSamples]:
        if selection == sampled:
            return [entry.result.samples for entry in read.results.entries if entry.result.samples]
        return [rank_samples(trace, selection) for _, trace in read]

    before = base if isinstance(base, Baseline) else sides.unmeasured(base)
    old, now = measured([before, Unmeasured(sample, arguments=tuple(new.paths))], sides.method())
    return diff(old, now)


def write(
    new: InputFiles, sides: SideReader, target: Path, baseline: str | None, base: Side | None
) -> None:
    if base is not None and base.is_snapshot:
        raise UsageError(f"{baseline}: a memory snapshot compares only with a snapshot")
    method, paths = sides.method(), new.paths
    compared = method.following(base) if isinstance(base, Baseline) else method
    # A baseline without steps is no reason to hide the trace's own.
    selection = replace(compared.selection, whole_recording=method.selection.whole_recording)
    look = partial(
        _first_look,
        selection=selection,
        compared=None if base is None else compared.selection,
        in_job=len(new.sources) > 1,
    )
    read = pipeline.read_twice(new, sides.reading_with(compared.patterns), look)
    entries, title = read.results.entries, html.title_of(paths)
    analyses, summaries, _ = zip(*(entry.result for entry in entries), strict=True)
    views: list[View] = []
    if base is not None:
        changes = _changes(read, compared.selection, new, base, sides)
        views.append(changes_view(changes, str(baseline), title))

    inputs = InputNames.of(read.results, *paths, baseline, *sides.reading.capture or ())
    beside = None
    if len({entry.rank for entry in entries} - {None}) > 1:
        job = Job(summaries)
        ranks = job_ranks(job)
        overview = job_overview(job, ranks, analyses)
        peer = job_report.healthy_peer(ranks)
        worst = [finding.worst_rank for finding in overview.findings]
        order = [
            *job_report.stragglers(ranks)[:1],
            *([] if peer is None else [peer]),
            *(at for rank in worst for at, entry in enumerate(entries) if entry.rank == rank),
            *range(len(entries)),
        ]
        packed = _packed(read, selection, order, ranks, inputs)
        places = {at: place for place, at in enumerate(packed)}
        beside = None if peer is None else places.get(peer)
        collectives = job_report.collectives_view(job)
        view_ids = [view.id for view in (*packed[order[0]].views, *collectives)]
        views += [
            job_report.overview_view(overview, ranks, places, view_ids, paths),
            job_report.ranks_view(job, ranks, analyses, places),
            *collectives,
        ]
    else:
        packed = _packed(read, selection, range(len(entries)), None, inputs)
        if len(entries) > 1:
            names = [entry.path for entry in entries]
            views.append(job_report.traces_view(names, analyses, {at: at for at in packed}))
    html.write(target, title, inputs, read.results, views, list(packed.values()), beside)
    pipeline.finish(sides.reading, read.results)
