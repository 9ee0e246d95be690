"""Collectives of one group and number on which the ranks disagree."""

import math
from collections import defaultdict
from collections.abc import Hashable, Iterator

import numpy as np

from tracegraph.core.analyses.hang.results import Mismatch, Variant
from tracegraph.core.analyses.hang.table import Table
from tracegraph.core.base.arrays import Ints, run_ends
from tracegraph.core.base.symbols import intern
from tracegraph.core.model.flight import Call
from tracegraph.core.semantics.flight import Operation

KINDS = ("operation", "dtype", "size")


def _terms(call: Call, operation: Operation) -> tuple[Hashable, ...]:
    """What the members must agree on, for each of KINDS. Shapes may differ, but not their sizes."""
    if not operation.has_equal_sizes:
        # Only the root of a scatter has inputs.
        return operation.name, frozenset(call.dtypes) if operation.needs_all else None, None
    counts = (sum(map(math.prod, shapes)) for shapes in (call.input_sizes, call.output_sizes))
    return operation.name, frozenset(call.dtypes), tuple(counts)


def _variant(table: Table, rows: list[int]) -> Variant:
    call, (stack, owner) = table.calls[table.call[rows[0]]], table.place(rows[0])
    ranks = tuple(table.rank[rows].tolist())
    return Variant(ranks=ranks, **call._asdict(), stack=stack, owner=owner)


def _mismatch(table: Table, rows: Ints, terms: list[tuple[Hashable, ...]]) -> Mismatch:
    own = [terms[call] for call in table.call[rows].tolist()]
    kind = next(index for index in range(len(KINDS)) if len({each[index] for each in own}) > 1)
    agreeing = defaultdict(list)
    for row, each in zip(rows.tolist(), own, strict=True):
        agreeing[each].append(row)
    variants = [_variant(table, same) for same in sorted(agreeing.values(), key=len, reverse=True)]
    has_majority = 2 * len(variants[0].ranks) > len(rows)
    key = table.groups[table.group[rows[0]]]
    return Mismatch(
        kind=KINDS[kind],
        group=key.name,
        description=key.description,
        collective_seq_id=int(table.sequence[rows[0]]),
        is_finished=bool(table.is_finished[rows].all()),
        odd_ranks=tuple(sorted(r for v in variants[1:] for r in v.ranks)) if has_majority else (),
        variants=tuple(variants),
    )


def find_mismatches(table: Table) -> Iterator[tuple[int, Mismatch]]:
    """Each group's first, and its first unfinished one, with the group. The rest follow from those."""
    terms = list(map(_terms, table.calls, table.operations))
    signature = intern(terms)[1]
    with_transfers = set(np.unique(table.group[table.is_transfer]).tolist())
    is_last_of_launch = run_ends(table.launch_row)
    for group, rows in table.collectives.items():
        rows = rows[is_last_of_launch[rows]]
        rows = rows[np.argsort(table.sequence[rows], kind="stable")]
        number, own = table.sequence[rows], signature[table.call[rows]]
        disputed = number[1:][(number[1:] == number[:-1]) & (own[1:] != own[:-1])]
        unfinished = np.intersect1d(disputed, number[~table.is_finished[rows]])
        # Some releases count a batch of sends as a collective, which shifts the ranks' numbers.
        first = disputed[:0] if group in with_transfers else disputed[:1]
        for each in np.union1d(first, unfinished[:1]).tolist():
            yield group, _mismatch(table, rows[number == each], terms)
