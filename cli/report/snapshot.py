"""The report of memory snapshots."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

from tracegraph.cli import pipeline
from tracegraph.cli.render.document import Column, Facts, Heading, Table, Text
from tracegraph.cli.report import findings, html
from tracegraph.cli.report.changes import signed
from tracegraph.cli.report.html import PackedTrace
from tracegraph.cli.report.inputs import InputNames
from tracegraph.cli.report.memory import with_chart
from tracegraph.cli.report.model import MAX_ROWS, Cell, Chart, Item, View
from tracegraph.cli.report.packing import Part
from tracegraph.cli.views import snapshot as views
from tracegraph.cli.views.common import counted, missing
from tracegraph.core.analyses.snapshot.diff import SizeChange, SnapshotDiff
from tracegraph.core.analyses.snapshot.results import SnapshotDevice, SnapshotMemory
from tracegraph.core.base.units import format_bytes
from tracegraph.core.diagnosis.snapshot import snapshot_analysis
from tracegraph.parsers.run.batch import Batch, Entry

MAX_SNAPSHOTS, MAX_DEVICE_DIFFS, MAX_FRAMES = 8, 16, 50_000


def _chart(device: SnapshotDevice) -> Chart:
    levels = device.timeline
    times = [level.start_ns for level in levels]
    is_timed = None not in (*times, device.peak_ns) and times[:1] != times[-1:]
    data = {
        "is_timed": is_timed,
        "at": times if is_timed else [level.entry_index for level in levels],
        "series": {
            "requested": [level.requested_bytes for level in levels],
            "reserved": [level.reserved_bytes for level in levels],
        },
        "peak": {
            "at": device.peak_ns if is_timed else device.peak_entry_index,
            "bytes": device.live_requested_bytes,
        },
        "failures": [each.time_ns for each in device.failures if is_timed and each.time_ns],
    }
    return Chart("memory", data)


def _flame(part: Part, result: SnapshotMemory) -> View:
    """A tree for each device and moment."""
    blocks: list[Item] = []
    for device in result.devices:
        for when, nodes in (("peak", device.stacks), ("end", device.at_end.stacks)):
            # A parent is no smaller than its child, so the largest frames form a tree.
            least = sorted((node.size_bytes for node in nodes), reverse=True)[MAX_FRAMES:][:1]
            rows = [
                (part.names.id(node.name), node.depth, node.size_bytes)
                for node in nodes
                if not least or node.size_bytes > least[0]
            ]
            if rows:
                title = Heading(f"Device {device.device}: alive at the {when}, by stack")
                blocks += [title, Chart("stacks", rows)]
    return View("flame", "Flame graph", blocks or [Text("This snapshot has no stacks.")])


def _packed(entry: Entry[SnapshotMemory], label: str, inputs: InputNames) -> PackedTrace:
    part, result = Part(inputs), entry.result
    analysis = snapshot_analysis(result, entry.path)
    opening: list[Item] = [
        findings.card(
            number, finding, [("Memory", {"view": "memory"}), ("Flame graph", {"view": "flame"})]
        )
        for number, finding in enumerate(analysis.findings, 1)
    ]
    # Without findings, the terminal's first line says so.
    opening += views.analysis(replace(analysis, findings=()), MAX_ROWS)[bool(opening) :]
    memory: list[Item] = [*missing(result.missing), *map(Text, result.notes)]
    for device in sorted(result.devices, key=lambda device: not device.failures):
        # The flame graph shows the stacks.
        bare = replace(device, stacks=(), at_end=replace(device.at_end, stacks=()))
        blocks = views.memory(replace(result, devices=(bare,), notes=(), missing=None), 0)
        memory += with_chart(blocks, [_chart(device)])
    own = [
        View("findings", "Findings", opening),
        View("memory", "Memory", memory),
        _flame(part, result),
    ]
    return PackedTrace(label=label, views=own, packed=part.packed(own))


def _size_changes(title: str, noun: Column, changes: Sequence[SizeChange]) -> Item:
    shown = changes[:MAX_ROWS]
    columns = [noun, *(Column(title, "bytes") for title in ("Change", "Base", "New"))]
    rows = [
        (
            views.TOTALS.get(c.name, c.name),
            *(signed(c.change_bytes, format_bytes(c.change_bytes)), c.base_bytes, c.new_bytes),
        )
        for c in shown
    ]
    cut = f": {counted(len(shown), len(changes), 'change').lower()}" * (noun.unit == "name")
    return Table(title + cut, columns, rows) if rows else Text(f"{title}: no owner changed.")


def changes_view(result: SnapshotDiff, base: str, new: str) -> View:
    name = InputNames([base, new]).shortened
    blocks: list[Item] = [
        Facts([("Base", name(base)), ("New", name(new))]),
        *map(Text, result.notes),
    ]
    owner = Column("Source line", "name")
    for device in result.devices[:MAX_DEVICE_DIFFS]:
        blocks.append(
            Heading(f"{device.snapshot}, " * bool(device.snapshot) + f"Device {device.device}")
        )
        if device.base_failure_count or device.new_failure_count:
            counts = f"{device.base_failure_count:,} before, {device.new_failure_count:,} now"
            blocks.append(Facts([("Failed allocations", counts)]))
        blocks.append(_size_changes("Totals", Column("Figure"), device.totals))
        if device.at_peak is not None:
            blocks.append(_size_changes("Alive at the peak", owner, device.at_peak))
        blocks.append(_size_changes("Alive at the end", owner, device.at_end))
    if more := len(result.devices[MAX_DEVICE_DIFFS:]):
        blocks.append(Text(f"Not shown: {more:,} more devices, which changed less.", "faint"))
    return View("changes", "Changes", blocks)


def write(
    batch: Batch[SnapshotMemory],
    worst_first: Sequence[tuple[str, Entry[SnapshotMemory]]],
    changes: Sequence[View],
    target: Path,
) -> None:
    """`worst_first` has each snapshot with its name."""
    shown, overall = worst_first[:MAX_SNAPSHOTS], list(changes)
    if len(worst_first) > 1:
        places = {name: place for place, (name, _) in enumerate(shown)}
        (table,) = views.job([(name, entry.result) for name, entry in worst_first], MAX_ROWS)
        assert isinstance(table, Table)
        rows = [
            (
                Cell(name, link={"view": "findings", "trace": places[name]})
                if name in places
                else name,
                *rest,
            )
            for name, *rest in table.rows
        ]
        note = f"The worst {len(shown)} have views of their own here. --rank picks others."
        blocks: list[Item] = [
            replace(table, rows=rows),
            *[Text(note)] * (len(shown) < len(worst_first)),
        ]
        overall.append(View("traces", "Snapshots", blocks))
    title = html.title_of([entry.path for entry in batch.entries])
    inputs = InputNames.of(batch)
    packed = [
        _packed(entry, pipeline.entry_title(entry, batch.entries), inputs) for _, entry in shown
    ]
    html.write(target, title, inputs, batch, overall, packed)
