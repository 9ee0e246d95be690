"""The copies of an Nsight Systems export, unified memory's migrations among them."""

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, groups
from tracegraph.core.semantics.copies import Direction
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.tables import name_ids, set_ints
from tracegraph.parsers.io.sqlite import Columns

COLUMNS = "bytes copyKind srcKind dstKind migrationCause"
# The export's enumerations, in the words that Kineto uses for the same things.
COPY_KINDS = {
    kind: Direction[name]
    for kind, name in enumerate(
        "HtoD DtoH HtoA AtoH AtoA AtoD DtoA DtoD HtoH PtoP HtoD DtoH DtoD".split(), 1
    )
}
PAGEABLE_KIND = 0
MEMORY_KINDS = dict(enumerate("Pageable Pinned Device Array Managed Device Managed".split()))
MIGRATION_KINDS = (11, 12, 13)
MIGRATION_CAUSES = dict(
    enumerate(("prefetch", "page fault", "speculative prefetch", "eviction", "access counters"), 1)
)


def memory_kind(kind: int) -> str:
    return MEMORY_KINDS.get(kind, "Unknown")


def is_migration(copies: Columns) -> Bools:
    return np.isin(copies["copyKind"], MIGRATION_KINDS)


def _name(kind: int, source: int, target: int, cause: int) -> str:
    direction = COPY_KINDS[kind].name if kind in COPY_KINDS else "Unknown"
    if kind in MIGRATION_KINDS:
        why = f", {MIGRATION_CAUSES[cause]}" if cause in MIGRATION_CAUSES else ""
        return f"Memcpy {direction} (Unified memory{why})"
    return f"Memcpy {direction} ({memory_kind(source)} -> {memory_kind(target)})"


def names(draft: Draft, copies: Columns) -> Ints:
    return name_ids(draft, _name, *(copies[column] for column in COLUMNS.split()[1:]))


def describe(draft: Draft, rows: Ints, copies: Columns) -> None:
    set_ints(draft, "bytes", rows, copies["bytes"])
    for kind, at in groups(copies["copyKind"]):
        draft.copy_direction[rows[at]] = COPY_KINDS.get(kind, Direction.UNKNOWN)
    is_pageable = (copies["srcKind"] == PAGEABLE_KIND) | (copies["dstKind"] == PAGEABLE_KIND)
    # Pinning is no remedy for a migration.
    draft.pageable[rows] = is_pageable & ~is_migration(copies)
