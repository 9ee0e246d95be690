"""How `memory`, `analyze`, `info`, `report`, `diff` and `check` take memory snapshots."""

import os
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from tracegraph.cli import pipeline, streams
from tracegraph.cli.exit_codes import EXIT_GATE_FAILED
from tracegraph.cli.options import Filters, Output, Reading
from tracegraph.cli.render.document import Block, Heading, Text
from tracegraph.cli.snapshot_inputs import snapshots_at
from tracegraph.cli.views import snapshot as view
from tracegraph.core.analyses.compare.metrics import PEAK
from tracegraph.core.analyses.snapshot.analysis import snapshot_memory
from tracegraph.core.analyses.snapshot.diff import Side, snapshot_diff
from tracegraph.core.analyses.snapshot.overview import snapshot_analysis, snapshot_info
from tracegraph.core.analyses.snapshot.results import SnapshotMemory
from tracegraph.core.base.errors import ReadError, UsageError
from tracegraph.core.base.results import to_dict
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.core.model.snapshot import Snapshot
from tracegraph.parsers.io.discovery import Discovery
from tracegraph.parsers.run.batch import Batch, Entry
from tracegraph.parsers.run.isolation import read_each
from tracegraph.parsers.run.reading import rank_in_name
from tracegraph.parsers.sidecars.config import Config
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


def read(
    found: Discovery, filters: Filters, reading: Reading, capacity_bytes: int | None = None
) -> Batch[SnapshotMemory]:
    """Analyse each snapshot, and report on standard error what went wrong."""
    if filters.iterations or filters.step_marker or filters.model:
        raise UsageError("--iterations, --step-marker and --model do not apply to a snapshot")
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


def _read_side(
    paths: Sequence[str], filters: Filters, reading: Reading, targets: Sequence[Path | None]
) -> Batch[SnapshotMemory]:
    """A comparison of part of a job would mislead, so any unreadable snapshot ends it."""
    if (found := snapshots_at(paths, *targets)) is None:
        why = "a snapshot compares only with a snapshot, in a file or a directory"
        raise ReadError(f"{paths[0]}: {why if os.path.exists(paths[0]) else 'no such file'}.")
    batch = read(found, filters, reading)
    pipeline.finish(reading, batch)
    return batch


def diff(base: str, new: str, filters: Filters, output: Output, reading: Reading) -> None:
    before, after = (_read_side([path], filters, reading, [output.output]) for path in (base, new))
    result = snapshot_diff(_side(before), _side(after))
    more = pipeline.warnings_dict(before, after)
    pipeline.emit(
        output,
        lambda: pipeline.schema("diff") | to_dict(result, output.top) | more,
        lambda: view.diff(result, output.top, base, new),
        view.diff_rows,
    )


class Gate(NamedTuple):
    """The options of `check`, as they were given."""

    baseline: str | None
    max_regression: str | None
    budgets: Sequence[str] | None
    allow_damaged: bool
    junit: Path | None


def check(
    paths: Sequence[str],
    filters: Filters,
    output: Output,
    reading: Reading,
    settings: Config,
    gate: Gate,
) -> None:
    """A config file's baseline and other metrics are meant for traces, and are passed over."""
    from tracegraph.cli.render.junit import junit_text
    from tracegraph.cli.views import compare
    from tracegraph.core.analyses.compare.rules import Rule
    from tracegraph.core.analyses.snapshot.check import snapshot_check, snapshot_rules

    baseline, max_regression, budgets, allow_damaged, junit = gate
    if baseline == "":
        raise UsageError("--baseline is empty")
    if baseline is None and settings.baseline and snapshots_at([settings.baseline]):
        baseline = settings.baseline
    stated = [Rule.parse(text) for text in (*settings.budgets, *settings.rules)]
    usable = [r.text for r in stated if r.metric.text == PEAK and (baseline or not r.relative)]
    if max_regression is None and baseline:
        max_regression = settings.max_regression
    rules = snapshot_rules([*usable, *(budgets or ())], max_regression, baseline is not None)
    targets = [output.output, junit]
    base = None if baseline is None else _read_side([baseline], filters, reading, targets)
    new = _read_side(paths, filters, reading, targets)
    if base and len(base.entries) > len(new.entries) and not settings.allow_missing_ranks:
        raise UsageError("the baseline has more snapshots than the input. Pick ranks with --rank.")
    lenient = allow_damaged or settings.allow_damaged
    result = snapshot_check(_side(new), _side(base) if base else None, rules, lenient)
    skipped = [rule.text for rule in stated if rule.text not in usable]
    notes = [f"not checked on a snapshot: {', '.join(skipped)}"] * bool(skipped)
    result = replace(result, notes=(*result.notes, *notes, *settings.warnings))
    if junit is not None:
        streams.write(junit_text(result), junit)
    more = {"config": settings.path} | pipeline.warnings_dict(base, new)
    pipeline.emit(
        output,
        lambda: pipeline.schema("check") | to_dict(result, output.top) | more,
        lambda: compare.check(result, output.top, settings.path),
        compare.check_rows,
    )
    if not result.passed:
        # Not typer.Exit, which the caller would write into the JUnit file as a refusal.
        raise SystemExit(EXIT_GATE_FAILED)


def report(
    found: Discovery, filters: Filters, reading: Reading, target: Path, baseline: str | None
) -> None:
    from tracegraph.cli.report import snapshot as page

    batch, changes = read(found, filters, reading), []
    if baseline is not None:
        base = _read_side([baseline], filters, reading, [target])
        result = snapshot_diff(_side(base), _side(batch))
        changes.append(page.changes_view(result, baseline, _worst(batch).path))
    named = zip(_side(batch), batch.entries, strict=False)
    page.write(batch, sorted(named, key=lambda e: _badness(e[1]), reverse=True), changes, target)
    pipeline.finish(reading, batch)
