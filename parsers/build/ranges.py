"""The text of NVTX and ROCTx ranges, in which PyTorch's `emit_nvtx` describes its ops."""

import json
import re
from typing import Any, NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Ints
from tracegraph.core.semantics.roles import Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.edits import per_value, set_coded
from tracegraph.parsers.build.tables import set_ints
from tracegraph.parsers.io.sqlite import ABSENT

# The calls of NCCL and RCCL that communicate. Group 1 is the operation.
NCCL_CALL = re.compile(
    r"nccl(AllReduce|AllGather|ReduceScatter|All[Tt]oAllv?|Broadcast|Reduce|Gather|Scatter|Send|Recv)"
)
# emit_nvtx labels every op and record_function with its ids, and sizes if asked.
_LABEL_FIELDS = re.compile(r", (?:(?:stashed )?seq|op_id|sizes|input_op_ids) = ")
_OP_NAME = re.compile(r"[a-z_][a-z_0-9]*::|record_param_comms$")


class Label(NamedTuple):
    name: str
    is_op: bool = False
    sequence_number: int = ABSENT
    sizes: str | None = None


def _parse(text: str) -> Label:
    fields = _LABEL_FIELDS.search(text)
    if fields is None:
        return Label(text)
    name = text[: fields.start()]
    number = re.search(r"seq = ([0-9]{1,18})", text)
    sizes = re.search(r"sizes = (\[[\[\]0-9, ]*\])", text)
    is_op = bool(number or _OP_NAME.match(name))
    return Label(name, is_op, int(number[1]) if number else ABSENT, sizes and sizes[1])


def _dims(sizes: str | None) -> Any:
    try:
        return json.loads(sizes or "null") or None
    except (ValueError, RecursionError):
        return None


def read_labels(draft: Draft, rows: Ints) -> None:
    """Of these ascending rows, make ops of PyTorch's, and move their ids and sizes to args."""
    labels, label = per_value(lambda id_: _parse(draft.names.values[id_]), draft.name_id[rows])
    draft.name_id[rows] = draft.names.ids(entry.name for entry in labels)[label]
    is_op = np.array([entry.is_op for entry in labels], bool)[label]
    draft.role[rows[is_op & (draft.role[rows] == Role.ANNOTATION)]] = Role.OP
    number = np.array([entry.sequence_number for entry in labels], np.int64)[label]
    set_ints(draft, "sequence_number", rows, number)
    set_coded(draft, "input_dims", rows, lambda i: _dims(labels[i].sizes), label)
