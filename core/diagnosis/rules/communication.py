"""The step waits for other ranks."""

from collections.abc import Iterator

import numpy as np

from tracegraph.core.base.arrays import Ints, percent, sum_by
from tracegraph.core.base.intervals import union
from tracegraph.core.base.results import time_by_name
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.host_collectives import blocked_from_ns, host_collectives, host_compute
from tracegraph.core.derived.split import Activity
from tracegraph.core.diagnosis.claim import COMMUNICATION, Claim
from tracegraph.core.diagnosis.evidence import Evidence
from tracegraph.core.diagnosis.rule import rule
from tracegraph.core.diagnosis.rules.waits import WAIT_SHARE, wait_for
from tracegraph.core.diagnosis.setting import Setting
from tracegraph.core.replay.edit import Edit
from tracegraph.core.semantics.collectives import LIBRARY_KERNEL, Operation
from tracegraph.core.semantics.dtypes import dtype_of
from tracegraph.core.semantics.roles import Kind
from tracegraph.core.semantics.serving import SGLANG, TENSORRT_LLM, VLLM

_OVERLAP = "Overlap it with compute, or send less."
_REMEDIES = {
    Operation.ALL_TO_ALL: "Even out what each rank sends, or overlap it with another micro-batch's compute.",
    Operation.SEND_RECV: "Even out the ranks' work, or overlap it with another micro-batch's compute.",
    Operation.ALL_GATHER: "Prefetch it behind earlier compute, or shard over fewer ranks.",
    Operation.REDUCE_SCATTER: "Overlap it with the backward pass, or shard over fewer ranks.",
}
_REMEDIES |= dict.fromkeys((Operation.SEND, Operation.RECV), _REMEDIES[Operation.SEND_RECV])
_SMALLER_GROUP: dict[str | None, str] = {
    VLLM: "lower --tensor-parallel-size",
    SGLANG: "lower --tp-size",
    TENSORRT_LLM: "lower tensor_parallel_size",
}
_CUSTOM_ALL_REDUCE: dict[str | None, str] = {
    **dict.fromkeys((VLLM, SGLANG), "within a node, drop --disable-custom-all-reduce if it is set"),
    TENSORRT_LLM: "within a node, try another allreduce_strategy",
}


def _server_remedy(setting: Setting, rows: Ints) -> str:
    smaller = _SMALLER_GROUP.get(setting.engine, "use less tensor parallelism")
    remedy = f"If the model fits, {smaller} and run more replicas."
    trace = setting.trace
    reductions = rows[trace.collective[rows] == Operation.ALL_REDUCE]
    is_in_library = reductions.size and trace.named(LIBRARY_KERNEL, reductions).all()
    if setting.engine in _CUSTOM_ALL_REDUCE and is_in_library:
        remedy += (
            f" The all-reduces run in the collective library: {_CUSTOM_ALL_REDUCE[setting.engine]}."
        )
    return remedy


def exposed_ns(evidence: Evidence, rows: Ints) -> Ints:
    """The part of each of the device's collectives with no compute beside it."""
    trace = evidence.trace
    if evidence.device is None:
        return trace.duration_ns[rows]
    compute = Activity.of(trace, evidence.device).compute
    return trace.duration_ns[rows] - compute.length_within(trace.start_ns[rows], trace.end_ns[rows])


def _remedy(setting: Setting, operation: Operation, rows: Ints) -> str:
    """`rows` are the collectives of that operation."""
    trace = setting.trace
    if operation != Operation.ALL_REDUCE:
        if setting.is_server and operation in (Operation.ALL_GATHER, Operation.REDUCE_SCATTER):
            return _server_remedy(setting, rows)
        return _REMEDIES.get(operation, _OVERLAP)
    if not setting.trains:
        return _server_remedy(setting, rows) if setting.is_server else _OVERLAP
    # Gradients are reduced from the backward pass. An all-reduce before it is the model's own.
    if not setting.is_pytorch or 2 * trace.backward[rows].sum() <= len(rows):
        return _OVERLAP
    types = {dtype_of(name) for name in trace.arg("dtype").values(rows)}
    is_narrow = any(dtype and dtype.size_bytes <= 2 for dtype in types)
    narrower = "" if is_narrow else f" send {'bf16' if setting.has_bf16 else 'fp16'} gradients,"
    return f"Overlap more (smaller buckets),{narrower} or accumulate gradients under no_sync()."


def _on_the_host(evidence: Evidence) -> tuple[Ints, Ints, Ints]:
    """Without a device: the collectives, the exposed time of each, and that in each window."""
    trace, rows = evidence.trace, evidence.owned(host_collectives(evidence.trace))
    if not rows.size:
        return rows, rows, 0 * evidence.windows
    ops, start, end = host_compute(trace), blocked_from_ns(trace, rows), trace.end_ns[rows]
    either = union(np.append(start, ops.start), np.append(end, ops.end))
    in_window = [each.length_within(evidence.start, evidence.end) for each in (either, ops)]
    return rows, end - start - ops.length_within(start, end), in_window[0] - in_window[1]


# Every synchronous job has some: the last gradients cannot be overlapped.
@rule(threshold=0.10)
def exposed_communication(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    trace, facts = evidence.trace, []
    if evidence.device is None:
        rows, exposed, in_window = _on_the_host(evidence)
    else:
        rows = evidence.work[trace.kind[evidence.work] == Kind.COMMUNICATION]
        exposed, in_window = exposed_ns(evidence, rows), evidence.split("exposed_communication_ns")
        total_ns = evidence.split("communication_ns").sum()
        hidden_pct = percent(total_ns - in_window.sum(), total_ns)
        facts.append(f"{hidden_pct:.0f}% of communication runs under compute")
    if in_window.sum() < least_ns or not rows.size:
        return
    operation = Operation(int(sum_by(trace.collective[rows], exposed, len(Operation)).argmax()))
    kind = "" if operation == Operation.OTHER else f", led by {operation.name.lower()},"
    yield Claim(
        cost=evidence.cost(in_window),
        message="Communication{kind} runs {cost} with no compute beside it.",
        terms={"kind": kind},
        remedy=_remedy(evidence.setting, operation, rows[trace.collective[rows] == operation]),
        rows=rows,
        row_ns=exposed,
        edit=Edit(no_communication=True),
        facts=facts,
        largest=time_by_name(trace.names, trace.name_id[rows], exposed),
        command=["collectives"],
        blames=COMMUNICATION,
    )


@rule(threshold=WAIT_SHARE)
def host_communication(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    wait = wait_for(evidence, Cause.HOST_COMMUNICATION)
    if wait.cost.total_ns >= least_ns:
        yield Claim(
            cost=wait.cost,
            message="{waiter} waits {cost} for communication on the host.",
            terms={"waiter": "The device" if evidence.device else "The step"},
            remedy="Drop barriers and object collectives from the step.",
            rows=wait.evidence.owned(host_collectives(evidence.trace)),
            edit=Edit(no_communication=True),
            largest=wait.names,
            command=["collectives"],
            blames=COMMUNICATION,
        )
