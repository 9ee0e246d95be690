"""What every command does: find and read the traces, report problems, print the result."""

import os
import shutil
import sys
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import typer

from tracegraph.cli import streams
from tracegraph.cli.exit_codes import EXIT_ERROR
from tracegraph.cli.options import Format, Output, Reading, refuse
from tracegraph.cli.render import data
from tracegraph.core.base.errors import UsageError, compile_pattern
from tracegraph.core.base.results import to_dict
from tracegraph.core.base.units import parse_size, plural
from tracegraph.core.derived.selection import parse_range
from tracegraph.core.job.presence import missing_ranks, ranges_text
from tracegraph.core.model.args import ArgRequest
from tracegraph.core.model.recording import CaptureMatch
from tracegraph.core.model.trace import Trace
from tracegraph.parsers.io import engines, sniff
from tracegraph.parsers.io.discovery import Discovery, discover
from tracegraph.parsers.io.limits import MAX_UNPACKED_BYTES
from tracegraph.parsers.io.options import ReadOptions, Split
from tracegraph.parsers.io.sources import Source
from tracegraph.parsers.producers.registry import holds_trace
from tracegraph.parsers.run.batch import Batch, Entry, map_traces
from tracegraph.parsers.run.reading import rank_in_name
from tracegraph.parsers.sidecars.registry import SidecarAnalyses

if TYPE_CHECKING:
    from tracegraph.cli.render.document import Block

R = TypeVar("R")

# Every analysis loads these, so that any command finds what the one before it cached.
ANALYSIS_ARGS = ("shapes", "nccl")
# Past this many, tables and repeated messages are cut. JSON and CSV hold every trace.
MAX_SHOWN = 8
# Why a file is skipped that is a recording all the same.
RECORDINGS = (
    sniff.SNAPSHOT,
    sniff.FLIGHT,
    sniff.EXECUTION_TRACE,
    engines.FRONT_END,
    engines.CAPTURE,
)


def read_options(reading: Reading, args: Iterable[str] = ()) -> ReadOptions:
    for pattern in reading.communication or ():
        compile_pattern(pattern, "--communication")
    for pattern in reading.not_communication or ():
        compile_pattern(pattern, "--not-communication")
    limit = reading.max_unpacked
    return ReadOptions(
        args=ArgRequest.of([*ANALYSIS_ARGS, *args]),
        capture=tuple(map(os.path.expanduser, reading.capture or ())),
        communication=tuple(reading.communication or ()),
        not_communication=tuple(reading.not_communication or ()),
        backend=reading.backend.value,
        jobs=reading.jobs,
        cache=not reading.no_cache,
        max_unpacked_bytes=parse_size(limit, "--max-unpacked") if limit else MAX_UNPACKED_BYTES,
        split=Split.ALWAYS if reading.splits_processes else Split.NEVER,
    )


def listed_ranks(texts: Iterable[str] | None, option: str) -> frozenset[int]:
    bounds = [parse_range(part, option) for text in texts or () for part in text.split(",")]
    return frozenset(r for low, high in bounds for r in range(low, min(high, low + 10**6) + 1))


def wanted_ranks(reading: Reading) -> frozenset[int] | None:
    return listed_ranks(reading.rank, "--rank") or None


def find(paths: Sequence[str], reading: Reading, *targets: Path | None) -> Discovery:
    """The sources behind `paths`, once it is sure that no output would overwrite an input."""
    found = discover(paths, holds_trace)
    for target in targets:
        # An earlier output in a directory of traces is no input, and may be replaced.
        found.sources = [s for s in found.sources if not (s.discovered and _is_ours(s, target))]
    protect_inputs(found, paths, reading, *targets)
    return found


def protect_inputs(
    found: Discovery, paths: Sequence[str], reading: Reading, *targets: Path | None
) -> None:
    """Refuse a target that is a trace, a part of one, or a capture. Also two that are one file."""
    files = [os.path.realpath(target) for target in targets if target and str(target) != "-"]
    if repeated := [file for file in files if files.count(file) > 1 and file != os.devnull]:
        raise UsageError(f"two outputs name the same file, {repeated[0]}")
    for target in targets:
        streams.check_target(target, _input_files(found, paths, reading))


def _input_files(found: Discovery, paths: Sequence[str], reading: Reading) -> Iterator[str]:
    """Also the recordings beside them that this command passes over."""
    yield from paths
    yield from (path for path, why in found.skipped if why in RECORDINGS)
    beside = {folder for source in found.sources for folder in engines.captures_beside(source)}
    captures = [*map(os.path.expanduser, reading.capture or ()), *beside]
    for source in (*found.sources, *discover(captures, holds_trace, workers_only=False).sources):
        yield from (part.file for part in (source, *source.rest, *source.side_files))


def _is_ours(source: Source, target: Path | None) -> bool:
    if target is None or source.member or source.file != os.path.abspath(target):
        return False
    from tracegraph.parsers.sidecars.baselines import is_baseline

    return b'"tracegraph/' in source.head(64) or is_baseline(source)


def read(
    found: Discovery,
    reading: Reading,
    function: Callable[[Trace], R],
    args: Iterable[str] = (),
    by_file: bool = True,
    sidecars: SidecarAnalyses[R] | None = None,
    quietly: bool = False,
) -> Batch[R]:
    """Apply `function` to each trace, and report on standard error what went wrong.

    `quietly` is for a second reading, whose notes and warnings have been given.
    """
    if any(source.size_bytes is None for source in found.sources):
        refuse("a pipe, which a cluster cannot read", reading, "scheduler")
    options, ranks = read_options(reading, args), wanted_ranks(reading)
    with streams.progress_bar(sum(source.total_bytes for source in found.sources)) as progress:
        batch = map_traces(
            found,
            options,
            function,
            sidecars=sidecars,
            ranks=ranks,
            scheduler=reading.scheduler,
            progress=progress,
            by_file=by_file,
        )
    if quietly and not batch.failed:
        return batch
    report_problems(batch)
    if absent := sorted((ranks or set()) - {entry.rank for entry in batch.entries}):
        streams.say("note", f"--rank also names {ranges_text(absent)}, which no trace has")
    # One named file is a deliberate choice of one rank. A directory is meant to be the job.
    if ranks is None and (len(found.sources) > 1 or found.sources[0].discovered):
        _note_ranks(batch)
    return batch


def _note_ranks(batch: Batch[Any]) -> None:
    ranked = [entry for entry in batch.entries if entry.rank is not None]
    world_size = max((entry.world_size or 0 for entry in ranked), default=0)
    if absent := missing_ranks([entry.rank for entry in ranked], world_size):
        streams.say(
            "note", f"{len(absent):,} of {world_size:,} ranks are missing: {ranges_text(absent)}"
        )
    if repeated := sorted({entry.rank or 0 for entry in ranked if entry.run}):
        streams.say(
            "note",
            f"several traces have rank {ranges_text(repeated)}; "
            "they are kept apart as runs 0, 1... in order of path",
        )


def _say_all(level: str, problems: Iterable[tuple[str, str, str]]) -> None:
    """Each problem is a kind, a path and a message. One kind is not said a thousand times."""
    by_kind = defaultdict(list)
    for kind, path, message in problems:
        by_kind[kind].append(f"{'standard input' if path == '-' else path}: {message}")
    for lines in by_kind.values():
        for line in lines[:MAX_SHOWN]:
            streams.say(level, line)
        if len(lines) > MAX_SHOWN:
            streams.say(level, f"the same for {plural(len(lines) - MAX_SHOWN, 'more file')}")


def _capture_note(match: CaptureMatch) -> str:
    if not match.replayed_count:
        return "it replays no graph, so --capture adds nothing"
    kernels = f"{match.replayed_count:,} replayed kernels"
    if not match.matched_count:
        return f"no capture fits its {kernels}. It must be of the same model and settings"
    how = "names verified" if match.verified else "by position, not all names could be verified"
    unshaped = match.matched_count - match.shaped_count
    return (
        f"captures match {match.matched_count:,} of {kernels} "
        f"({match.matched_pct:.0f}% of their time), {how}"
        + f"; {unshaped:,} get no shapes, which are of another batch size"
        * bool(unshaped)
    )


def report_problems(batch: Batch[R]) -> Batch[R]:
    """Exits 2 if there is no result at all."""
    _say_all("note", ((why, path, f"skipped: {why}") for path, why in batch.skipped))
    _say_all(
        "note", (("capture", e.path, _capture_note(e.capture)) for e in batch.entries if e.capture)
    )
    _say_all(
        "warning",
        (
            (w.code, entry.path, f"{w.message} [{w.code}, count {w.count:,}{place}]")
            for entry in batch.entries
            for w in entry.warnings
            for place in ["" if w.offset_bytes is None else f", first at byte {w.offset_bytes}"]
        ),
    )
    _say_all("error", ((why, path, why) for path, why in batch.failed))
    if batch.entries:
        return batch
    if batch.other_ranks:
        present = ", ".join(map(str, dict.fromkeys(batch.other_ranks))).replace("None", "unknown")
        raise UsageError(f"--rank selects nothing; the ranks found are: {present}")
    if not batch.failed:
        raise UsageError("no trace was found. Expected files such as *.pt.trace.json.gz.")
    raise typer.Exit(EXIT_ERROR)


def lost_traces(found: Discovery, batch: Batch[Any], reading: Reading) -> Iterator[tuple[str, str]]:
    """The skipped files that lie where a trace should be, each with why it is none."""
    wanted, present = wanted_ranks(reading), {entry.rank for entry in batch.entries}
    sources = {source.path: source for source in found.sources}
    for path, why in batch.skipped:
        rank = rank_in_name(path)
        if wanted is not None and rank is not None and rank not in wanted:
            continue
        is_only_file_of_rank = rank is not None and rank not in present
        head = sources[path].head(sniff.HEAD_BYTES) if path in sources else b""
        if sniff.should_be_a_trace(path, head, why, is_only_file_of_rank):
            yield path, why


def finish(reading: Reading, *batches: Batch[Any]) -> None:
    """Exits 2 if a file failed, or if there was a warning under --strict."""
    if reading.strict and any(entry.warnings for batch in batches for entry in batch.entries):
        raise UsageError("there were warnings, and --strict makes them an error")
    if any(batch.failed for batch in batches):
        raise typer.Exit(EXIT_ERROR)


def emit(
    output: Output,
    plain: Callable[[], dict[str, Any]],
    blocks: Callable[[], Sequence["Block"]],
    rows: Callable[[dict[str, Any]], Iterable[dict[str, Any]]],
) -> None:
    """Print in the chosen format: `plain` as JSON, its `rows` as CSV, or `blocks` for reading."""
    chosen = output.chosen_format
    if chosen == Format.JSON:
        streams.write(data.json_text(plain()), output.output)
    elif chosen == Format.CSV:
        streams.write(data.csv_text(rows(plain())), output.output)
    elif chosen == Format.MARKDOWN:
        from tracegraph.cli.render import markdown

        streams.write(markdown.render(blocks()), output.output)
    else:
        _emit_table(blocks(), output.output)


def _emit_table(blocks: Sequence["Block"], target: Path | None) -> None:
    from tracegraph.cli.render import terminal

    on_screen = target is None and sys.stdout.isatty()
    colour = on_screen and not os.environ.get("NO_COLOR") and os.environ.get("TERM") != "dumb"
    asked = on_screen or "COLUMNS" in os.environ
    text = terminal.render(
        blocks, max(shutil.get_terminal_size().columns, 40) if asked else 80, colour
    )
    encoding = (target is None and sys.stdout.encoding) or "utf-8"
    plain_glyphs = not encoding.lower().startswith("utf")
    streams.write(text.translate(terminal.ASCII) if plain_glyphs else text, target, encoding)


def schema(command: str) -> dict[str, Any]:
    return {"schema": f"tracegraph/{command}/1"}


def entry_dict(entry: Entry[Any], top: int | None) -> dict[str, Any]:
    identity = {"path": entry.path, "rank": entry.rank, "run": entry.run}
    reading = {"capture": to_dict(entry.capture), "warnings": to_dict(entry.warnings)}
    return {**identity, **to_dict(entry.result, top), **reading}


def warnings_dict(*batches: Batch[Any] | None) -> dict[str, Any]:
    """For a result that is not per trace: all the files' warnings, each with its path."""
    entries = (entry for batch in batches if batch for entry in batch.entries)
    return {"warnings": [{"path": e.path, **to_dict(w)} for e in entries for w in e.warnings]}


def errors_dict(batch: Batch[Any]) -> dict[str, Any]:
    return {"errors": [{"path": path, "message": why} for path, why in batch.failed]}


def traces_dict(command: str, batch: Batch[Any], top: int | None) -> dict[str, Any]:
    entries = [entry_dict(entry, top) for entry in batch.entries]
    return schema(command) | {"traces": entries} | errors_dict(batch)


def entry_title(entry: Entry[Any], entries: Sequence[Entry[Any]]) -> str:
    notes = [] if entry.rank is None else [f"rank {entry.rank}"]
    if entry.rank is not None and any(e.run and e.rank == entry.rank for e in entries):
        notes.append(f"run {entry.run}")
    path = "standard input" if entry.path == "-" else entry.path
    return f"{path} ({', '.join(notes)})" if notes else path


def trace_rows(plain: dict[str, Any], path: str) -> Iterable[dict[str, Any]]:
    """CSV rows from the nested lists named by `path`, as in "devices.causes"."""
    first, *rest = path.split(".")
    for entry in plain["traces"]:
        identity = {key: entry[key] for key in ("path", "rank", "run")}
        if not entry[first]:
            yield identity
        for item in entry[first] or ():
            for row in data.flatten(item, rest):
                yield identity | {f"{first}_{k}" if k in identity else k: v for k, v in row.items()}


def trace_blocks(batch: Batch[R], view: Callable[[R], Sequence["Block"]]) -> list["Block"]:
    from tracegraph.cli.render.document import Heading, Text

    blocks: list[Block] = []
    for entry in batch.entries[:MAX_SHOWN]:
        blocks += [Heading(entry_title(entry, batch.entries)), *view(entry.result)]
    if len(batch.entries) > MAX_SHOWN:
        more = plural(len(batch.entries) - MAX_SHOWN, "more trace")
        blocks += [Heading(f"{more} not shown"), Text("Pick some with --rank, or use --json.")]
    return blocks


def show(
    command: str,
    batch: Batch[R],
    output: Output,
    view: Callable[[R, int | None], Sequence["Block"]],
    csv: str,
    more: Mapping[str, Any] | None = None,
    summary: Sequence["Block"] | None = None,
) -> None:
    """Print a result per trace. `view` gets the result and --top.

    `more` are results for the JSON's top level, and `summary` is shown in place of the traces.
    """
    emit(
        output,
        lambda: (
            traces_dict(command, batch, output.top)
            | {key: to_dict(value, output.top) for key, value in (more or {}).items()}
        ),
        lambda: summary or trace_blocks(batch, lambda result: view(result, output.top)),
        lambda plain: trace_rows(plain, csv),
    )


def run(
    command: str,
    paths: Sequence[str],
    reading: Reading,
    output: Output,
    analysis: Callable[[Trace], R],
    view: Callable[[R, int | None], Sequence["Block"]],
    csv: str,
) -> None:
    """A whole per-trace command. `analysis` must be picklable."""
    batch = read(find(paths, reading, output.output), reading, analysis)
    show(command, batch, output, view, csv)
    finish(reading, batch)
