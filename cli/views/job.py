"""Views of a whole job: its overview, ranks and collectives."""

import shlex
from collections.abc import Mapping, Sequence
from dataclasses import replace

from tracegraph.cli.render.document import Block, Column, Facts, Heading, Table, Text
from tracegraph.cli.views import workload
from tracegraph.cli.views.common import counted, head, missing
from tracegraph.cli.views.overview import finding_blocks
from tracegraph.core.analyses.job.collectives import Collectives
from tracegraph.core.analyses.job.parallelism import Parallelism, Pipeline
from tracegraph.core.analyses.job.ranks import Ranks
from tracegraph.core.analyses.job.straggler import LEAST_COST_SHARE, Straggler
from tracegraph.core.base.units import format_ns, plural
from tracegraph.core.diagnosis.analyze import Analysis
from tracegraph.core.diagnosis.job import JobFinding, JobOverview
from tracegraph.core.diagnosis.registry import Finding
from tracegraph.core.job.matching import Matching
from tracegraph.core.job.presence import ranges_text
from tracegraph.core.semantics.accelerators import UNKNOWN

MORE_OF = {
    "compute": "spends {} more on compute",
    "memory": "spends {} more on copies",
    "data_loading": "spends {} more on data loading",
    "host": "spends {} more on host work",
    "late_start": "enters the step {} late",
}
KINDS = {
    "slow_device": (
        "The same work takes longer there, as far as kernel counts and recorded shapes show. "
        "Check that device's clocks and temperature, and what else runs on it."
    ),
    "more_work": "It has more kernels, larger inputs or larger batches. Spread the work evenly.",
    "slow_host": "Check what else its host runs, and which CPUs it is bound to.",
    "slow_loader": "Check its loader, its storage and its share of the data.",
    "heavy_stage": "Its pipeline stage is heavier than the others. Move layers away from it.",
    "late_start": "The cause lies before the recorded step, so record several.",
    "unexplained": "No compute or host work in its trace explains that: the cause was not recorded.",
}
# A suggested command names at most this many paths.
LISTED_PATHS = 4
FIGURES = {"wall": "step time", "collective": "in collectives", "waiting": "waiting for others"}


def _verdict(straggler: Straggler | None, reason: str | None) -> list[Block]:
    if straggler is None:
        return [Heading(f"No straggler: {reason}.")]
    steps = straggler.iteration_count
    tied = f", with rank {ranges_text(straggler.tied_ranks)}" * bool(straggler.tied_ranks)
    late = round(straggler.consistency_pct * steps / 100)
    who = "they ran like their" if tied else "it ran like its"
    at_most = "at most " * (straggler.kind == "unexplained")
    more = [MORE_OF[entry.name].format(format_ns(entry.time_ns)) for entry in straggler.more_of]
    saved = f"{at_most}{format_ns(straggler.cost_ns)} less ({straggler.cost_pct:.0f}%)"
    if straggler.cost_pct < 100 * LEAST_COST_SHARE:
        cost = (
            f"The others wait for it, but something else bounds the step. If {who} peers, a step "
            f"would take {f'only {saved}' if straggler.cost_ns else 'as long'}."
        )
    elif steps > 1:
        cost = f"If {who} peers, a step would take {saved}. It is late in {late} of {steps} iterations."
    else:
        cost = f"If {who} peers, the step would take {saved}. Only one iteration shows this."
    return [
        Heading(f"Rank {straggler.rank} is the straggler{tied}"),
        Text(cost),
        Text(f"It {' and '.join(more)}. " * bool(more) + KINDS[straggler.kind]),
    ]


def _pipeline(found: Pipeline | None, top: int | None) -> list[Block]:
    if found is None:
        return []
    columns = [
        Column("Stage"),
        Column("Ranks", "name"),
        Column("Compute", "ns"),
        Column("Bubble", "ns"),
        Column("Share", "pct"),
    ]
    rows = [
        (
            f"{s.stage}{' (slowest)' * (s.stage == found.slowest_stage)}",
            ranges_text(s.ranks),
            s.compute_ns,
            s.bubble_ns,
            s.bubble_pct,
        )
        for s in head(found.stages, top, 16)
    ]
    return [
        Table(f"A pipeline of {len(found.stages)} stages, per iteration", columns, rows),
        Text(
            f"The bubble is {found.bubble_pct:.0f}%. Equal stages with {found.microbatch_count} "
            f"microbatches would have {found.ideal_bubble_pct:.0f}%, by (p-1)/(m+p-1)."
        ),
    ]


def _parallelism(found: Sequence[Parallelism]) -> list[Block]:
    columns = [
        Column("Looks like"),
        Column("Groups", "count"),
        Column("Size", "count"),
        Column("Exposed", "ns"),
    ]
    rows = [(p.kind, p.group_count, p.group_size, p.exposed_communication_ns) for p in found]
    return [Table("Communication, per rank and iteration", columns, rows)] if rows else []


def _presence(world_size: int | None, absent: Sequence[int]) -> list[tuple[str, str]]:
    text = f"{len(absent):,} of {world_size:,} ranks: {ranges_text(absent)}" if absent else ""
    return [("Missing", text)] if absent else []


def _matching(matching: Matching) -> list[tuple[str, str]]:
    facts = [("Matched", f"{plural(matching.matched_count, 'collective')}, by {matching.method}")]
    return facts * bool(matching.method) + ([("Note", matching.note)] if matching.note else [])


def labelled_finding(entry: JobFinding, paths: Sequence[str]) -> Finding:
    """With the ranks that have it after its code."""
    finding = entry.finding
    if finding.code == "exposed_communication" and len(paths) <= LISTED_PATHS:
        # Transfer is told from waiting only across the ranks.
        finding = replace(finding, next_command=shlex.join(["tracegraph", "collectives", *paths]))
    ranks = f"on {plural(entry.rank_count, 'rank')}, worst on rank {entry.worst_rank}"
    return replace(finding, code=f"{finding.code} {ranks}")


def _of_rank(blocks: Sequence[Block], rank: int | None) -> list[Block]:
    who = "" if rank is None else f" (rank {rank})"
    return [replace(b, title=b.title + who) if isinstance(b, Table) else b for b in blocks]


def overview(
    job: JobOverview,
    paths: Sequence[str],
    top: int | None,
    by_rank: Mapping[int | None, Analysis] | None = None,
) -> list[Block]:
    """With `by_rank`, also the phases or passes of one rank: the straggler, else the first."""
    runs = f", {job.run_count} runs" if job.run_count > 1 else ""
    facts = [("Accelerator", ", ".join(job.accelerators).replace(UNKNOWN, "unknown"))]
    phases: list[Block] = []
    passes: list[Block] = []
    if by_rank:
        rank = job.straggler.rank if job.straggler else next(iter(by_rank))
        one = by_rank[rank]
        facts += [
            (label, text + f", on rank {rank}" * (rank is not None and label != "Note"))
            for label, text in workload.throughput_facts(one.throughput)
        ]
        phases = workload.phase_table(one.phases, top) + workload.family_table(one.phases, top)
        phases = _of_rank(phases, rank)
        passes = _of_rank(workload.pass_table(one.passes, per_step=bool(one.iterations)), rank)
    blocks: list[Block] = [
        Heading(f"A job of {plural(job.rank_count, 'rank')}{runs}"),
        Facts(facts + _presence(job.world_size, job.missing_ranks)),
        *phases,
        *_verdict(job.straggler, job.reason),
    ]
    if 0 < len(paths) <= LISTED_PATHS:
        blocks.append(Text(shlex.join(["tracegraph", "ranks", *paths]), "faint", is_command=True))
    if job.findings:
        labelled = [labelled_finding(entry, paths) for entry in job.findings]
        blocks += [Heading("Findings"), *finding_blocks(labelled, top)]
    columns = [
        Column("Per iteration"),
        Column("Min", "ns"),
        Column("Rank", "count"),
        Column("Median", "ns"),
    ]
    columns += [Column("Max", "ns"), Column("Rank", "count"), Column("Outliers", "name")]
    rows = [
        (
            FIGURES.get(s.figure, s.figure.replace("_", " ")),
            *(s.min_ns, s.min_rank, s.median_ns, s.max_ns, s.max_rank),
            ranges_text(s.outlier_ranks),
        )
        for s in job.spreads
    ]
    # A pipeline's stages differ, so one rank's passes would say little.
    blocks += _pipeline(job.pipeline, top) or passes
    return [*blocks, Table("Across the ranks", columns, rows)]


def ranks(result: Ranks, top: int | None) -> list[Block]:
    blocks = _verdict(result.straggler, result.reason)
    if facts := _presence(result.world_size, result.missing_ranks) + _matching(result.matching):
        blocks.append(Facts(facts))
    # Where not all fit, those that wait least are the ones to look at.
    latest = sorted(result.ranks, key=lambda row: (row.waiting_ns is None, row.waiting_ns))
    kept = set(map(id, head(latest, top, 32)))
    shown = [row for row in result.ranks if id(row) in kept]
    fields = {
        "rank": Column("Rank", "count"),
        "run": Column("Run", "count"),
        "wall_ns": Column("Step", "ns"),
        "compute_ns": Column("Compute", "ns"),
        "collective_ns": Column("Collectives", "ns"),
        "waiting_ns": Column("Waiting", "ns"),
        "data_loading_ns": Column("Loading", "ns"),
        "host_ns": Column("Host", "ns"),
        "clock_offset_ns": Column("Clock", "delta_ns", optional=True),
    }
    used = [name for name in fields if name == "rank" or any(getattr(row, name) for row in shown)]
    title = f"{plural(len(shown), 'trace')}, per iteration"
    if len(shown) < len(result.ranks):
        title = f"The {len(shown)} of {len(result.ranks):,} traces that wait least, per iteration"
    rows = [[getattr(row, name) for name in used] for row in shown]
    blocks += [*_pipeline(result.pipeline, top), *_parallelism(result.parallelism)]
    return [*blocks, Table(title, [fields[name] for name in used], rows)]


def collectives(result: Collectives, top: int | None) -> list[Block]:
    if not result.collectives:
        return missing(result.missing)
    shown = head(result.collectives, top)
    split = any(row.waiting_ns is not None for row in shown)
    several = len({row.group for row in result.collectives}) > 1
    columns = [Column("Operation", "name"), Column("Size", "bytes"), Column("Calls", "count")]
    columns += [Column("Total", "ns"), *[Column("Waiting", "ns")] * split, Column("Exposed", "pct")]
    columns += [Column("Bus GB/s", "number"), Column("Alg GB/s", "number", optional=True)]
    rows = [
        (
            row.operation
            + f" [{row.group}]" * (several and row.group is not None)
            + " (host)" * row.on_host,
            *(row.size_bytes, row.count, row.total_ns, *[row.waiting_ns] * split),
            *(row.exposed_pct, row.bus_gbs, row.algorithm_gbs),
        )
        for row in shown
    ]
    known = dict.fromkeys(
        (r.group, r.description, r.group_size) for r in shown if r.group is not None
    )
    facts = [
        (f"Group {g}", f"{text or 'unnamed'}, {size or 'unknown'} ranks") for g, text, size in known
    ]
    if any(row.group_source is None for row in shown):
        facts.append(
            ("Unknown groups", "some have none in their args, in pg_config or by evidence")
        )
    facts += _presence(result.world_size, result.missing_ranks) + _matching(result.matching)
    title = counted(len(shown), len(result.collectives), "collective") + ", per rank and device"
    return [Table(title, columns, rows), Facts(facts)]
