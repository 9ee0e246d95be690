"""Copy a capture's ops and frames into a trace, as slices of no length inside each graph launch."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Ints, lookup, take
from tracegraph.core.base.nesting import ancestors, nearest
from tracegraph.core.base.symbols import Symbols
from tracegraph.core.model.args import ARG_GROUPS, ArgColumn, concatenate
from tracegraph.core.model.joining import in_row_order
from tracegraph.core.model.meaning import reclassified
from tracegraph.core.model.schema import STORED
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.host import is_module_frame, is_user_frame
from tracegraph.core.semantics.roles import Role

_COPIED_ARGS = ARG_GROUPS["shapes"] | ARG_GROUPS["nccl"] | {"collective_name"}


@dataclass(frozen=True, eq=False, kw_only=True)
class Graft:
    """The kernels of one replay, each with the call in the capture that launched it."""

    capture: Trace
    work: Ints
    calls: Ints
    has_shapes: bool  # whether the capture's shapes are the replay's
    size: int | None  # of the graph, in tokens


class _Tree(NamedTuple):
    """The slices of a capture around some of its calls. -1 stands for the graph launch."""

    rows: Ints
    parent: Ints  # positions in `rows`
    of_call: Ints


def _tree(capture: Trace, calls: Ints) -> _Tree:
    """Ops, modules, and for each call the innermost frame of the user's own code."""

    def compute() -> _Tree:
        is_kept = capture.role == Role.OP
        is_kept[capture.rows_named(is_module_frame, Role.PYTHON)] = True
        lines = capture.enclosing(capture.rows_named(is_user_frame, Role.PYTHON))[calls]
        is_kept[lines[lines >= 0]] = True
        kept_at = nearest(capture.parent, is_kept)
        # A call can seem to end just after its op.
        inner = np.maximum(kept_at[calls], capture.op[calls])
        above = take(kept_at, capture.parent)
        rows = np.unique(ancestors(above, inner[inner >= 0])[1])
        return _Tree(rows, lookup(rows, above[rows]), lookup(rows, inner))

    return capture.memo(("graft", calls.tobytes()), compute)


def _renumbered(symbols: Symbols[str], values: Sequence[str], ids: Ints) -> Ints:
    used, at = np.unique(ids, return_inverse=True)
    return symbols.ids([values[index] for index in used.tolist()])[at]


def with_grafts(trace: Trace, grafts: Sequence[Graft]) -> Trace:
    """The new rows cost the host no time, so `captured_caller` says what lies around each."""
    if not grafts:
        return trace
    names, categories = Symbols(trace.names), Symbols(trace.categories)
    columns = {column.name: [getattr(trace, column.name)] for column in STORED}
    args = defaultdict(list, {name: [column] for name, column in trace.args.items()})
    callers = args["captured_caller"] = []
    launches = np.array([trace.launch[graft.work[0]] for graft in grafts])
    count = len(trace)
    for graft, launch in zip(grafts, launches.tolist(), strict=True):
        capture, tree = graft.capture, _tree(graft.capture, graft.calls)
        new = count + np.arange(len(tree.rows))
        count += len(new)
        own = {
            "start_ns": trace.start_ns[launch] + min(trace.duration_ns[launch], 1),
            "duration_ns": 0,
            "lane_id": trace.lane_id[launch],
            "correlation": -1,
            "name_id": _renumbered(names, capture.names, capture.name_id[tree.rows]),
            "category_id": _renumbered(
                categories, capture.categories, capture.category_id[tree.rows]
            ),
        }
        for column in STORED:
            values = own.get(column.name, getattr(capture, column.name)[tree.rows])
            columns[column.name].append(np.broadcast_to(values, new.shape).astype(column.dtype))
        # A row's id is its number here, before the rows are sorted.
        for rows, at in ((new, tree.parent), (graft.work, tree.of_call)):
            callers.append(ArgColumn("captured_caller", rows, take(new, at, launch)))
        for name in _COPIED_ARGS & capture.args.keys() if graft.has_shapes else ():
            source = capture.args[name]
            at = lookup(source.rows, tree.rows)
            if name in trace.loaded_args and (at >= 0).any():
                args[name].append(replace(source, rows=new[at >= 0], data=source.data[at[at >= 0]]))
    with_id = np.append(np.unique(launches), np.arange(len(trace), count))
    args["captured_id"] = [ArgColumn("captured_id", with_id, with_id)]
    sized = {launch: g.size for launch, g in zip(launches.tolist(), grafts, strict=True) if g.size}
    args["captured_size"] = [
        ArgColumn.of("captured_size", sorted(sized), map(sized.get, sorted(sized)))
    ]

    grafted = in_row_order(
        trace,
        {name: np.concatenate(parts) for name, parts in columns.items()},
        names=tuple(names.values),
        categories=tuple(categories.values),
        args={name: concatenate(parts) for name, parts in args.items()},
    )
    rows = grafted.args["captured_caller"].rows
    return reclassified(grafted, rows[~grafted.on_host[rows]])
