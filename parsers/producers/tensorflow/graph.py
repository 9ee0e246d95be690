"""The graph and the tensors of a TensorFlow timeline, as args and memory rows."""

import re
from bisect import bisect_right
from collections import defaultdict
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Ints
from tracegraph.core.model.args import as_int
from tracegraph.core.semantics.host import BackwardMark
from tracegraph.core.semantics.roles import Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.edits import discard, element_type
from tracegraph.parsers.build.times import NO_TIME
from tracegraph.parsers.build.values import label, mapping
from tracegraph.parsers.chrome.columns import ID
from tracegraph.parsers.chrome.events import Events

_TENSOR_NAME = re.compile(r"(?s)(\^?)(.*?)(?::(\d{1,9}))?")
_TRANSFER = re.compile(r"/_\d+$")
_GRADIENT_NODE = re.compile(r"(^|/)(gradients(_\d+)?|gradient_tape)/")
_FIELD = re.compile(r'(\w+): *"?([^\s"]+)')
# TensorFlow draws a tensor's end this long before its last consumer's.
_DRAWN_EARLY_NS = 1000


class Description(NamedTuple):
    """What a snapshot says of a tensor. Any part may be absent."""

    dims: list[int] | None
    dtype: str
    allocated_bytes: int | None
    requested_bytes: int | None
    allocator: str | None
    pointer: int | None

    @classmethod
    def of(cls, snapshot: Any) -> "Description":
        text = label(mapping(snapshot).get("tensor_description"))
        fields = dict(_FIELD.findall(text))
        sizes = re.findall(r"dim *\{\s*(?:size: *(-?\d{1,18}))?", text)
        return cls(
            [int(size or 0) for size in sizes] if re.search(r"shape *\{", text) else None,
            element_type(fields.get("dtype", "")),
            as_int(fields.get("allocated_bytes")),
            as_int(fields.get("requested_bytes")),
            fields.get("allocator_name"),
            as_int(fields.get("ptr")),
        )


@dataclass(eq=False)
class Run:
    """One execution of a node. A node in a loop has many."""

    row: int
    name: str
    start_ns: int
    end_ns: int
    after: list["Run"] = field(default_factory=list)
    inputs: list[tuple["Run", int] | None] = field(default_factory=list)  # producer and slot
    last_use_ns: dict[int, int] = field(default_factory=dict)  # of each output slot
    described: dict[int, Description] = field(default_factory=dict)

    def tensor(self, slot: int) -> str:
        return f"{self.name}:{slot}" if slot else self.name


class NodeRuns:
    def __init__(self, draft: Draft, ops: Ints) -> None:
        self._by_node: dict[str, list[Run]] = defaultdict(list)
        self.runs: dict[int, Run] = {}  # by row
        ops = ops[np.argsort(draft.start_ns[ops], kind="stable")]
        for row, node in zip(ops.tolist(), map(label, draft.arg("name").values(ops)), strict=True):
            earlier, start = self._by_node[node], int(draft.start_ns[row])
            name = f"{node}#{len(earlier) + 1}" if earlier else node
            earlier.append(Run(row, name, start, start + int(draft.duration_ns[row])))
            self.runs[row] = earlier[-1]

    def source(self, text: str, time_ns: int, but: Run | None = None) -> tuple[Run, int] | None:
        """The run behind `node`, `node:1` or `^node` at that time, and the slot (-1: control)."""
        match = _TENSOR_NAME.fullmatch(text)
        assert match is not None
        control, node, slot = match.groups()
        runs = self._by_node.get(node) or self._by_node.get(_TRANSFER.sub("", node), [])
        begun = bisect_right(runs, time_ns, key=lambda run: run.start_ns)
        for run in reversed(runs[max(begun - 2, 0) : begun]):
            if run is not but:
                return run, -1 if control else int(slot or 0)
        return None

    def connect(self, run: Run, text: str) -> None:
        source = self.source(text, run.start_ns, but=run)
        if not text.startswith("^"):
            run.inputs.append(source)
        if source is not None:
            producer, slot = source
            run.after.append(producer)
            if slot >= 0:
                producer.last_use_ns[slot] = max(producer.last_use_ns.get(slot, 0), run.end_ns)


def add_graph(events: Events, draft: Draft, ops: Ints) -> None:
    graph = NodeRuns(draft, ops)
    numbered = (re.fullmatch(r"input([0-9]{1,9})", name) for name in draft.args)
    for _, name in sorted((int(match[1]), match[0]) for match in numbered if match):
        column = draft.args[name]
        for row, text in zip(column.rows.tolist(), column.values(), strict=True):
            if row in graph.runs:
                graph.connect(graph.runs[row], label(text))
    _add_tensors(events, draft, graph)
    gradients = [row for row, run in graph.runs.items() if _GRADIENT_NODE.search(run.name)]
    draft.backward_mark[gradients] = BackwardMark.NAMED
    draft.set_args((row, _node_args(graph.runs[row])) for row in ops.tolist())


def _node_args(run: Run) -> dict[str, Any]:
    known = [source for source in run.inputs if source is not None]
    args: dict[str, Any] = {
        "node": run.name,
        "node_inputs": list(dict.fromkeys(producer.name for producer in run.after)),
        "tensor_inputs": [producer.tensor(slot) for producer, slot in known],
        "tensor_outputs": [run.tensor(slot) for slot in sorted({*run.last_use_ns, *run.described})],
    }
    inputs = [producer.described[slot] for producer, slot in known if slot in producer.described]
    if inputs and len(inputs) == len(run.inputs) and all(d.dims is not None for d in inputs):
        args |= {"input_dims": [d.dims for d in inputs], "input_type": [d.dtype for d in inputs]}
    return args


def _tensor_records(events: Events, draft: Draft, rows: Ints) -> list[dict[str, int]]:
    """Each tensor's rows by phase. In a loop, names and ids are used again."""
    rows = rows[draft.start_ns[rows] != NO_TIME]
    is_new = events.where(lambda s: s.phase == "N")[rows]
    made = draft.start_ns[rows] - np.where(is_new, _DRAWN_EARLY_NS, 0)
    rows = rows[np.lexsort((~is_new, made))]
    records: list[dict[str, int]] = []
    latest: dict[tuple[str, str], dict[str, int]] = {}
    for row, id_ in zip(rows.tolist(), events.arg(ID).values(rows), strict=True):
        event = events.signatures[events.signature[row]]
        key = event.name, label(id_)
        if event.phase == "N":
            records.append({})
            latest[key] = records[-1]
        if key in latest:
            latest[key][event.phase] = row
    return records


def _add_tensors(events: Events, draft: Draft, graph: NodeRuns) -> None:
    """Turn each tensor's N into an allocation, and its D (or else its O) into a free."""
    rows = np.flatnonzero(events.where(lambda s: s.category == "Tensor" and s.phase in "NOD"))
    snapshot = draft.arg("snapshot")
    snapshots = dict(zip(snapshot.rows.tolist(), snapshot.values(), strict=True))
    memory: dict[int, dict[str, Any]] = {}
    for number, record in enumerate(_tensor_records(events, draft, rows)):
        new = record["N"]
        name, made_ns = draft.names.values[draft.name_id[new]], int(draft.start_ns[new])
        source = graph.source(name, made_ns)
        if source is None:
            draft.diagnostics.add("inconsistent_record", detail=f"no op makes the tensor {name}")
            continue
        run, slot = source
        about = run.described[slot] = Description.of(snapshots.get(record.get("O", -1)))
        size = about.allocated_bytes or about.requested_bytes
        if size is None or size <= 0:
            continue
        free = record.get("D", record["O"])
        if "D" not in record:
            draft.start_ns[free] = run.last_use_ns.get(slot, run.end_ns) - _DRAWN_EARLY_NS
        draft.start_ns[free] = max(int(draft.start_ns[free]), made_ns)
        draft.lane_id[[new, free]] = draft.lane_id[run.row]
        memory[new] = {
            "bytes": size,
            "requested_bytes": about.requested_bytes,
            # A tensor without a pointer shares its storage with no other.
            "addr": about.pointer or -2 - number,
            "allocator": about.allocator or "unknown",
            "tensor_id": run.tensor(slot),
        }
        memory[free] = memory[new] | {"bytes": -size}
    kept = np.array(sorted(memory), np.int64)
    discard(draft, np.setdiff1d(rows, kept))
    draft.role[kept] = Role.MEMORY
    draft.set_args(sorted(memory.items()))
