"""Collect rows one by one, for formats whose records must be read in turn."""

from dataclasses import dataclass, field
from typing import Any

import numpy as np

from tracegraph.core.model.recording import Lane
from tracegraph.core.semantics.host import BackwardMark
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft


@dataclass(slots=True)
class Row:
    role: Role
    lane: Lane
    category: str
    name: str
    start_ns: int
    duration_ns: int = 0
    kind: Kind = Kind.NONE
    correlation: int = -1
    backward_mark: BackwardMark = BackwardMark.NONE
    args: dict[str, Any] = field(default_factory=dict)

    @property
    def end_ns(self) -> int:
        return self.start_ns + self.duration_ns


def append_rows(draft: Draft, rows: list[Row]) -> None:
    numbers = ("start_ns", "duration_ns", "role", "kind", "correlation", "backward_mark")
    added = draft.append(
        len(rows),
        name_id=draft.names.ids(row.name for row in rows),
        category_id=draft.categories.ids(row.category for row in rows),
        lane_id=draft.lanes.ids(row.lane for row in rows),
        **{name: np.array([getattr(row, name) for row in rows], np.int64) for name in numbers},
    )
    draft.set_args(zip(added.tolist(), (row.args for row in rows), strict=True))
