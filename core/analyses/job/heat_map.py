"""Ranks by iterations, in a grid of bounded size."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracegraph.core.analyses.iterations import Iteration
from tracegraph.core.base.arrays import Ints, run_starts

MAX_ROWS, MAX_COLUMNS = 256, 128
FIGURES = ("wall", "host", "compute", "exposed_communication", "idle")


@dataclass(frozen=True, kw_only=True)
class HeatMap:
    """A cell that stands for several ranks or iterations has the largest of their values."""

    rows: list[str]
    columns: list[str]
    row_of_trace: list[int]
    first_iterations: list[int]  # of each column
    figures_ns: dict[str, list[list[int]]]  # -1 where there is no value


def _bins(labels: Sequence[str], most: int) -> tuple[Ints, list[str]]:
    of_label = np.arange(len(labels)) * min(most, len(labels)) // len(labels)
    first = np.flatnonzero(np.diff(of_label, prepend=-1)).tolist()
    last = [index - 1 for index in (*first[1:], len(labels))]
    return of_label, [
        labels[a] if a == b else f"{labels[a]}-{labels[b]}"
        for a, b in zip(first, last, strict=True)
    ]


def _value(step: Iteration, figure: str) -> int:
    if figure in ("wall", "host"):
        return int(getattr(step, f"{figure}_ns"))
    return max((int(getattr(device, f"{figure}_ns")) for device in step.devices), default=-1)


def heat_map(labels: Sequence[str], by_trace: Sequence[Sequence[Iteration]]) -> HeatMap | None:
    indexes = sorted({step.index for steps in by_trace for step in steps})
    if not indexes:
        return None
    row_of, rows = _bins(labels, MAX_ROWS)
    column_of, columns = _bins(list(map(str, indexes)), MAX_COLUMNS)
    place = dict(zip(indexes, column_of.tolist(), strict=True))
    grids = np.full((len(rows), len(columns), len(FIGURES)), -1)
    for row, steps in zip(row_of.tolist(), by_trace, strict=True):
        for step in steps:
            cell = grids[row, place[step.index]]
            np.maximum(cell, [_value(step, figure) for figure in FIGURES], out=cell)
    figures_ns = {
        figure: grids[:, :, i].tolist()
        for i, figure in enumerate(FIGURES)
        if grids[:, :, i].max() > 0
    }
    return HeatMap(
        rows=rows,
        columns=columns,
        row_of_trace=row_of.tolist(),
        first_iterations=np.array(indexes)[run_starts(column_of)].tolist(),
        figures_ns=figures_ns,
    )
