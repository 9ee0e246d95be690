"""Views of critical-path and what-if."""

from typing import Any

from tracegraph.cli.render.document import Block, Column, Facts, Table, Text
from tracegraph.cli.views.common import counted, head
from tracegraph.core.analyses.critical_path import CriticalPath
from tracegraph.core.base.arrays import percent
from tracegraph.core.base.units import format_ns, plural
from tracegraph.core.diagnosis.what_if import WhatIf

MEAN_DIFFERS_PCT = 5
SYNCHRONISATION = {
    "recorded": "from the trace's sync rows",
    "inferred": "inferred from calls and times",
    "recorded and inferred": "from the trace's sync rows, and inferred where it has none",
    "none": "the host never waits for a device",
}


def critical_path(result: CriticalPath, top: int | None) -> list[Block]:
    steps, total = result.iterations, result.judged_ns
    count = sum(not step.partial for step in steps) or len(steps)
    marked = steps[0].index is not None
    per = "per iteration" if marked else "over the whole trace"
    length = format_ns(total / count) + (
        f", mean of {plural(count, 'iteration')}" if marked else ""
    )
    time = [Column("Time", "ns"), Column("Share", "pct")]
    rows: list[Any] = [(c.cause, c.time_ns // count, c.share_pct) for c in result.by_cause]
    blocks: list[Block] = [
        Facts([("Path", length), ("Syncs", SYNCHRONISATION[result.synchronisation])]),
        *(Text(f"Note: {note}.", "strong") for note in result.notes),
        Table(f"By cause, {per}", [Column("Cause"), *time], rows),
    ]
    names = head(result.by_name, top, 10)
    rows = [(n.name, n.cause, n.time_ns // count, percent(n.time_ns, total)) for n in names]
    title = (
        f"{counted(len(names), len(result.by_name), 'name')}, {sum(r[3] for r in rows):.0f}% of "
        "the path"
    )
    blocks.append(Table(title, [Column("On the path", "name"), Column("Cause"), *time], rows))
    if off := head(result.off_path, top, 5):
        columns = [Column("Kernel", "name"), Column("Off the path", "ns"), Column("Of", "ns")]
        rows = [(k.name, k.off_path_ns // count, k.total_ns // count) for k in off]
        title = f"{counted(len(off), len(result.off_path), 'kernel')} whose time is hidden, {per}"
        blocks.append(Table(title, columns, rows))
    if len(steps) > 1:
        shown = head(steps, top, 10)
        rows = [
            (
                f"{s.index}{'*' * s.partial}",
                s.wall_ns,
                ", ".join(f"{c.cause} {c.share_pct:.0f}%" for c in s.by_cause[:3]),
            )
            for s in shown
        ]
        title = counted(len(shown), len(steps), "iteration", "First")
        columns = [Column("Step"), Column("Wall", "ns"), Column("Largest causes", "name")]
        blocks.append(Table(title + " (* partial)" * any(s.partial for s in shown), columns, rows))
    if segments := [segment for step in steps for segment in step.segments or ()]:
        first = head(segments, top, 40)
        rows = [(f"{s.start_ns / 1e6:,.3f} ms", s.duration_ns, s.cause, s.name) for s in first]
        columns = [
            Column("Starts at", "number"),
            Column("Time", "ns"),
            Column("Cause"),
            Column("Name", "name"),
        ]
        title = counted(len(first), len(segments), "segment", "First")
        blocks.append(Table(title, columns, rows))
    return blocks


def what_if(result: WhatIf, top: int | None) -> list[Block]:
    over = (
        f"median of {plural(result.iteration_count, 'iteration')}"
        if result.iteration_count
        else "the whole trace"
    )
    facts = [("Recorded", f"{format_ns(result.recorded_ns)}, {over}")]
    notes = [Text(f"Note: {note}.", "strong") for note in result.notes]
    caveat = Text(
        "These are estimates for the steady state. Contention and other ranks are not modelled. "
        f"Syncs: {SYNCHRONISATION[result.synchronisation]}.",
        "faint",
    )
    if result.predicted_ns is None:
        columns = [Column("Change", "name"), Column("Predicted", "ns"), Column("Saves", "pct")]
        rows = [
            (s.change, s.predicted_ns, s.saved_pct, s.bottleneck)
            for s in head(result.scenarios, top)
        ]
        table = Table(
            "Each change by itself, the best first", [*columns, Column("Then bound by")], rows
        )
        return [Facts(facts), table, *notes, caveat]
    (scenario,) = result.scenarios
    facts.insert(0, ("Change", scenario.change))
    facts.append(
        ("Predicted", f"{format_ns(result.predicted_ns)} ({-scenario.saved_pct or 0:+.1f}%)")
    )
    mean_pct = percent(
        result.recorded_mean_ns - scenario.predicted_mean_ns, result.recorded_mean_ns
    )
    if abs(mean_pct - scenario.saved_pct) > MEAN_DIFFERS_PCT:
        means = f"{format_ns(result.recorded_mean_ns)} to {format_ns(scenario.predicted_mean_ns)}"
        facts.append(("Mean", f"{means} ({-mean_pct or 0:+.1f}%): the iterations differ"))
    causes = ", ".join(f"{c.cause} {c.share_pct:.0f}%" for c in scenario.by_cause[:3])
    facts.append(("Then bound by", causes or "nothing"))
    facts += [
        (
            "Matched",
            f"{m.pattern}: {plural(m.work_count, 'kernel')}, "
            f"{plural(m.host_slice_count, 'host slice')}",
        )
        for m in result.matches
    ]
    return [Facts(facts), *notes, caveat]
