"""The payloads of NCCL's NVTX ranges: each collective's communicator, size and peer."""

import re
import struct
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Ints, as_of_join, groups, join, take
from tracegraph.core.semantics.calls import CallKind, kind_of_call
from tracegraph.core.semantics.roles import Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.ranges import NCCL_CALL
from tracegraph.parsers.io.sqlite import Database

# Before each payload: its domain, its schema, its size, and an offset.
_HEADER = struct.Struct("<QQQQ")
# NVTX's entry types: int, unsigned, the 32- and 64-bit integers, and size_t.
_TYPES = {5: "<i", 6: "<I", 15: "<i", 16: "<I", 17: "<q", 18: "<Q", 22: "<Q"}
COMMUNICATOR, SIZE, RANKS, PEER = (
    "NCCL communicator ID",
    "Message size [bytes]",
    "No. of ranks",
    "Peer rank",
)
# These state the size of one rank's share.
_PER_MEMBER = re.compile(r"(?i)AllGather|ReduceScatter|AllToAll|Gather|Scatter")

Payload = dict[str, int]


class _Call(NamedTuple):
    operation: str
    communicator: int | None
    size_bytes: int


def _payloads(database: Database, table: str, draft: Draft) -> Iterator[tuple[int, Payload]]:
    """Those of NCCL's schemas, each with its position in the table."""
    schemas: dict[tuple[Any, Any], dict[str, tuple[str, int]]] = defaultdict(dict)
    entries = database.rows("NVTX_PAYLOAD_SCHEMA_ENTRIES", "domainId schemaId name type offset")
    for domain, schema, name, type_, offset in entries:
        if name in (COMMUNICATOR, SIZE, RANKS, PEER) and type_ in _TYPES:
            start = _HEADER.size + (offset if type(offset) is int and offset > 0 else 0)
            schemas[domain, schema][name] = _TYPES[type_], start
    for at, blob in database.blobs(table, "binaryData") if schemas else ():
        try:
            fields = schemas.get(_HEADER.unpack_from(blob)[:2], {})
            payload = {n: struct.unpack_from(form, blob, i)[0] for n, (form, i) in fields.items()}
        except (struct.error, OverflowError):
            draft.diagnostics.add("damaged_metadata", detail="an NVTX payload")
        else:
            yield at, payload


def _kernels_of(draft: Draft, ranges: Ints) -> Ints:
    """The NCCL kernel of each call, or -1. It is launched in the call, or when its group ends."""
    lane, start, end = draft.lane_id, draft.start_ns, draft.start_ns + draft.duration_ns
    is_launch = draft.where_name(lambda name: kind_of_call(name) == CallKind.KERNEL_LAUNCH)
    calls = np.flatnonzero(is_launch & (draft.role == Role.RUNTIME))
    call = take(calls, as_of_join(lane[calls], -start[calls], lane[ranges], -start[ranges]))
    closers = np.flatnonzero(draft.where_name("ncclGroupEnd".__eq__))
    closer = take(closers, as_of_join(lane[closers], start[closers], lane[call], start[call]))
    is_own = (start[call] <= end[ranges]) | ((closer >= 0) & (start[call] <= end[closer]))
    is_nccl = draft.where_name(lambda name: "nccl" in name)
    kernels = np.flatnonzero(is_nccl & (draft.role == Role.WORK))
    id_ = np.where(is_own, take(draft.correlation, call), -1)
    return take(kernels, join(draft.correlation[kernels], id_))


def _kernel_args(calls: list[_Call], group_sizes: dict[int | None, int]) -> dict[str, Any]:
    """One kernel runs all the calls of a group. With several communicators, which is not known."""
    operations, communicators = {c.operation for c in calls}, {c.communicator for c in calls}
    is_exchange = operations == {"Send", "Recv"}
    if len(communicators) > 1 or (len(operations) > 1 and not is_exchange):
        return {}
    operation = "SendRecv" if is_exchange else calls[0].operation
    communicator = calls[0].communicator
    size = max(sum(c.size_bytes for c in calls if c.operation == each) for each in operations)
    members = group_sizes.get(communicator)
    args = {
        "collective_name": operation,
        "process_group_name": None if communicator is None else f"{communicator:#x}",
        "group_size": members,
    }
    if _PER_MEMBER.fullmatch(operation):
        return args | ({"message_bytes": size * members} if members else {"member_bytes": size})
    return args | {"message_bytes": size}


def add_payloads(database: Database, table: str, draft: Draft, row_of: Ints) -> None:
    """`row_of` has the draft's row for each of the table's, or -1."""
    group_sizes: dict[int | None, int] = {}
    calls: dict[int, _Call] = {}
    args: dict[int, dict[str, Any]] = {}
    for at, payload in _payloads(database, table, draft):
        row, communicator = int(row_of[at]), payload.get(COMMUNICATOR)
        if payload.get(RANKS, 0) > 0 and communicator is not None:
            group_sizes[communicator] = payload[RANKS]
        match = row >= 0 and NCCL_CALL.fullmatch(draft.names.values[draft.name_id[row]])
        if match and SIZE in payload:
            calls[row] = _Call(match[1], communicator, payload[SIZE])
            if payload.get(PEER, -1) >= 0:
                # It counts within the communicator, so it is no `dst_rank` or `src_rank`.
                args[row] = {"nccl_peer": payload[PEER]}
    if not calls:
        return
    ranges = np.array(list(calls))
    for kernel, own in groups(_kernels_of(draft, ranges)):
        if kernel >= 0:
            served = [calls[row] for row in ranges[own].tolist()]
            args[kernel] = _kernel_args(served, group_sizes)
    draft.set_args(args.items())
