"""The tensor graph of one allocator: ops, storages, and the accesses that join them.

Order is kept in *points*. Every op start, memory event and op end is one, in order of time, so
that ops may overlap and two things never happen at once. Point 0 and the last are the edges of
the recording.
"""

from dataclasses import dataclass
from functools import cached_property

import numpy as np

from tracegraph.core.analyses.memory import owners
from tracegraph.core.analyses.memory.edges import Edges
from tracegraph.core.analyses.memory.ledger import Ledger
from tracegraph.core.base.arrays import INT_MAX, INT_MIN, Bools, Ints, factorize, sum_by, take
from tracegraph.core.base.nesting import climb
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.host import BackwardMark
from tracegraph.core.semantics.roles import Kind
from tracegraph.core.semantics.tensors import PERSISTENT_OP


@dataclass(frozen=True, eq=False)
class Points:
    host_ns: Ints
    level: Ints  # the allocated bytes once the point has happened
    of_event: Ints  # with one more entry, the last point, for "never"


@dataclass(frozen=True, eq=False, kw_only=True)
class Nodes:
    row: Ints
    begin: Ints
    end: Ints
    cost_ns: Ints
    replayable: Bools


@dataclass(frozen=True, eq=False, kw_only=True)
class Tensors:
    """First the storages that the allocator recorded, then those that ops only mention."""

    tracked_count: int
    size: Ints
    born: Ints
    died: Ints
    producer: Ints  # a node, or -1
    evictable: Bools


@dataclass(frozen=True, eq=False, kw_only=True)
class Uses:
    """In order of tensor and time. A use lies within its tensor's lifetime."""

    tensor: Ints
    node: Ints  # -1 for an access that is assumed, at the edge of what is known
    begin: Ints
    end: Ints
    writes: Bools
    recorded: Bools  # False where it is inferred from an allocation or a free


@dataclass(frozen=True, eq=False, kw_only=True)
class TensorGraph:
    ledger: Ledger
    edges: Edges | None
    points: Points
    nodes: Nodes
    tensors: Tensors
    uses: Uses

    @cached_property
    def clock_ns(self) -> Ints:
        """Logical time: a point is reached once the device has done what was launched before."""
        trace, host = self.ledger.trace, self.points.host_ns
        work = _work(self.ledger)
        launched = trace.start_ns[trace.launch[work]]
        order = np.argsort(launched, kind="stable")
        done = np.maximum.accumulate(trace.end_ns[work[order]])
        clock: Ints = np.maximum(
            host, take(done, np.searchsorted(launched[order], host) - 1, INT_MIN)
        )
        return clock


def _work(ledger: Ledger) -> Ints:
    """The work that the allocator's device runs in the host's order."""
    trace = ledger.trace
    devices = [d for d in trace.devices if d.device == ledger.index] or trace.devices
    if ledger.on_host or not devices:
        return np.empty(0, np.int64)
    work = np.concatenate([device.rows for device in devices])
    ordered = (trace.launch[work] >= 0) & (trace.kind[work] != Kind.COMMUNICATION)
    kept: Ints = work[ordered & trace.on_trace_clock[work]]
    return kept


def _order(ledger: Ledger, rows: Ints) -> tuple[Points, Ints, Ints]:
    """The points, and those at which each of `rows` begins and ends."""
    trace, events = ledger.trace, len(ledger.rows)
    start, end = trace.start_ns[rows], trace.end_ns[rows]
    time = np.concatenate([ledger.time_ns, start, end])
    # Within one tick of the clock: ends, starts, memory events, then ends of ops of no length.
    phase = np.concatenate([np.full(events, 2), np.full(len(rows), 1), np.where(end > start, 0, 3)])
    order = np.lexsort((phase, time))
    point = np.empty(len(time), np.int64)
    point[order] = np.arange(1, len(time) + 1)
    happened = np.pad(np.cumsum(order < events), 1, "edge")
    happened[0] = 0
    points = Points(
        np.pad(time[order], 1, "edge"),
        ledger.level[happened],
        np.append(point[:events], len(time) + 1),
    )
    return points, point[events : events + len(rows)], point[events + len(rows) :]


def _nodes(ledger: Ledger, rows: Ints, begin: Ints, end: Ints, edges: Edges | None) -> Nodes:
    trace, work = ledger.trace, _work(ledger)
    owner = owners.node_rows(trace)[work]
    device_ns = sum_by(owner[owner >= 0], trace.duration_ns[work[owner >= 0]], len(trace))[rows]
    cost_ns = np.where(device_ns > 0, device_ns, trace.duration_ns[rows])
    replayable = np.isin(rows, list(edges.replayable if edges else ()))
    return Nodes(
        row=rows,
        begin=begin,
        end=end,
        cost_ns=cost_ns,
        replayable=replayable & ~_holds_state(trace, rows),
    )


def _holds_state(trace: Trace, rows: Ints) -> Bools:
    """Ops whose outputs are weights, gradients or inputs, as against activations."""
    return trace.backward[rows] | trace.named(PERSISTENT_OP, rows)


def producer_rows(ledger: Ledger, edges: Edges | None) -> Ints:
    """For each recorded storage, the op that made it, or -1."""
    rows = owners.node_rows(ledger.trace)[ledger.rows[ledger.lifetimes.born]]
    for tensor, row in edges.producer.items() if edges else ():
        if tensor < len(rows):
            rows[tensor] = row
    return rows


def _tensors(
    ledger: Ledger, points: Points, nodes: Nodes, node_of: Ints, edges: Edges | None
) -> Tensors:
    life, given = ledger.lifetimes, edges or Edges(0)
    tracked, outside = len(life.size), len(given.outside_sizes)
    size = np.append(life.size, np.array(given.outside_sizes, np.int64))
    born = np.append(points.of_event[life.born], np.zeros(outside, np.int64))
    died = np.append(points.of_event[life.died], np.full(outside, points.of_event[-1]))
    producer = np.append(take(node_of, producer_rows(ledger, edges)), np.full(outside, -1))
    # One that an op made without an allocation on record may be freed after its last use.
    unrecorded = {tensor: row for tensor, row in given.producer.items() if tensor >= tracked}
    producer[list(unrecorded)], died[list(unrecorded)] = node_of[list(unrecorded.values())], 0
    for row, tensor, _ in given.uses if unrecorded else ():
        if tensor in unrecorded:
            died[tensor] = max(died[tensor], nodes.end[node_of[row]])
    evictable = take(~_holds_state(ledger.trace, nodes.row), producer, False)
    evictable[tracked:] = False
    if edges is not None:
        evictable &= np.isin(np.arange(len(size)), list(edges.known))
    return Tensors(
        tracked_count=tracked,
        size=size,
        born=born,
        died=died,
        producer=producer,
        evictable=evictable,
    )


def _known_uses(nodes: Nodes, tensors: Tensors, node_of: Ints, edges: Edges | None) -> Uses:
    row, tensor, writes = np.array(edges.uses if edges else [], np.int64).reshape(-1, 3).T
    group, first = factorize(tensor, row)
    tensor, node = tensor[first], node_of[row[first]]
    # An allocation is a write by its op, whether or not the op returns the tensor.
    listed = np.zeros(len(tensors.size), bool)
    listed[tensor[node == tensors.producer[tensor]]] = True
    made = np.flatnonzero(~listed[: tensors.tracked_count])
    tensor, node = np.append(tensor, made), np.append(node, tensors.producer[made])
    return Uses(
        tensor=tensor,
        node=node,
        begin=take(nodes.begin, node, 0),
        end=take(nodes.end, node, 0),
        writes=np.append(sum_by(group, writes, len(first)) > 0, np.ones(len(made), bool)),
        recorded=np.arange(len(tensor)) < len(first),
    )


def _assumed_uses(
    ledger: Ledger, points: Points, nodes: Nodes, node_of: Ints, edges: Edges | None, known: Uses
) -> Uses:
    """A last access for each storage, where one may have gone unrecorded."""
    trace, life = ledger.trace, ledger.lifetimes
    died = points.of_event[life.died]
    free = np.append(ledger.rows, -1)[life.died]
    # Autograd frees a saved tensor in the function that read it, which need not say that it did.
    is_autograd_node = trace.backward_mark == BackwardMark.AUTOGRAD_NODE
    node = take(node_of, climb(trace.parent, free, is_autograd_node))
    node = np.where(node >= 0, node, take(node_of, take(owners.node_rows(trace), free)))
    if edges is None:
        # Python drops a tensor just after the op that read it last.
        previous = np.searchsorted(nodes.begin, died) - 1
        node = np.where((node < 0) & (free >= 0), previous, node)
    point = np.where(node >= 0, take(nodes.begin, node), died)
    if edges is not None and edges.covered_ns[1] < INT_MAX:
        horizon = np.searchsorted(points.host_ns[:-1], edges.covered_ns[1])
        node, point = np.where(point > horizon, -1, node), np.minimum(point, horizon)
    seen, tracked = np.zeros(len(died), np.int64), known.tensor < len(died)
    np.maximum.at(seen, known.tensor[tracked], known.begin[tracked])
    tensor = np.flatnonzero(point > seen)
    no = np.zeros(len(tensor), bool)
    return Uses(
        tensor=tensor,
        node=node[tensor],
        begin=point[tensor],
        end=died[tensor],
        writes=no,
        recorded=no,
    )


def build(ledger: Ledger, edges: Edges | None) -> TensorGraph:
    rows = owners.graph_rows(ledger.trace)
    points, begin, end = _order(ledger, rows)
    nodes = _nodes(ledger, rows, begin, end, edges)
    node_of = np.full(len(ledger.trace), -1, np.int64)
    node_of[rows] = np.arange(len(rows))
    tensors = _tensors(ledger, points, nodes, node_of, edges)
    known = _known_uses(nodes, tensors, node_of, edges)
    assumed = _assumed_uses(ledger, points, nodes, node_of, edges, known)
    columns = {name: np.append(value, vars(assumed)[name]) for name, value in vars(known).items()}
    born, died = tensors.born[columns["tensor"]], tensors.died[columns["tensor"]]
    columns["begin"] = np.clip(columns["begin"], born, died)
    columns["end"] = np.clip(columns["end"], columns["begin"], died)
    order = np.lexsort((columns["end"], columns["begin"], columns["tensor"]))
    uses = Uses(**{name: column[order] for name, column in columns.items()})
    return TensorGraph(
        ledger=ledger,
        edges=edges,
        points=points,
        nodes=nodes,
        tensors=tensors,
        uses=uses,
    )


def working_sets(graph: TensorGraph) -> Ints:
    """For each node, the bytes of its inputs and outputs, while they are all there."""
    uses, tensors, count = graph.uses, graph.tensors, len(graph.nodes.row)
    # What an op leaves behind is an output even if it is not returned, as attention's scores are.
    lasts = uses.writes & (tensors.died[uses.tensor] > take(graph.nodes.end, uses.node))
    counts = uses.recorded | (lasts & np.isin(uses.node, uses.node[uses.recorded]))
    tensor, node = uses.tensor[counts], uses.node[counts]
    moment = graph.nodes.begin.copy()
    np.maximum.at(moment, node, tensors.born[tensor])
    size = tensors.size[tensor] * (tensors.died[tensor] > moment[node])
    tracked = tensor < tensors.tracked_count
    own = sum_by(node, size * tracked, count)
    # A tensor from before the recording counts only as far as the allocator's total holds it.
    life = graph.ledger.lifetimes
    held = np.append(0, life.held())[np.searchsorted(graph.points.of_event[:-1], moment, "right")]
    room = np.maximum(graph.points.level[moment] - held, 0)
    total: Ints = own + np.minimum(sum_by(node, size * ~tracked, count), room)
    return total


def last_reads(graph: TensorGraph) -> Ints:
    """For each recorded storage, the node of its last recorded access, or -1."""
    uses, node = graph.uses, np.full(len(graph.tensors.size), -1, np.int64)
    np.maximum.at(node, uses.tensor[uses.recorded], uses.node[uses.recorded])
    return node[: graph.tensors.tracked_count]
