"""diff, baseline and check."""

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from tracegraph.cli.exit_codes import EXIT_GATE_FAILED
from tracegraph.cli.options import Filters, Output, Rates, Reading, Traces, option

if TYPE_CHECKING:
    from tracegraph.cli.sides import SideReader
    from tracegraph.parsers.sidecars.config import Config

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
) -> "tuple[Config, SideReader]":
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
        streams.check_target(target, [settings.path] if settings.path else [])
    whole_jobs = not (allow_missing_ranks or settings.allow_missing_ranks)
    sides = SideReader(filters, reading, targets, whole_jobs)
    sides.follow(settings)
    return settings, sides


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
    from tracegraph.cli.sides import SideReader
    from tracegraph.cli.snapshot_inputs import snapshots_at
    from tracegraph.cli.views import compare
    from tracegraph.core.analyses.compare import diff as core
    from tracegraph.core.base.results import to_dict

    if snapshots_at([base]) or snapshots_at([new]):
        from tracegraph.cli import snapshots

        snapshots.diff(base, new, filters, output, reading)
        return
    sides = SideReader(filters, reading, [output.output])
    before, after = sides.stored(base), sides.stored(new)
    result = core.diff(before or sides.measure([base]), after or sides.measure([new]))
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
    from tracegraph.core.analyses.compare import baseline_format
    from tracegraph.core.analyses.compare.changes import SideInfo
    from tracegraph.core.analyses.compare.refusals import require_sound

    _, sides = _gate_reader(config, filters, reading, [output], allow_missing_ranks)
    result = sides.measure(traces)
    require_sound(result, "the trace", allow_damaged)
    streams.write(baseline_format.dumps(result), output)
    if output is not None and str(output) != "-":
        streams.write(f"Wrote {output}: {compare.side_text(SideInfo.of(result))}\n", None)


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
    from tracegraph.cli.snapshot_inputs import snapshots_at
    from tracegraph.cli.views import compare
    from tracegraph.core.analyses.compare import check as core
    from tracegraph.core.analyses.compare.metrics import METRICS
    from tracegraph.core.analyses.compare.rules import gate_rules
    from tracegraph.core.base.errors import UsageError
    from tracegraph.core.base.results import to_dict

    if list_metrics:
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
        targets = [output.output, junit]
        settings, sides = _gate_reader(config, filters, reading, targets, allow_missing_ranks)
        if snapshots_at(traces):
            from tracegraph.cli import snapshots

            gate = snapshots.Gate(baseline, max_regression, budget, allow_damaged, junit)
            snapshots.check(traces, filters, output, reading, settings, gate)
            return
        sides.workload = rates.workload
        # An empty value, as from an unset variable, must be an error and not "no baseline".
        baseline = settings.baseline if baseline is None else baseline
        limit = settings.max_regression if max_regression is None else max_regression
        rules = [*settings.budgets, *settings.rules, *(budget or ())]
        if baseline == "":
            raise UsageError("--baseline is empty")
        gate_rules(rules, limit, baseline is not None)  # before any long read
        base = None if baseline is None else sides.stored(baseline, required=True)
        new = sides.stored(traces[0]) if len(traces) == 1 else None
        if base is None and baseline is not None:
            base = sides.measure([baseline])
        result = core.check(
            new or sides.measure(traces, base),
            baseline=base,
            rules=rules,
            max_regression=limit,
            fail_inconclusive=fail_inconclusive or settings.fail_inconclusive,
            allow_damaged=allow_damaged or settings.allow_damaged,
            allow_mismatch=allow_mismatch or settings.allow_mismatch,
        )
    result = replace(result, notes=result.notes + settings.warnings)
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
