"""The device work and calls in the Perfetto traces of rocprofv3 and rocprof-sys."""

import re
from collections.abc import Callable
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import Ints, factorize, groups
from tracegraph.core.base.symbols import intern
from tracegraph.core.semantics.roles import Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.values import label
from tracegraph.parsers.io.options import ReadOptions
from tracegraph.parsers.io.sqlite import ABSENT
from tracegraph.parsers.producers.rocprofv3 import records, rules
from tracegraph.parsers.producers.rocprofv3.records import SIZES, Process

ARGS = frozenset(
    """corr_id agent node_id src_agent dst_agent queue stream_id copy_bytes grid_size
    workgroup_size group_segment_size""".split()
)
# rocprof-sys puts "rocm_" before rocprofv3's categories.
_CATEGORY = re.compile(r"(?:rocm_)?(kernel_dispatch|memory_copy|(?:hip|hsa|marker|rccl)_api)")
_TRIPLE = re.compile(r"\((\d{1,10}), ?(\d{1,10}), ?(\d{1,10})\)")


def table_of(category: str) -> str:
    """The table that a category's slices belong to. Empty if it is not ROCm's."""
    match = _CATEGORY.fullmatch(category)
    return "" if not match else records.CALLS if match[1].endswith("_api") else match[1]


def _correlation(draft: Draft, flow_rows: Ints, flow: Ints) -> Ints:
    """Only the flow's id is on both ends. It is a hash, so flows are numbered in order of time."""
    if not flow.size:
        return draft.arg("corr_id").ints(np.arange(len(draft)))
    order = np.argsort(draft.start_ns[flow_rows], kind="stable")
    group, first = factorize(flow[order])
    correlation = np.full(len(draft), ABSENT)
    correlation[flow_rows[order]] = first[group] + 1
    return correlation


def _converted(draft: Draft, name: str, rows: Ints, convert: Callable[[Any], int]) -> Ints:
    column = draft.arg(name)
    group, first = factorize(column.codes(rows))
    return np.array([convert(value) for value in column.values(rows[first])], np.int64)[group]


def _sizes(draft: Draft, rows: Ints) -> dict[str, Ints]:
    """rocprof-sys writes "(8,8,1)". rocprofv3 writes only the product, which gives no shape."""

    def size(axis: int) -> Callable[[Any], int]:
        return lambda text: int(m[axis]) if (m := _TRIPLE.fullmatch(label(text))) else ABSENT

    return {
        name: _converted(draft, name[:-2], rows, size(at % 3 + 1)) for at, name in enumerate(SIZES)
    }


def _add(draft: Draft, process: Process, table: str, rows: Ints, correlation: Ints) -> None:
    def agent(name: str) -> Ints:
        return _converted(draft, name, rows, process.agent_key)

    columns = {"row": rows, "correlation": correlation[rows]}
    if table == records.KERNELS:
        columns["agent"] = np.where(draft.arg("agent").has(rows), agent("agent"), agent("node_id"))
        columns["queue"] = draft.arg("queue").ints(rows)
        columns["shared_memory"] = draft.arg("group_segment_size").ints(rows)
        columns |= _sizes(draft, rows)
    if table == records.COPIES:
        columns |= {"source": agent("src_agent"), "target": agent("dst_agent")}
        columns["bytes"] = draft.arg("copy_bytes").ints(rows)
    if table != records.CALLS:
        columns["stream"] = draft.arg("stream_id").ints(rows)
        unknown = int((columns["agent" if table == records.KERNELS else "target"] == ABSENT).sum())
        draft.diagnostics.add("inconsistent_record", unknown, detail="work has no agent")
    process.add(table, **columns)


def interpret(draft: Draft, flow_rows: Ints, flow: Ints, options: ReadOptions) -> None:
    """Give the slices of ROCm's categories the meaning that they have in its other outputs."""
    correlation = _correlation(draft, flow_rows, flow)
    tables, table = intern(map(table_of, draft.categories.values))
    pids = np.array([int(lane.process) for lane in draft.lanes.values], np.int64)
    slices = np.flatnonzero(draft.role == Role.OP)
    processes = []
    for pid, own in groups(pids[draft.lane_id[slices]]):
        processes.append(process := Process(pid=pid, other_rows=slices[own]))
        for number, at in groups(table[draft.category_id[slices[own]]]):
            if tables[number]:
                _add(draft, process, tables[number], slices[own][at], correlation)
    rules.interpret(draft, processes, options)
