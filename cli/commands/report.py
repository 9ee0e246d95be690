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
    from tracegraph.cli import pipeline
    from tracegraph.cli.sides import SideReader
    from tracegraph.cli.snapshot_inputs import snapshots_in

    found = pipeline.find(traces, output)
    if dumped := snapshots_in(found, traces, output):
        from tracegraph.cli import snapshots

        snapshots.report(dumped, filters, reading, output, baseline)
    else:
        from tracegraph.cli.report.traces import write

        write(found, traces, SideReader(filters, reading, [output]), output, baseline)
