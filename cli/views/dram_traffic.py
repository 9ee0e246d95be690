"""The view of a survey's loops by DRAM traffic."""

from collections.abc import Sequence

from tracegraph.cli.render.document import Block, Column, Table
from tracegraph.cli.views.common import counted, head
from tracegraph.core.analyses.roofline.dram_traffic import LoopTraffic

DEFAULT_LOOPS = 5


def dram_traffic(loops: Sequence[LoopTraffic], top: int | None) -> list[Block]:
    shown = head(loops, top, DEFAULT_LOOPS)
    columns = [Column("Loop", "name"), Column("DRAM", "bytes"), Column("Share", "pct")]
    columns += [Column("GB/s", "number"), Column("Time", "ns")]
    rows = [(row.name, row.dram_bytes, row.share_pct, row.gbs, row.time_ns) for row in shown]
    title = f"{counted(len(shown), len(loops), 'loop')}, by DRAM traffic"
    return [Table(title, columns, rows)] if shown else []
