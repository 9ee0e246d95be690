"""report."""

from pathlib import Path
from typing import Annotated

from tracegraph.cli.options import Filters, Reading, Traces, option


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
    from tracegraph.cli.sides import Files, SideReader
    from tracegraph.core.base.errors import UsageError

    sides = SideReader(filters, reading, [output])
    new = sides.open(traces)
    base = None if baseline is None else sides.open([baseline], is_baseline_option=True)
    if not isinstance(new, Files):
        raise UsageError(f"{traces[0]} is a baseline. Give traces, and this file with --baseline.")
    if not new.is_snapshot:
        from tracegraph.cli.report.traces import write

        write(new, sides, output, baseline, base)
    elif base is None or (isinstance(base, Files) and base.is_snapshot):
        from tracegraph.cli import snapshots

        base_files = None if base is None else base.found
        snapshots.report(new.found, filters, reading, output, baseline, base_files)
    else:
        raise UsageError(
            f"{baseline}: a report compares a snapshot only with a snapshot itself, not a baseline"
        )
