"""What a server's op does not record, and the slices around and inside it do."""

from collections.abc import Sequence

import numpy as np

from tracegraph.core.analyses.roofline.operands import Around, Inputs
from tracegraph.core.base.arrays import Ints, factorize, take
from tracegraph.core.base.symbols import intern
from tracegraph.core.model.server_steps import forward_passes
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.dtypes import dtype_of
from tracegraph.core.semantics.kernels import FAMILY_NAMES
from tracegraph.core.semantics.precision import weight_bits
from tracegraph.core.semantics.roles import Role
from tracegraph.core.semantics.serving import CACHE_WRITE_OP, TOP_K_OP, Draft, batch_of, draft_part


def _inputs(trace: Trace, row: int) -> Inputs:
    dims, types, values = (
        trace.arg(a).get(row) for a in ("input_dims", "input_type", "concrete_inputs")
    )
    return Inputs(trace.name(row), dims if isinstance(dims, list) else [], types, None, values)


def _detailed_pass(trace: Trace, ops: Ints) -> Ints:
    """The name of the forward pass around each op, if it gives the lengths. Else -1."""
    passes = forward_passes(trace)
    has_lengths = trace.by_name(lambda name: bool((b := batch_of(name)) and b.lengths), passes) > 0
    # A draft model has other lengths than the step that it runs in.
    is_draft = np.isin(trace.by_name(draft_part, passes), (Draft.AFTER, Draft.EITHER))
    pass_row = trace.enclosing(passes[has_lengths | is_draft])[ops]
    return np.where(np.isin(pass_row, passes[has_lengths]), trace.name_id[pass_row], -1)


def _cache_size_bytes(trace: Trace) -> int | None:
    rows = trace.select(CACHE_WRITE_OP, Role.OP)
    first = rows[factorize(trace.arg("input_type").codes(rows))[1]] if rows.size else rows
    types = (_inputs(trace, row).types for row in first.tolist())
    dtypes = {dtype_of(each[2]) for each in types if isinstance(each, list) and len(each) > 2}
    only = dtypes.pop() if len(dtypes) == 1 else None
    return only.size_bytes if only else None


def _inside(trace: Trace, ops: Ints, callers: Ints, values: Sequence[int] | Ints) -> Ints:
    """For each op, the largest of the values of those `callers` that lie inside it. Else 0."""
    largest = np.zeros(len(trace) + 1, np.int64)
    np.maximum.at(largest, take(trace.enclosing(ops), callers), values)
    return largest[ops]


def surroundings(trace: Trace, ops: Ints, stated: Around) -> tuple[list[Around], Ints]:
    """The distinct surroundings of these ops, and which each one has. The user's figures stand."""
    top_k = trace.select(TOP_K_OP, Role.OP)
    group, first = factorize(trace.arg("concrete_inputs").codes(top_k))
    chosen = np.array(
        [_inputs(trace, row).integer(1) or 0 for row in top_k[first].tolist()], np.int64
    )
    products = np.flatnonzero(trace.family == FAMILY_NAMES.index("moe_gemm"))
    columns = (
        _detailed_pass(trace, ops),
        _inside(trace, ops, top_k, chosen[group]),
        _inside(trace, ops, trace.caller[products], trace.by_name(weight_bits, products)),
    )
    cache_size_bytes = _cache_size_bytes(trace)
    group, first = factorize(*columns)
    arounds, number = intern(
        stated._replace(
            batch=batch_of(trace.names[name]) if name >= 0 else None,
            cache_size_bytes=cache_size_bytes,
            top_k=stated.top_k or k or None,
            weight_bits=bits or None,
        )
        for name, k, bits in zip(*(column[first].tolist() for column in columns), strict=True)
    )
    return arounds, number[group]
