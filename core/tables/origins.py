"""Device time by where it came from: kernel, op, shapes, module, source line and roofline point."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracegraph.core.analyses.ops import op_self_ns, ownerless_labels
from tracegraph.core.analyses.roofline import counters, declared, modelled
from tracegraph.core.analyses.roofline.results import Point, Roofline
from tracegraph.core.analyses.roofline.samples import Sample, Samples
from tracegraph.core.base.arrays import Ints, factorize, sum_by, take
from tracegraph.core.base.nesting import ancestors, nearest, subtree_sums
from tracegraph.core.derived import context
from tracegraph.core.derived.selection import Scope
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.roles import Kind, Role

SHAPE_ARGS = ("input_dims", "input_type")


@dataclass(frozen=True, kw_only=True)
class Origins:
    """A row for each distinct origin, the most time first.

    Without device work, the rows are ops with their self time on the host, and have no kernel.
    `op`, `module` and `source` are nodes of a forest of call stacks, or -1.
    """

    on_device: bool
    nodes: list[tuple[int, str]]  # each one's parent or -1, and its name
    kernel: Ints  # into the trace's names, or -1
    op: Ints
    op_row: Ints  # one of the op's calls, for its shapes; or -1
    module: Ints
    source: Ints
    point: Ints  # into the roofline's points, or -1
    count: Ints
    time_ns: Ints
    of_row: Ints  # for each row of the trace, its origin or -1


def _stacks(trace: Trace, parent: Ints, rows: Ints, nodes: list[tuple[int, str]]) -> Ints:
    """The node of each of `rows`, which may be -1. The new nodes are added to `nodes`."""
    is_used = subtree_sums(parent, np.bincount(rows[rows >= 0], minlength=len(trace))) > 0
    used, position = np.flatnonzero(is_used), np.cumsum(is_used) - 1
    path, paths = context.tree_paths(take(position, parent[used]), trace.name_id[used])
    first = len(nodes)
    nodes += [(above + first if above >= 0 else -1, trace.names[name]) for above, name in paths]
    return take(path + first, take(position, rows))


def _modules(trace: Trace, rows: Ints, nodes: list[tuple[int, str]]) -> Ints:
    labels = context.modules(trace)
    node_of = {path: len(nodes) + at for at, path in enumerate(labels.names[1:])}
    node = np.append(-1, len(nodes) + np.arange(len(labels.names) - 1))
    nodes += [(node_of.get(path.rpartition("/")[0], -1), path) for path in labels.names[1:]]
    return node[labels.id[rows]]


def _samples(scope: Scope, result: Roofline) -> Samples:
    if result.source == "counters":
        return counters.from_counters(scope)
    if result.source == "xla":
        return declared.from_declared_costs(scope)
    if result.timed_on == "host":
        return modelled.on_host(scope)
    return modelled.on_device(scope.trace, scope.work)


def _points_of(samples: Sequence[Sample], points: Sequence[Point]) -> Ints:
    def key(each: Sample | Point) -> tuple[object, ...]:
        return each.name, each.shape, each.kernel, each.count, each.time_ns, repr(each.input_dims)

    place = {key(point): at for at, point in enumerate(points)}
    return np.array([place.get(key(sample), -1) for sample in samples], np.int64)


def _points(scope: Scope, rows: Ints, result: Roofline) -> Ints:
    """For each of `rows`, the point that accounts for its time, or -1."""
    trace, point = scope.trace, np.full(len(scope.trace), -1, np.int64)
    if not result.points:
        return point[rows]
    measured = _samples(scope, result)
    of_call = _points_of(measured.samples, result.points)[measured.call_sample]
    point[measured.call_row] = of_call
    if result.source != "shapes":
        return point[rows]
    # A call is known by one of its rows. The others lie under the same op, which bears its name.
    parent = context.op_parent(trace)
    if measured.timed_on != "host":
        name_id = {name: at for at, name in enumerate(trace.names)}
        name = np.array([name_id[sample.name] for sample in measured.samples])[measured.call_sample]
        call, op = ancestors(parent, trace.op[measured.call_row])
        is_owner = trace.name_id[op] == name[call]
        point[op[is_owner]] = of_call[call[is_owner]]
    own = take(point, take(nearest(parent, point >= 0), trace.op[rows]))
    is_left_out = np.isin(rows, measured.unmodelled_row) | trace.is_opaque(rows)
    own[is_left_out | (trace.kind[rows] == Kind.COMMUNICATION)] = -1
    return own


def origins(scope: Scope, roofline: Roofline) -> Origins:
    """The times sum to all the selected device work."""
    trace, on_device = scope.trace, bool(len(scope.work))
    rows = scope.work if on_device else scope.rows(Role.OP)
    time_ns = trace.duration_ns[rows] if on_device else op_self_ns(trace)[rows]
    kernel = trace.name_id[rows] if on_device else np.full(len(rows), -1)
    nodes: list[tuple[int, str]] = []
    op_row = trace.op[rows] if on_device else rows
    op = _stacks(trace, context.op_parent(trace), op_row, nodes)
    if on_device:
        # Work that is no op's own gets the name that `ops` gives it.
        loose, label, names = ownerless_labels(trace, rows)
        at = np.searchsorted(rows, loose)
        group, first = factorize(op[at], label)
        added = np.column_stack([op[at][first], label[first]]).tolist()
        op[at], op_row[at] = group + len(nodes), -1
        nodes += [(above, names[name]) for above, name in added]
    module = source = np.full(len(rows), -1)
    if len(trace.rows(Role.PYTHON)):
        module, frame = _modules(trace, rows, nodes), context.source_lines(trace).frame
        source = _stacks(trace, take(frame, trace.parent), frame[rows], nodes)
    point = _points(scope, rows, roofline)
    shapes = (trace.arg(name).codes(op_row) for name in SHAPE_ARGS)
    group, first = factorize(kernel, op, module, source, point, *shapes)
    total = sum_by(group, time_ns, len(first))
    order = np.argsort(-total, kind="stable")
    of_row = np.full(len(trace), -1, np.int32)
    of_row[rows], first = np.argsort(order)[group], first[order]
    return Origins(
        on_device=on_device,
        nodes=nodes,
        kernel=kernel[first],
        op=op[first],
        op_row=op_row[first],
        module=module[first],
        source=source[first],
        point=point[first],
        count=np.bincount(group, minlength=len(order))[order],
        time_ns=total[order],
        of_row=of_row,
    )
