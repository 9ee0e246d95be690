"""Print a command's result in the format that was asked for."""

import os
import shutil
import sys
from collections.abc import Callable, Iterable, Mapping, Sequence
from functools import partial
from operator import itemgetter
from pathlib import Path
from typing import TYPE_CHECKING, Any

from tracegraph.cli import streams
from tracegraph.cli.options import Output
from tracegraph.cli.render import data
from tracegraph.core.base.results import to_dict
from tracegraph.core.base.units import plural
from tracegraph.parsers.run.results import Entry, R, Results

if TYPE_CHECKING:
    from tracegraph.cli.render.document import Block

# Past this many, tables and repeated messages are cut. JSON and CSV hold every trace.
MAX_SHOWN = 8
# Makes the rows of the CSV from the JSON.
Rows = Callable[[dict[str, Any]], Iterable[dict[str, Any]]]


def emit(
    output: Output,
    plain: Callable[[], dict[str, Any]],
    blocks: Callable[[], Sequence["Block"]],
    rows: Rows,
) -> None:
    """Print in the chosen format: `plain` as JSON, its `rows` as CSV, or `blocks` for reading."""
    chosen = output.chosen_format
    if chosen == "json":
        streams.write(data.json_text(plain()), output.output)
    elif chosen == "csv":
        streams.write(data.csv_text(rows(plain())), output.output)
    elif chosen == "markdown":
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


def answer(
    command: str,
    result: object,
    output: Output,
    blocks: Callable[[], Sequence["Block"]],
    rows: str | Rows,
    **more: object,
) -> None:
    """Print one result for all the inputs. `rows` may name a list in it, and `more` adds keys."""
    csv = itemgetter(rows) if isinstance(rows, str) else rows
    emit(output, lambda: schema(command) | to_dict(result, output.top) | more, blocks, csv)


def entry_dict(entry: Entry[Any], top: int | None) -> dict[str, Any]:
    identity = {"path": entry.path, "rank": entry.rank, "run": entry.run}
    reading = {"capture": to_dict(entry.capture), "warnings": to_dict(entry.warnings)}
    return {**identity, **to_dict(entry.result, top), **reading}


def warnings_dict(*sides: Results[Any]) -> dict[str, Any]:
    """All the files' warnings, each with its path, for a result that is not per trace."""
    entries = (entry for results in sides for entry in results.entries)
    return {"warnings": [{"path": e.path, **to_dict(w)} for e in entries for w in e.warnings]}


def errors_dict(results: Results[Any]) -> dict[str, Any]:
    return {"errors": [{"path": path, "message": why} for path, why in results.failed]}


def traces_dict(command: str, results: Results[Any], top: int | None) -> dict[str, Any]:
    entries = [entry_dict(entry, top) for entry in results.entries]
    return schema(command) | {"traces": entries} | errors_dict(results)


def entry_title(entry: Entry[Any], entries: Sequence[Entry[Any]]) -> str:
    notes = [] if entry.rank is None else [f"rank {entry.rank}"]
    if entry.rank is not None and any(e.run and e.rank == entry.rank for e in entries):
        notes.append(f"run {entry.run}")
    path = "standard input" if entry.path == "-" else entry.path
    return f"{path} ({', '.join(notes)})" if notes else path


def titled(results: Results[R]) -> list[tuple[str, R]]:
    return [(entry_title(entry, results.entries), entry.result) for entry in results.entries]


def trace_rows(plain: dict[str, Any], path: str) -> Iterable[dict[str, Any]]:
    """CSV rows from the nested lists named by `path`, as in "devices.causes"."""
    lists = path.split(".")
    for entry in plain["traces"]:
        yield from data.flatten({k: entry[k] for k in ("path", "rank", "run", lists[0])}, lists)


def trace_blocks(results: Results[R], view: Callable[[R], Sequence["Block"]]) -> list["Block"]:
    from tracegraph.cli.render.document import Heading, Text

    blocks: list[Block] = []
    for entry in results.entries[:MAX_SHOWN]:
        blocks += [Heading(entry_title(entry, results.entries)), *view(entry.result)]
    if len(results.entries) > MAX_SHOWN:
        more = plural(len(results.entries) - MAX_SHOWN, "more trace")
        blocks += [Heading(f"{more} not shown"), Text("Pick some with --rank, or use --json.")]
    return blocks


def show(
    command: str,
    results: Results[R],
    output: Output,
    view: Callable[[R, int | None], Sequence["Block"]],
    csv: str | Rows,
    more: Mapping[str, Any] | None = None,
    summary: Sequence["Block"] | None = None,
) -> None:
    """Print a result per trace. `view` gets the result and --top.

    `more` are results for the JSON's top level, and `summary` is shown in place of the traces.
    """
    emit(
        output,
        lambda: (
            traces_dict(command, results, output.top)
            | {key: to_dict(value, output.top) for key, value in (more or {}).items()}
        ),
        lambda: summary or trace_blocks(results, lambda result: view(result, output.top)),
        partial(trace_rows, path=csv) if isinstance(csv, str) else csv,
    )
