"""Write traces out again, as a flat table or as a Chrome trace."""

import gzip
import io
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from pathlib import Path
from typing import BinaryIO, cast

from tracegraph.cli import pipeline, streams
from tracegraph.cli.options import Reading
from tracegraph.cli.render.tabular import WRITERS
from tracegraph.cli.trace_files import TraceFiles
from tracegraph.core.base.errors import UsageError
from tracegraph.core.base.extras import require
from tracegraph.core.derived.selection import Scope, Selection
from tracegraph.core.job.alignment import Clock, align
from tracegraph.core.model.args import ALL, ARG_GROUPS, ArgRequest
from tracegraph.core.tables import export
from tracegraph.parsers.producers.kineto.writer import ChromeWriter, header
from tracegraph.parsers.run.inputs import InputFiles
from tracegraph.parsers.run.results import Entry

_BY_SUFFIX = {
    ".csv": "csv",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
    ".parquet": "parquet",
    ".json": "chrome",
}


@dataclass(frozen=True, kw_only=True)
class ExportRequest:
    inputs: InputFiles
    reading: Reading
    selection: Selection
    args: list[str]
    python_frames: bool
    target: Path | None


def choose_format(given: str | None, json: bool, target: Path | None) -> str:
    """The format, from --format, else --json, else the file's name."""
    suffix = Path(target.name.lower().removesuffix(".gz")).suffix if target else ""
    chosen = given or ("jsonl" if json else _BY_SUFFIX.get(suffix or ".csv"))
    if chosen is None:
        raise UsageError(f"{target}: its name does not tell the format. Add --format.")
    if json and chosen != "jsonl":
        raise UsageError(f"--json and --format {chosen} contradict each other")
    if chosen == "parquet":
        require("pyarrow", "parquet", "Parquet")
        if target is None and sys.stdout.isatty():
            raise UsageError("Parquet is binary. Name a file with -o.")
    return chosen


@contextmanager
def _opened(target: Path | None) -> Iterator[BinaryIO]:
    with streams.open_output(target) as file:
        if target is not None and target.suffix == ".gz":
            with gzip.GzipFile("", "wb", 4, file, mtime=0) as packed:
                yield cast(BinaryIO, packed)
        elif isinstance(file, io.FileIO):  # unbuffered, so one write may take only a part
            with open(file.fileno(), "wb", closefd=False) as buffered:
                yield buffered
        else:
            yield file


def write_table(request: ExportRequest, format: str) -> None:
    names = request.args
    traces = TraceFiles(request.inputs, request.reading, comes_back=True, args=names)
    arg_types = export.merge_types(
        traces.read(partial(export.arg_types, request=ArgRequest.only(names)))
    )
    for name in sorted(set(names) - {ALL, *ARG_GROUPS, *arg_types}):
        streams.say("note", f"no event has the arg {name!r}; --args all shows the names there are")
    scopes = (Scope.of(trace, request.selection) for _, trace in traces)
    chunks = (
        export.records(scope, rows, arg_types)
        for scope in scopes
        for rows in export.chunks(export.chosen_rows(scope, request.python_frames))
    )
    with _opened(request.target) as file:
        WRITERS[format](file, export.column_types(arg_types), chunks)
    pipeline.finish(request.reading, traces.results)


def _lane_prefix(entry: Entry[Clock]) -> str:
    if entry.rank is None:
        return f"{Path(entry.path).name}: "
    return f"rank {entry.rank} run {entry.run}: " if entry.run else f"rank {entry.rank}: "


def write_chrome(
    request: ExportRequest, *, counters: bool, critical_path: bool, aligned: bool
) -> None:
    names = request.args or [ALL]
    traces = TraceFiles(request.inputs, request.reading, comes_back=True, args=names)
    axis = align(traces.read(partial(Clock.of, selection=request.selection)), aligned)
    entries = traces.results.entries
    several = len(entries) > 1
    if several and aligned and (count := axis.corrected.count(False)):
        streams.say(
            "note",
            f"{count} of the traces share no collective with the rest, and keep their own clock",
        )
    warnings = sorted({warning.code for entry in entries for warning in entry.warnings})
    if traces.results.failed or any(
        pipeline.lost_traces(request.inputs, traces.results, request.reading)
    ):
        warnings.append("lost_trace")
    world_size = max(entry.world_size or 0 for entry in entries) or None
    with _opened(request.target) as file:
        writer = ChromeWriter(
            file, ArgRequest.of(names), request.python_frames, counters, critical_path
        )
        for index, (entry, trace) in enumerate(traces):
            if index == 0:
                only = None if several else trace
                writer.begin(header(only, world_size, axis.base_unix_ns, warnings))
            scope, shift_ns = Scope.of(trace, request.selection), axis.shifts_ns[index]
            if several:
                rank = index if entry.rank is None else entry.rank
                writer.add(scope, shift_ns, _lane_prefix(entry), rank)
            else:
                writer.add(scope, shift_ns, "", None)
        writer.end()
    pipeline.finish(request.reading, traces.results)
