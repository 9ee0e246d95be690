"""What Ascend's names mean, for its JSON and its databases alike."""

import re
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Bools, Ints, take
from tracegraph.core.base.nesting import nearest
from tracegraph.core.model.recording import Lane
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.edits import derive_arg, discard, link_launches, per_value, set_coded

VENDOR = "Ascend NPU"
TASK_QUEUE = "async_task_queue"  # the category of the arrows from Enqueue to Dequeue

# By name, since a task's type changes between versions. A task that matches none is a kernel.
TASKS = {
    r"PROFILING_(EN|DIS)ABLE|PROFILER_TRACE(_EX)?|TASK_TIMEOUT_SET": (Role.BOOKKEEPING, Kind.NONE),
    r"(EVENT|NOTIFY)_(WAIT|RECORD|RESET)|MODEL_EXECUTE": (Role.WAIT, Kind.NONE),
    # The pieces of a collective, which its own slice already covers.
    r"SDMA|RDMA ?Send|Write[ _]Value|Notify[ _](Wait|Record)|Reduce_Inline": (
        Role.DEVICE_ANNOTATION,
        Kind.NONE,
    ),
    r"MEM(CPY|SET)_ASYNC": (Role.WORK, Kind.MEMORY),
}
_COLLECTIVE = re.compile(r"(?P<name>hcom_(?P<op>[A-Za-z]+))_+(?:(?P<group>\d+)_(?P<seq>\d{1,18}))?")
COLLECTIVE_NAMES = {
    "reducescatter": "reduce_scatter",
    "alltoall": "all_to_all",
    "alltoallv": "all_to_allv",
    "alltoallvc": "all_to_allv",
    "receive": "recv",
}
COLLECTIVE_TYPES = {
    "FP16": "Half",
    "BFP16": "BFloat16",
    "FP32": "Float",
    "FP64": "Double",
    "INT8": "Char",
    "UINT8": "Byte",
    "INT16": "Short",
    "INT32": "Int",
    "INT64": "Long",
}
# HCCL's count is one rank's share. For these, the other side also depends on the group's size.
_COUNT_IS_OUTPUT = ("reduce_scatter", "scatter", "recv")
_COUNT_IS_BOTH = ("allreduce", "broadcast", "reduce")


def task_role(name: str) -> tuple[Role, Kind]:
    roles = (role for pattern, role in TASKS.items() if re.fullmatch(pattern, name))
    return next(roles, (Role.WORK, Kind.COMPUTE))


def host_lane(process: str, thread: str) -> Lane:
    return Lane(process, thread, f"thread {thread}")


def model_lane(device: str, model: str) -> Lane:
    return Lane(device, f"model {model}", f"iterations of model {model}", device)


def split_types(text: Any) -> Any:
    """torch_npu joins an op's inputs with semicolons where Kineto has a list."""
    if not isinstance(text, str):
        return text
    return [part.strip() for part in text.strip('"').split(";")] if text else None


def split_dims(text: Any) -> Any:
    if not isinstance(text, str):
        return text
    parts = split_types(text) or [""]
    return [[int(size) for size in re.findall(r"-?[0-9]{1,18}", part)] for part in parts]


class _Collective(NamedTuple):
    name: str
    operation: str | None = None
    group: str | None = None
    seq: int | None = None


def _collective(name: str) -> _Collective:
    if not (match := _COLLECTIVE.match(name + "_")):
        return _Collective(name)
    op, seq = match["op"].lower(), int(match["seq"]) if match["seq"] else None
    return _Collective(match["name"], COLLECTIVE_NAMES.get(op, op), match["group"], seq)


def describe_collectives(draft: Draft, rows: Ints) -> None:
    """Unpack names such as hcom_allReduce__586_2_1. The rows have `count` and `data_type`."""
    parts, at = per_value(lambda id_: _collective(draft.names.values[id_]), draft.name_id[rows])
    set_coded(draft, "collective_name", rows, lambda i: parts[i].operation, at)
    set_coded(draft, "process_group_name", rows, lambda i: parts[i].group, at)
    set_coded(draft, "seq", rows, lambda i: parts[i].seq, at)
    derive_arg(draft, "dtype", "data_type", rows, lambda t: COLLECTIVE_TYPES.get(str(t), t))
    output = np.array([part.operation in _COUNT_IS_OUTPUT for part in parts], bool)[at]
    both = np.array([part.operation in _COUNT_IS_BOTH for part in parts], bool)[at]
    draft.set_arg("in_msg_nelems", rows[~output], draft.arg("count"))
    draft.set_arg("out_msg_nelems", rows[output | both], draft.arg("count"))
    # With its group and number in the name, every collective would be a kernel of its own.
    draft.name_id[rows] = draft.names.ids(part.name for part in parts)[at]
    if rows.size:
        draft.header.backend = "hccl"
        # A collective that runs on the vector cores is listed as a task of its stream too.
        repeats = (draft.kind == Kind.COMPUTE) & draft.where_name(_COLLECTIVE.match)
        discard(draft, repeats)


def arrows(trace: Trace, category: str) -> Bools:
    is_category = np.array([name == category for name in trace.categories], bool)
    return is_category[trace.flow_category_id]


def arrow_sources(trace: Trace, category: str) -> Ints:
    """For each row, the host row that such an arrow to it comes from, or -1."""
    chosen = arrows(trace, category) & trace.on_host[trace.flow_source]
    source = np.full(len(trace), -1, np.int64)
    source[trace.flow_target[chosen]] = trace.flow_source[chosen]
    return source


def with_launches(trace: Trace, *candidates: Ints) -> Trace:
    """The trace with each task tied to the first launch that is given for its row.

    torch_npu makes its calls from a queue on another thread, outside any op and perhaps in the
    next step. So the launch of such a call's task is the Enqueue.
    """
    tasks = trace.rows(Role.WORK, Role.WAIT)
    queued_by = arrow_sources(trace, TASK_QUEUE)
    enqueue = take(queued_by, nearest(trace.parent, queued_by >= 0))
    correlation = np.full(len(trace), -1, np.int64)
    for launch in (candidate[tasks] for candidate in candidates):
        link_launches(correlation, tasks, take(enqueue, launch))
        link_launches(correlation, tasks, launch)
    return replace(trace, correlation=correlation)
