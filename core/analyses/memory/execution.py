"""A PyTorch execution trace, and its join with the Kineto trace of the same run."""

from bisect import bisect_left, bisect_right
from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from tracegraph.core.analyses.memory.edges import Edges
from tracegraph.core.analyses.memory.ledger import Ledger
from tracegraph.core.analyses.memory.owners import node_rows
from tracegraph.core.base.arrays import INT_MAX, INT_MIN, lookup, take
from tracegraph.core.base.errors import UsageError
from tracegraph.core.model.diagnostics import TraceWarning
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.host import COLLECTIVE_PURPOSES
from tracegraph.core.semantics.roles import Role

# Ids are only counters, so in two different programs they meet by chance under other names.
MIN_AGREEMENT = 0.9
# Caching allocators round a request up to this, and do not split off a remainder this small.
BLOCK_BYTES, UNSPLIT_BYTES = 512, 1 << 20
SCALAR_BYTES = 16


class TensorValue(NamedTuple):
    storage: int  # used again once it is freed
    size_bytes: int  # the part of the storage that this view reaches, from its start
    device: str
    written: bool = False  # an input that the op changes in place


class ExecutionNode(NamedTuple):
    record_id: int
    name: str
    inputs: tuple[TensorValue, ...]
    outputs: tuple[TensorValue, ...]
    first_shape: tuple[int, ...] | None  # of the first argument, if that is a tensor


@dataclass(frozen=True, eq=False)
class ExecutionTrace:
    """What `torch.profiler.ExecutionTraceObserver` wrote: every op's tensors, without times."""

    path: str
    pid: int | None
    nodes: tuple[ExecutionNode, ...] = field(repr=False)
    warnings: tuple[TraceWarning, ...] = ()


class Joined(NamedTuple):
    nodes: dict[int, ExecutionNode]  # by op row
    notes: list[str]


def _agrees(node: ExecutionNode, name: str, dims: object) -> bool:
    shape = dims[0] if isinstance(dims, list) and dims else None
    comparable = node.first_shape is not None and isinstance(shape, list)
    return node.name == name and (not comparable or shape == list(node.first_shape or ()))


def join_execution(trace: Trace, execution: ExecutionTrace) -> Joined:
    """Find each node's op. Raises UsageError if the two files are not of one run."""
    trace.require_args("ids")
    key = trace.arg("record_function_id") or trace.arg("external_id")
    rows = trace.rows(Role.OP)
    rows = rows[np.argsort(key.ints(rows), kind="stable")]
    wanted = np.array([node.record_id for node in execution.nodes], np.int64)
    op_row = take(rows, lookup(key.ints(rows), wanted))
    met = np.flatnonzero(op_row >= 0).tolist()
    nodes, first_clash = {}, ""
    for index, dims in zip(met, trace.arg("input_dims").values(op_row[met]), strict=True):
        node, row = execution.nodes[index], int(op_row[index])
        if _agrees(node, trace.name(row), dims):
            nodes[row] = node
        elif not first_clash:
            other = "has another shape" if node.name == trace.name(row) else f"is {trace.name(row)}"
            first_clash = f"its op {node.record_id}, {node.name}, {other} here"
    if not nodes or len(nodes) < MIN_AGREEMENT * len(met):
        raise UsageError(
            f"{execution.path} is the execution trace of another run: "
            f"{first_clash or 'none of its op ids is here'}. Record both files together."
        )
    notes = []
    if len(nodes) < len(met):
        notes.append(
            f"{len(met) - len(nodes):,} of the execution trace's ops were left out because they "
            f"disagree with this trace: {first_clash}."
        )
    processes = {trace.lanes[lane].process for lane in set(trace.lane_id[list(nodes)].tolist())}
    if execution.pid is not None and str(execution.pid) not in processes:
        notes.append(
            f"The execution trace is of another process ({execution.pid}). It was used because "
            "its ops match."
        )
    return Joined(nodes, notes)


def covered_ns(trace: Trace, nodes: dict[int, ExecutionNode]) -> tuple[int, int]:
    """From the last op before the execution trace to the first op after it."""
    rows, ops = list(nodes), trace.rows(Role.OP)
    start, end = trace.start_ns[ops], trace.end_ns[ops]
    earlier, later = start < trace.start_ns[rows].min(), end > trace.end_ns[rows].max()
    # An op around the first or last node was open when the observer started or stopped.
    low = min(end.max(where=earlier, initial=INT_MIN), trace.start_ns[rows].min())
    high = max(start.min(where=later, initial=INT_MAX), trace.end_ns[rows].max())
    return int(low), int(high)


class _Binder:
    """Follows which allocation each storage id stands for, as the ops run."""

    def __init__(self, ledger: Ledger) -> None:
        life = ledger.lifetimes
        self.edges = Edges(len(life.size))
        self.size: list[int] = life.size.tolist()
        self.born: list[int] = ledger.time_ns[life.born].tolist()
        self.died: list[int] = np.append(ledger.time_ns, INT_MAX)[life.died].tolist()
        self.lane: list[int] = ledger.trace.lane_id[ledger.rows[life.born]].tolist()
        self.bound: dict[int, int] = {}
        self.claimed: set[int] = set()
        # Allocations that no op returned, by size, and how many have been looked at.
        self._loose: dict[int, list[int]] = {}
        self._seen = 0

    def _current(self, value: TensorValue, time: int) -> int | None:
        tensor = self.bound.get(value.storage)
        is_dead = tensor is not None and tensor < len(self.size) and self.died[tensor] < time
        return None if is_dead else tensor

    def _claim(self, value: TensorValue, tensor: int, certain: bool) -> int:
        self.bound[value.storage] = tensor
        self.claimed.add(tensor)
        self.edges.requested[tensor] = value.size_bytes
        if certain:
            self.edges.known.add(tensor)
        return tensor

    def _outside(self, value: TensorValue) -> int:
        tensor = self.bound[value.storage] = self.edges.add_outside(value.size_bytes)
        return tensor

    def read(self, value: TensorValue, time: int) -> int:
        tensor = self._current(value, time)
        if tensor is None:
            return self._adopt(value, time)
        if (outside := tensor - len(self.size)) >= 0:
            sizes = self.edges.outside_sizes
            sizes[outside] = max(sizes[outside], value.size_bytes)
        return tensor

    def _adopt(self, value: TensorValue, time: int) -> int:
        """A storage first seen as an input. Compiled code allocates outside any op."""
        stop = bisect_right(self.born, time)
        for tensor in range(self._seen, stop):
            self._loose.setdefault(self.size[tensor], []).append(tensor)
        self._seen = max(self._seen, stop)
        for size in (value.size_bytes, -(-value.size_bytes // BLOCK_BYTES) * BLOCK_BYTES):
            loose = self._loose.get(size, [])
            loose[:] = [t for t in loose if t not in self.claimed and self.died[t] >= time]
            if loose:
                certain = len(loose) == 1 and self.born[loose[0]] >= self.edges.covered_ns[0]
                return self._claim(value, loose[-1], certain)
        return self._outside(value)

    def returned(self, value: TensorValue, start: int, end: int, lane: int, is_input: bool) -> None:
        """Bind an op's output to the allocation that the op made for it, if it made one."""
        tensor = self._current(value, end)
        if tensor is not None and tensor < len(self.size):
            # Else the id has passed to a new storage within the clock's last tick.
            if is_input or self.born[tensor] >= start or self.died[tensor] > end:
                return
        elif tensor is not None and is_input:
            was_resized = self.edges.outside_sizes[tensor - len(self.size)] < value.size_bytes
            if not was_resized:
                return
        fitting = [
            t
            for t in range(bisect_left(self.born, start), bisect_right(self.born, end))
            if t not in self.claimed and self.lane[t] == lane and self.died[t] >= end
            if value.size_bytes <= self.size[t] <= 4 * value.size_bytes + UNSPLIT_BYTES
        ]
        if fitting:
            self._claim(value, min(fitting, key=self.size.__getitem__), certain=True)

    def output(self, value: TensorValue, time: int) -> int:
        tensor = self._current(value, time)
        return self._outside(value) if tensor is None else tensor


def joined_edges(ledger: Ledger, nodes: dict[int, ExecutionNode]) -> Edges:
    """Edges from the execution trace, on the lifetimes and sizes that the allocator recorded."""
    trace, binder = ledger.trace, _Binder(ledger)
    edges, rows = binder.edges, np.array(sorted(nodes), np.int64)
    start, end = trace.start_ns[rows], trace.end_ns[rows]
    edges.covered_ns = covered_ns(trace, nodes)
    is_node = (node_rows(trace)[rows] == rows).tolist()
    lane, starts, ends = trace.lane_id[rows].tolist(), start.tolist(), end.tolist()

    def here(values: Iterable[TensorValue]) -> list[TensorValue]:
        # Some versions leave out the index of the current device.
        names = (ledger.allocator, ledger.allocator.partition(":")[0])
        return [value for value in values if value.device in names]

    # An op's inputs are looked up when it starts and its outputs when it ends, inner ops first.
    # Outputs are taken at every depth: only the inner op returns dropout's mask.
    count = len(rows)
    at = np.arange(count)
    phase = np.concatenate([np.ones(count, np.int64), np.where(end > start, 0, 2)])
    order = np.lexsort((np.concatenate([at, -at]), phase, np.concatenate([start, end])))
    reads: dict[int, list[int]] = {}
    for step in order.tolist():
        index = step % count
        row = int(rows[index])
        node = nodes[row]
        if step < count:
            if is_node[index]:
                inputs = here(node.inputs)
                reads[row] = [binder.read(value, starts[index]) for value in inputs]
                edges.uses += [(row, t, v.written) for t, v in zip(reads[row], inputs, strict=True)]
            continue
        given = {value.storage for value in node.inputs}
        for value in here(node.outputs):
            binder.returned(value, starts[index], ends[index], lane[index], value.storage in given)
            if is_node[index] and (tensor := binder.output(value, ends[index])) not in reads[row]:
                edges.uses.append((row, tensor, True))
                edges.producer.setdefault(tensor, row)
        # A range without outputs, such as an autograd function, may read what it does not list.
        is_collective = ledger.trace.purpose[row] in COLLECTIVE_PURPOSES
        if is_node[index] and reads.pop(row) and node.outputs and not is_collective:
            large = [value for value in node.inputs if value.size_bytes > SCALAR_BYTES]
            if len(here(large)) == len(large):
                edges.replayable.add(row)
    return edges
