"""What Ascend's names mean, for its JSON and its databases alike."""

import re
from typing import Any

import numpy as np

from tracegraph.core.arrays import Ints
from tracegraph.core.model import Kind, Lane, Role
from tracegraph.parsers.draft import Draft
from tracegraph.parsers.edits import coded_column, derive_arg, discard

VENDOR = "Ascend NPU"
NO_MODEL = 4294967295  # single operators, outside any compiled graph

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
    found = (role for pattern, role in TASKS.items() if re.fullmatch(pattern, name))
    return next(found, (Role.WORK, Kind.COMPUTE))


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


def describe_collectives(draft: Draft, rows: Ints) -> None:
    """Unpack names such as hcom_allReduce__586_2_1. The rows have `count` and `data_type`."""
    names, ids = draft.names.values, draft.name_id[rows]
    parts = {id_: _COLLECTIVE.match(names[id_] + "_") for id_ in np.unique(ids).tolist()}
    facts: dict[int, dict[str, Any]] = {
        id_: {
            "name": found["name"],
            "collective_name": COLLECTIVE_NAMES.get(found["op"].lower(), found["op"].lower()),
            "process_group_name": found["group"],
            "seq": found["seq"] and int(found["seq"]),
        }
        if found
        else {"name": names[id_]}
        for id_, found in parts.items()
    }
    for arg in ("collective_name", "process_group_name", "seq"):
        values = {id_: found.get(arg) for id_, found in facts.items()}
        draft.set_arg(arg, rows, coded_column(arg, rows, ids, values.get))
    derive_arg(draft, "dtype", "data_type", rows, lambda t: COLLECTIVE_TYPES.get(str(t), t))
    output, both = (
        np.isin(ids, [id_ for id_, found in facts.items() if found.get("collective_name") in ops])
        for ops in (_COUNT_IS_OUTPUT, _COUNT_IS_BOTH)
    )
    draft.set_arg("in_msg_nelems", rows[~output], draft.arg("count"))
    draft.set_arg("out_msg_nelems", rows[output | both], draft.arg("count"))
    # With its group and number in the name, every collective would be a kernel of its own.
    short = draft.names.ids([found["name"] for found in facts.values()])
    draft.name_id[rows] = short[np.searchsorted(list(facts), ids)]
    if rows.size:
        draft.header.backend = "hccl"
        # A collective that runs on the vector cores is listed as a task of its stream too.
        repeats = (draft.kind == Kind.COMPUTE) & draft.where_name(_COLLECTIVE.match)
        discard(draft, repeats)


def mark_models(draft: Draft, source: str) -> None:
    """Tie each piece of work to its graph, so that models that run side by side stay apart."""
    work = np.flatnonzero(draft.role == Role.WORK)
    work = work[~np.isin(draft.arg(source).ints(work), (-1, NO_MODEL))]
    derive_arg(draft, "step_model", source, work, str)
