"""How `memory`, `analyze`, `info`, `report` and `diff` take memory snapshots."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tracegraph.cli import pipeline
from tracegraph.cli.options import Filters, Output, Reading, refuse
from tracegraph.cli.render.document import Block, Heading, Text
from tracegraph.cli.views import snapshot as view
from tracegraph.core.analyses.snapshot.analysis import snapshot_memory
from tracegraph.core.analyses.snapshot.diff import Side, snapshot_diff
from tracegraph.core.analyses.snapshot.results import SnapshotMemory
from tracegraph.core.base.errors import UsageError
from tracegraph.core.base.results import to_dict
from tracegraph.core.diagnosis.snapshot import snapshot_analysis, snapshot_info
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.core.model.snapshot import Snapshot
from tracegraph.parsers.io.discovery import Discovery
from tracegraph.parsers.run.batch import Batch, Entry
from tracegraph.parsers.run.isolation import read_each
from tracegraph.parsers.run.reading import rank_in_name
from tracegraph.parsers.sidecars.snapshot import read_snapshot


def _analysed(
    entry: Entry[Snapshot], device: str | None, capacity_bytes: int | None
) -> Batch[SnapshotMemory]:
    try:
        result = snapshot_memory(entry.result, device=device, capacity_bytes=capacity_bytes)
    except UsageError as error:
        return Batch(failed=[(entry.path, str(error))])
    diagnostics = Diagnostics(entry.warnings)
    doubtful = sum(not each.history.is_consistent for each in result.devices if each.history)
    detail = "the history does not lead to the end state"
    diagnostics.add("inconsistent_record", doubtful, detail=detail)
    return Batch([Entry(entry.path, rank_in_name(entry.path), diagnostics.warnings(), result)])


def refuse_options(filters: Filters, reading: Reading) -> None:
    """A snapshot has ranks and devices, but no steps, kernels or JSON."""
    refuse("a memory snapshot", replace(filters, device=None))
    for_traces = ("capture", "communication", "not_communication", "backend", "scheduler")
    refuse("a memory snapshot", reading, *for_traces)


def read(
    found: Discovery, filters: Filters, reading: Reading, capacity_bytes: int | None = None
) -> Batch[SnapshotMemory]:
    """Analyse each snapshot, and report on standard error what went wrong."""
    refuse_options(filters, reading)
    ranks, limit = pipeline.wanted_ranks(reading), pipeline.read_options(reading).max_unpacked_bytes
    named = [(source, rank_in_name(source.path)) for source in found.sources]
    wanted = [source for source, rank in named if ranks is None or rank in ranks]
    parts: list[Batch[SnapshotMemory]] = [
        Batch(other_ranks=[rank for _, rank in named if ranks is not None and rank not in ranks])
    ]
    for part in read_each(wanted, read_snapshot, limit):
        parts.append(Batch(skipped=part.skipped, failed=part.failed))
        parts += (_analysed(entry, filters.device, capacity_bytes) for entry in part.entries)
    return pipeline.report_problems(Batch.join(found, parts))


def _name(entry: Entry[SnapshotMemory]) -> str:
    is_plain = entry.rank is not None and not entry.run
    return f"rank {entry.rank}" if is_plain else os.path.basename(entry.path)


def _badness(entry: Entry[SnapshotMemory]) -> tuple[bool, int]:
    each = ((bool(device.failures), device.most_bytes) for device in entry.result.devices)
    return max(each, default=(False, 0))


def _worst(batch: Batch[SnapshotMemory]) -> Entry[SnapshotMemory]:
    return max(batch.entries, key=_badness)


def _job(batch: Batch[SnapshotMemory], top: int | None) -> list[Block]:
    """Of several snapshots, a table of all and the title of the one that is shown."""
    if len(batch.entries) == 1:
        return []
    return [
        *view.job([(_name(entry), entry.result) for entry in batch.entries], top),
        Heading(pipeline.entry_title(_worst(batch), batch.entries)),
        Text("This is the worst of them. --rank picks another, and --json has all.", "faint"),
    ]


def memory(
    found: Discovery,
    filters: Filters,
    output: Output,
    reading: Reading,
    plot: Path | None,
    capacity_bytes: int | None,
) -> None:
    batch = read(found, filters, reading, capacity_bytes)
    if plot is not None:
        from tracegraph.cli.render import memory_plot

        titled = [(pipeline.entry_title(e, batch.entries), e.result) for e in batch.entries]
        memory_plot.draw_snapshots(titled, plot)
    job = _job(batch, output.top)
    summary = job and job + view.memory(_worst(batch).result, output.top)
    pipeline.emit(
        output,
        lambda: pipeline.traces_dict("memory", batch, output.top),
        lambda: summary or pipeline.trace_blocks(batch, lambda r: view.memory(r, output.top)),
        view.owner_rows,
    )
    pipeline.finish(reading, batch)


def analyze(found: Discovery, filters: Filters, output: Output, reading: Reading) -> None:
    read_batch = read(found, filters, reading)
    results = {id(e.result): snapshot_analysis(e.result, e.path) for e in read_batch.entries}
    batch = read_batch.mapped(lambda result: results[id(result)])
    job = _job(read_batch, output.top)
    summary = job and job + view.analysis(results[id(_worst(read_batch).result)], output.top)
    pipeline.show("analyze", batch, output, view.analysis, "devices", {"job": None}, summary)
    pipeline.finish(reading, batch)


def info(found: Discovery, output: Output, reading: Reading) -> None:
    batch = read(found, Filters(), reading).mapped(snapshot_info)
    pipeline.show("info", batch, output, view.info, "devices")
    pipeline.finish(reading, batch)


def _side(batch: Batch[SnapshotMemory]) -> Side:
    names = [_name(entry) for entry in batch.entries]
    if len(set(names)) < len(names):
        names = [entry.path for entry in batch.entries]
    return {name: entry.result for name, entry in zip(names, batch.entries, strict=True)}


def read_all(found: Discovery, filters: Filters, reading: Reading) -> Batch[SnapshotMemory]:
    """A comparison of part of a job would mislead, so any unreadable snapshot ends it."""
    batch = read(found, filters, reading)
    pipeline.finish(reading, batch)
    return batch


def diff(
    sides: Sequence[Discovery],
    names: Sequence[str],
    filters: Filters,
    output: Output,
    reading: Reading,
) -> None:
    before, after = (read_all(found, filters, reading) for found in sides)
    result = snapshot_diff(_side(before), _side(after))
    more = pipeline.warnings_dict(before, after)
    pipeline.emit(
        output,
        lambda: pipeline.schema("diff") | to_dict(result, output.top) | more,
        lambda: view.diff(result, output.top, *names),
        view.diff_rows,
    )


def report(
    found: Discovery,
    filters: Filters,
    reading: Reading,
    target: Path,
    baseline: str | None,
    base_files: Discovery | None,
) -> None:
    from tracegraph.cli.report import snapshot as page

    batch, changes = read(found, filters, reading), []
    if baseline is not None and base_files is not None:
        result = snapshot_diff(_side(read_all(base_files, filters, reading)), _side(batch))
        changes.append(page.changes_view(result, baseline, _worst(batch).path))
    named = zip(_side(batch), batch.entries, strict=False)
    page.write(batch, sorted(named, key=lambda e: _badness(e[1]), reverse=True), changes, target)
    pipeline.finish(reading, batch)
