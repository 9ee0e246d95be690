"""Documents as HTML. Every piece of trace text passes through `text`."""

import base64
import hashlib
import html
import json
import pkgutil
from collections.abc import Sequence
from dataclasses import dataclass
from string import Template
from typing import Any

import tracegraph
from tracegraph.cli.render.document import Bar, Block, Column, Facts, Heading, Table, Text, depth_of
from tracegraph.core.base.text import printable
from tracegraph.core.base.units import format_ns
from tracegraph.core.semantics.names import shorten_all

SHORT_NAME, LONG_NAME = 90, 400
# A table stops here, whatever its rows hold, so that the file stays small.
MAX_TABLE_BYTES, MAX_TEXT = 150_000, 1000
SEARCH_FROM_ROWS = 8
_PART_COLOURS = ("compute", "communication", "memory", "idle")


@dataclass(frozen=True)
class Chart:
    """Drawn by report.js from `data`."""

    kind: str
    data: Any


@dataclass(frozen=True)
class Section:
    id: str
    title: str
    blocks: Sequence[Block | Chart]


def text(value: str) -> str:
    return html.escape(printable(value[:MAX_TEXT]))


def _cell(column: Column, value: Any, shown: str) -> str:
    if column.unit == "name":
        full = column.format(value)
        title = f' title="{text(full[:LONG_NAME])}"' * (full != shown)
        return f'<td class="name"{title}>{"&nbsp;" * 4 * depth_of(value)}{text(shown)}</td>'
    number = isinstance(value, int | float) and not isinstance(value, bool)
    attributes = f' data-v="{value}"' * number + ' class="n"' * (not column.is_text)
    return f"<td{attributes}>{text(shown)}</td>"


def _table(table: Table) -> str:
    columns = []
    for index, column in enumerate(table.columns):
        values = [row[index] for row in table.rows]
        shown = [column.format(value) for value in values]
        shown = shorten_all(shown, SHORT_NAME) if column.unit == "name" else shown
        columns.append([_cell(column, *pair) for pair in zip(values, shown, strict=True)])
    rows, size = [], 0
    for cells in zip(*columns, strict=True):
        if size < MAX_TABLE_BYTES:
            rows.append(f"<tr>{''.join(cells)}</tr>")
            size += len(rows[-1].encode())
    is_tree = table.is_tree
    heads = [
        f'<th class="{"" if c.is_text else "n"}">'
        + (text(c.title) if is_tree else f"<button>{text(c.title)}</button>")
        + "</th>"
        for c in table.columns
    ]
    search = '<input type="search" placeholder="Filter" aria-label="Filter rows">'
    cut = f" (the first {len(rows):,} rows)" * (len(rows) < len(table.rows))
    return (
        f'<div class="table"><header><h4>{text(table.title)}{cut}</h4>'
        f"{search * (len(rows) >= SEARCH_FROM_ROWS and not is_tree)}</header>"
        f'<div class="scroll"><table><thead><tr>{"".join(heads)}</tr></thead>'
        f"<tbody>{''.join(rows)}</tbody></table></div></div>"
    )


def _bar(bar: Bar) -> str:
    total = sum(time for _, time in bar.parts) or 1
    parts = [(c, name, ns) for c, (name, ns) in zip(_PART_COLOURS, bar.parts, strict=True) if ns]
    fills = (
        f'<span style="flex:{ns / total:.5f};background:var(--{c})"></span>' for c, _, ns in parts
    )
    keys = (
        f'<span><i style="background:var(--{c})"></i>{text(name)} {format_ns(ns)} '
        f"({100 * ns / total:.0f}%)</span>"
        for c, name, ns in parts
    )
    return (
        f'<h4>{text(bar.title)}</h4><div class="bar">{"".join(fills)}</div><div '
        f'class="legend">{"".join(keys)}</div>'
    )


def _block(block: Block | Chart) -> str:
    if isinstance(block, Chart):
        # Inside a script element only "<" can end the data early.
        data = json.dumps(block.data, separators=(",", ":")).replace("<", "\\u003c")
        return (
            f'<figure data-chart="{block.kind}"><script '
            f'type="application/json">{data}</script></figure>'
        )
    if isinstance(block, Heading):
        return f"<h3>{text(block.text)}</h3>"
    if isinstance(block, Text):
        content = f"<code>{text(block.text)}</code>" if block.is_command else text(block.text)
        return f'<p class="{block.tone}{" indent" * bool(block.indent)}">{content}</p>'
    if isinstance(block, Facts):
        rows = (f"<dt>{text(label)}</dt><dd>{text(value)}</dd>" for label, value in block.rows)
        return f"<dl>{''.join(rows)}</dl>"
    return _bar(block) if isinstance(block, Bar) else _table(block)


def _asset(name: str) -> str:
    return (pkgutil.get_data(__name__, name) or b"").decode().replace("\r\n", "\n")


def page(title: str, sections: Sequence[Section]) -> str:
    script = _asset("report.js")
    return Template(_asset("template.html")).substitute(
        title=text(title),
        version=tracegraph.__version__,
        style=_asset("report.css"),
        script=script,
        script_hash=base64.b64encode(hashlib.sha256(script.encode()).digest()).decode(),
        navigation="".join(f'<a href="#{s.id}">{s.title}</a>' for s in sections),
        sections="\n".join(
            f'<section id="{s.id}"><h2>{s.title}</h2>\n'
            + "\n".join(map(_block, s.blocks))
            + "</section>"
            for s in sections
        ),
    )
