"""diff, baseline and check."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, NamedTuple

import typer

from tracegraph.cli.exit_codes import EXIT_GATE_FAILED
from tracegraph.cli.options import Filters, Output, Rates, Reading, Traces, option, refuse

if TYPE_CHECKING:
    from tracegraph.cli.sides import Side, SideReader

AllowDamaged = Annotated[
    bool, option("--allow-damaged", help="Accept lost data or missing device timing.")
]
AllowMissingRanks = Annotated[
    bool, option("--allow-missing-ranks", help="Accept a job that only some ranks recorded.")
]
ConfigFile = Annotated[
    Path | None,
    option("--config", metavar="FILE", help="Default: tracegraph.toml or pyproject.toml."),
]
_SIDE = "A trace, a directory of traces, or a baseline file."


def _gate_reader(
    config: Path | None,
    filters: Filters,
    reading: Reading,
    targets: list[Path | None],
    allow_missing_ranks: bool,
) -> "SideReader":
    """`baseline` and `check` read the same settings, so that they measure in the same way."""
    from tracegraph.cli import streams
    from tracegraph.cli.sides import SideReader
    from tracegraph.core.base.errors import UsageError
    from tracegraph.parsers.sidecars.config import load_config

    settings = load_config(config)
    for warning in settings.warnings:
        streams.say("warning", warning)
    if settings.warnings and reading.strict:
        raise UsageError("there were warnings, and --strict makes them an error")
    for target in targets:
        streams.check_target(target, settings.files)
    whole_jobs = not (allow_missing_ranks or settings.allow_missing_ranks)
    return SideReader(filters, reading, targets, settings, whole_jobs)


class _Gate(NamedTuple):
    baseline: "Side | None"
    rules: list[str]
    max_regression: str | None
    notes: list[str]  # on the settings that do not apply


def _gate(
    sides: "SideReader", new: "Side", baseline: str | None, limit: str | None, rules: list[str]
) -> _Gate:
    """The flags with the config file, which may serve both a job's traces and its snapshots."""
    from tracegraph.cli import streams
    from tracegraph.core.base.errors import UsageError
    from tracegraph.core.compare.metrics import PEAK
    from tracegraph.core.compare.rules import GateRule, gate_rules

    # An empty value, as from an unset variable, must be an error and not "no baseline".
    if baseline == "":
        raise UsageError("--baseline is empty")
    config, notes = sides.config, []
    path = baseline or config.baseline
    for target in sides.targets:
        streams.check_target(target, filter(None, [config.baseline]))
    base = None if path is None else sides.open([path], is_baseline_option=True)
    stated = [GateRule.parse(text) for text in (*config.budgets, *config.rules)]
    if new.is_snapshot:
        skipped = []
        if base is not None and baseline is None and not base.is_snapshot:
            base, skipped = None, [f"the baseline {path}"]
        usable = [r for r in stated if r.metric.text == PEAK and (base or not r.relative)]
        skipped += [rule.text for rule in stated if rule not in usable]
        if skipped:
            notes.append(f"not checked on a snapshot: {', '.join(skipped)}")
        stated = usable
    rules = [*(rule.text for rule in stated), *rules]
    is_stated = limit is None and config.max_regression is not None
    if is_stated and (base is not None or not new.is_snapshot):
        limit = config.max_regression
    # This also refuses a bad rule before any long read.
    defaults, _ = gate_rules(rules, limit, base is not None, new.is_snapshot)
    if is_stated and limit is not None and not defaults:
        limit = None
        notes.append(f"{config.path}: rules replace all that max-regression limits")
    return _Gate(base, rules, limit, notes)


def diff(
    base: Annotated[str, typer.Argument(metavar="BASE", help=_SIDE, show_default=False)],
    new: Annotated[str, typer.Argument(metavar="NEW", help=_SIDE, show_default=False)],
    filters: Filters,
    output: Output,
    reading: Reading,
) -> None:
    """Show what changed between two runs, and what explains it.

    Example: tracegraph diff before.json.gz after.json.gz
    """
    from tracegraph.cli import pipeline
    from tracegraph.cli.sides import Files, SideReader
    from tracegraph.cli.views import compare
    from tracegraph.core.base.results import to_dict
    from tracegraph.core.compare import diff as core

    sides = SideReader(filters, reading, [output.output])
    opened = [sides.open([base]), sides.open([new])]
    dumped = [side.found for side in opened if isinstance(side, Files) and side.is_snapshot]
    if len(dumped) == len(opened):
        from tracegraph.cli import snapshots

        snapshots.diff(dumped, (base, new), filters, output, reading)
        return
    before, after = sides.measure(*opened)
    result = core.diff(before, after)
    pipeline.emit(
        output,
        lambda: pipeline.schema("diff") | to_dict(result, output.top) | sides.warnings_dict(),
        lambda: compare.diff(result, output.top, base, new),
        compare.diff_rows,
    )


def baseline(
    traces: Traces,
    filters: Filters,
    reading: Reading,
    output: Annotated[
        Path | None, option("--output", "-o", metavar="FILE", help="The baseline file to write.")
    ] = None,
    config: ConfigFile = None,
    allow_damaged: AllowDamaged = False,
    allow_missing_ranks: AllowMissingRanks = False,
) -> None:
    """Write a small file, fit to commit, for `check` and `diff` to compare with.

    Example: tracegraph baseline traces/ -o baseline.json
    """
    from tracegraph.cli import streams
    from tracegraph.cli.views import compare
    from tracegraph.core.compare import baseline_format
    from tracegraph.core.compare.changes import SideInfo
    from tracegraph.core.compare.refusals import require_sound

    sides = _gate_reader(config, filters, reading, [output], allow_missing_ranks)
    (result,) = sides.measure(sides.open(traces))
    which = "the snapshot" if result.is_snapshot else "the trace"
    require_sound(result, which, allow_damaged or sides.config.allow_damaged)
    streams.write(baseline_format.dumps(result), output)
    streams.confirm_written(output, compare.side_text(SideInfo.of(result)))


def check(
    filters: Filters,
    output: Output,
    reading: Reading,
    rates: Rates,
    traces: Annotated[
        list[str] | None,
        typer.Argument(metavar="TRACE...", help="Files, directories or globs.", show_default=False),
    ] = None,
    baseline: Annotated[
        str | None, option("--baseline", metavar="FILE", help="A baseline, or traces, to hold to.")
    ] = None,
    max_regression: Annotated[
        str | None,
        option("--max-regression", metavar="PCT", help="For step and busy time. Default: 5%."),
    ] = None,
    budget: Annotated[
        list[str] | None,
        option(
            "--budget",
            "--rule",
            metavar="RULE",
            help="'iteration.wall<=120ms', or for growth 'kernel.count<=+2%'. Repeatable.",
        ),
    ] = None,
    config: ConfigFile = None,
    fail_inconclusive: Annotated[
        bool, option("--fail-inconclusive", help="Fail unless a slowdown is ruled out.")
    ] = False,
    allow_damaged: AllowDamaged = False,
    allow_mismatch: Annotated[
        bool, option("--allow-mismatch", help="Accept other hardware, ranks or step markers.")
    ] = False,
    allow_missing_ranks: AllowMissingRanks = False,
    junit: Annotated[
        Path | None, option("--junit", metavar="FILE", help="Also write JUnit XML here.")
    ] = None,
    list_metrics: Annotated[
        bool, option("--list-metrics", help="List the metrics that rules can name.")
    ] = False,
) -> None:
    """Gate CI: exit 1 on a regression or a broken budget.

    Example: tracegraph check trace.json.gz --baseline baseline.json
    """
    from tracegraph.cli import pipeline, streams
    from tracegraph.cli.render.junit import junit_text, refusal_reported
    from tracegraph.cli.views import compare
    from tracegraph.core.base.errors import UsageError
    from tracegraph.core.base.results import to_dict
    from tracegraph.core.compare import check as core
    from tracegraph.core.compare.metrics import METRICS

    if list_metrics:
        for group in (filters, reading, rates):
            refuse("--list-metrics", group)
        refuse("--list-metrics", output, "top")
        if traces or baseline or budget or max_regression or junit or config:
            raise UsageError("--list-metrics checks nothing. Leave it out to run the gate.")
        streams.check_target(output.output, ())
        pipeline.emit(
            output,
            lambda: pipeline.schema("metrics") | {"metrics": to_dict(list(METRICS.values()))},
            compare.metric_list,
            lambda plain: plain["metrics"],
        )
        return
    with refusal_reported(junit):
        if not traces:
            raise UsageError("no trace was given. Try: tracegraph check TRACE --baseline FILE")
        sides = _gate_reader(config, filters, reading, [output.output, junit], allow_missing_ranks)
        settings, sides.workload = sides.config, rates.workload
        new = sides.open(traces)
        if new.is_snapshot:
            refuse("a memory snapshot", rates)
            refuse("a memory snapshot", output, "top")
        gate = _gate(sides, new, baseline, max_regression, budget or [])
        *base, run = sides.measure(*filter(None, [gate.baseline, new]), judges_last=True)
        result = core.check(
            run,
            baseline=next(iter(base), None),
            rules=gate.rules,
            max_regression=gate.max_regression,
            fail_inconclusive=fail_inconclusive or settings.fail_inconclusive,
            allow_damaged=allow_damaged or settings.allow_damaged,
            allow_mismatch=allow_mismatch or settings.allow_mismatch,
            allow_missing_ranks=not sides.whole_jobs,
            workload=sides.workload,
        )
    result = replace(result, notes=(*result.notes, *gate.notes, *settings.warnings))
    if junit is not None:
        streams.write(junit_text(result), junit)
    more = {"config": settings.path} | sides.warnings_dict()
    pipeline.emit(
        output,
        lambda: pipeline.schema("check") | to_dict(result, output.top) | more,
        lambda: compare.check(result, output.top, settings.path),
        compare.check_rows,
    )
    if not result.passed:
        raise typer.Exit(EXIT_GATE_FAILED)
