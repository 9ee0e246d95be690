"""The one HTML file. Outside its packed data, trace text passes through `_text`."""

import base64
import hashlib
import html
import pkgutil
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from string import Template
from typing import Any

import tracegraph
from tracegraph.cli import streams
from tracegraph.cli.render.document import Facts, Heading, Text
from tracegraph.cli.report.model import Card, Item, View
from tracegraph.cli.report.packing import Part, clean
from tracegraph.core.base.units import plural
from tracegraph.parsers.run.batch import Batch

MAX_PROBLEMS, OPEN_PROBLEMS = 200, 3
# In the order in which they need each other.
SCRIPTS = (
    *("base", "address", "data", "table", "blocks", "chart", "steps", "heat", "roofline"),
    *("memory", "flame", "names", "timeline_rows", "timeline_paint", "timeline_details"),
    *("timeline_input", "timeline", "main"),
)


@dataclass(frozen=True, kw_only=True)
class PackedTrace:
    """A trace or snapshot that has its own views in the report."""

    label: str
    views: Sequence[View]
    packed: str
    # How much later its time 0 is than the job's, where the clocks could be aligned.
    zero_ns: int | None = None


def _text(value: str) -> str:
    return html.escape(clean(value))


def _asset(name: str) -> str:
    return (pkgutil.get_data(f"{__package__}.page", name) or b"").decode().replace("\r\n", "\n")


def _plain(blocks: Iterable[Item]) -> Iterator[str]:
    """The sentences alone, for a viewer that runs no script."""
    for block in blocks:
        if isinstance(block, Card):
            yield from _plain(block.blocks)
        elif isinstance(block, Heading | Text):
            yield f"<p>{_text(block.text)}</p>"
        elif isinstance(block, Facts):
            yield from (f"<p>{_text(label)} {_text(value)}</p>" for label, value in block.rows)


def _problems(batch: Batch[Any]) -> str:
    lines = [f"{path}: {why}" for path, why in batch.failed]
    lines += [
        f"{entry.path}: {w.message} [{w.code}, count {w.count:,}]"
        for entry in batch.entries
        for w in entry.warnings
    ]
    if not lines:
        return ""
    more = [f"{len(lines) - MAX_PROBLEMS:,} more are not shown."] * (len(lines) > MAX_PROBLEMS)
    items = "".join(f"<li>{_text(line)}</li>" for line in lines[:MAX_PROBLEMS] + more)
    return (
        f'<details id="problems"{" open" * (len(lines) <= OPEN_PROBLEMS)}>'
        f"<summary>{plural(len(lines), 'warning')} about the input</summary>"
        f"<ul>{items}</ul></details>"
    )


def title_of(paths: Sequence[str]) -> str:
    return " ".join(Path(path).name or path for path in paths[:3]) + " ..." * (len(paths) > 3)


def write(
    target: Path,
    title: str,
    batch: Batch[Any],
    views: Sequence[View],
    traces: Sequence[PackedTrace],
    beside: int | None = None,
) -> None:
    """`views` are those of all the input. The first trace is shown first, `beside` another."""
    index = Part().packed(
        views,
        titles=[(view.id, view.title) for view in views],
        input_count=len(batch.entries),
        beside=beside,
        traces=[
            {
                "label": clean(trace.label),
                "titles": [(view.id, view.title) for view in trace.views],
                "zero_ns": trace.zero_ns,
            }
            for trace in traces
        ],
    )
    parts = {"index": index} | {f"trace-{at}": trace.packed for at, trace in enumerate(traces)}
    script = '"use strict";\n' + "\n".join(_asset(f"{name}.js") for name in SCRIPTS)
    opening = [*views, traces[0].views[0]]
    page = Template(_asset("template.html")).substitute(
        title=_text(title),
        version=tracegraph.__version__,
        style=_asset("report.css"),
        problems=_problems(batch),
        plain="\n".join(f"<h2>{v.title}</h2>{''.join(_plain(v.blocks))}" for v in opening),
        data="\n".join(
            f'<script type="application/octet-stream" id="{name}">{packed}</script>'
            for name, packed in parts.items()
        ),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
    )
    streams.write(page, target)
    streams.confirm_written(target)
