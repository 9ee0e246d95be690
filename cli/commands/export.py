"""export."""

from pathlib import Path
from typing import Annotated, Literal

from tracegraph.cli.options import Filters, Reading, Traces, option

ExportFormat = Literal["csv", "jsonl", "parquet", "chrome"]


def export(
    traces: Traces,
    filters: Filters,
    reading: Reading,
    format: Annotated[
        ExportFormat | None,
        option(
            "--format",
            metavar="FORMAT",
            help="csv, jsonl, parquet or chrome. Default: by -o, else csv.",
        ),
    ] = None,
    json: Annotated[bool, option("--json", help="Short for --format jsonl.")] = False,
    output: Annotated[
        Path | None,
        option("--output", "-o", metavar="FILE", help="Write here. A name in .gz is compressed."),
    ] = None,
    args: Annotated[
        list[str] | None,
        option(
            "--args", metavar="NAMES", help="Args to add: names, groups such as shapes, or all."
        ),
    ] = None,
    no_python: Annotated[bool, option("--no-python", help="Leave out Python frames.")] = False,
    counters: Annotated[
        bool, option("--counters", help="chrome: add queue depth, copy bandwidth and memory.")
    ] = False,
    critical_path: Annotated[
        bool, option("--critical-path", help="chrome: add the critical path as a lane.")
    ] = False,
    no_align: Annotated[
        bool, option("--no-align", help="chrome: keep each rank's clock as recorded.")
    ] = False,
) -> None:
    """Write the events for jq, DuckDB or pandas, or a trace for Perfetto.

    Example: tracegraph export trace.json.gz --iterations 5 --no-python -o step5.json
    """
    from tracegraph.cli import pipeline
    from tracegraph.cli.export import files
    from tracegraph.core.base.errors import UsageError

    chosen = files.choose_format(format, json, output)
    if chosen != "chrome" and (counters or critical_path or no_align):
        raise UsageError("--counters, --critical-path and --no-align need --format chrome")
    request = files.ExportRequest(
        inputs=pipeline.find(traces, reading, output),
        reading=reading,
        selection=filters.selection,
        args=[name.strip() for text in args or () for name in text.split(",") if name.strip()],
        python_frames=not no_python,
        target=output,
    )
    if chosen == "chrome":
        files.write_chrome(
            request, counters=counters, critical_path=critical_path, aligned=not no_align
        )
    else:
        files.write_table(request, chosen)
