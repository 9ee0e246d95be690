"""Join recordings that one process made one after another into one trace."""

from collections import Counter
from dataclasses import replace
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import places_of
from tracegraph.core.base.symbols import Symbols
from tracegraph.core.model.args import concatenate
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.core.model.schema import STORED
from tracegraph.core.model.trace import Trace

_RECORD_ID = "wait_on_cuda_event_record_corr_id"
_TABLES = {"name_id": "names", "category_id": "categories", "lane_id": "lanes"}


def in_row_order(trace: Trace, columns: dict[str, Any], **changes: Any) -> Trace:
    """`trace` with these stored columns, sorted. Args and flows refer to their rows as given."""
    order = np.lexsort((-columns["duration_ns"], columns["start_ns"], columns["lane_id"]))
    new_row = places_of(order, len(order))
    changes["args"] = {
        name: column.moved(new_row) for name, column in sorted(changes["args"].items())
    }
    for name in ("flow_source", "flow_target"):
        changes[name] = new_row[changes.get(name, getattr(trace, name))]
    return replace(trace, **changes, **{name: values[order] for name, values in columns.items()})


def joined(one: Trace, other: Trace) -> Trace:
    """Both recordings as one, in order of time. `resumed_ns` keeps the pause out of the steps."""
    first, later = sorted((one, other), key=lambda trace: trace.start_unix_ns or trace.origin_ns)
    offset_ns = (later.start_unix_ns or later.origin_ns) - (first.start_unix_ns or first.origin_ns)
    # On clocks that cannot be compared, the later one simply follows.
    if not first.window_ns <= offset_ns < 2**55:
        offset_ns = first.window_ns
    own = {column.name: getattr(later, column.name) for column in STORED}
    own["start_ns"] = own["start_ns"] + offset_ns
    # Ids can start again in each recording.
    own["correlation"] = np.where(
        own["correlation"] >= 0, own["correlation"] + first.correlation.max() + 1, -1
    )
    changes: dict[str, Any] = {}
    renumbered = {}
    for column, table in _TABLES.items():
        symbols: Symbols[Any] = Symbols(getattr(first, table))
        renumbered[column] = symbols.ids(getattr(later, table))
        own[column] = renumbered[column][own[column]]
        changes[table] = tuple(symbols.values)
    moved = {
        name: replace(column, rows=column.rows + len(first)) for name, column in later.args.items()
    }
    if recorded := moved.get(_RECORD_ID):
        ids = recorded.ints(recorded.rows)
        ids = np.where(ids >= 0, ids + first.correlation.max() + 1, -1)
        moved[_RECORD_ID] = replace(recorded, data=ids, table=None)
    warnings = Diagnostics(first.warnings)
    for warning in later.warnings:
        warnings.merge(warning)
    return in_row_order(
        first,
        {c.name: np.append(getattr(first, c.name), own[c.name]).astype(c.dtype) for c in STORED},
        args={
            name: concatenate([args[name] for args in (first.args, moved) if name in args])
            for name in {*first.args, *moved}
        },
        flow_source=np.append(first.flow_source, later.flow_source + len(first)),
        flow_target=np.append(first.flow_target, later.flow_target + len(first)),
        flow_category_id=np.append(
            first.flow_category_id, renumbered["category_id"][later.flow_category_id]
        ),
        event_counts=dict(
            sorted((Counter(first.event_counts) + Counter(later.event_counts)).items())
        ),
        warnings=warnings.warnings(),
        resumed_ns=(*first.resumed_ns, offset_ns, *(offset_ns + ns for ns in later.resumed_ns)),
        **changes,
    )
