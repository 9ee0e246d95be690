"""The step waits for other ranks."""

from collections.abc import Iterator

from tracegraph.core.base.arrays import Ints, percent, sum_by
from tracegraph.core.base.results import time_by_name
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.split import Activity
from tracegraph.core.diagnosis.evidence import Evidence, top_names
from tracegraph.core.diagnosis.rule import Claim, rule
from tracegraph.core.diagnosis.rules.waits import wait_claim, wait_for
from tracegraph.core.diagnosis.setting import Setting
from tracegraph.core.replay.rank import Change
from tracegraph.core.semantics.collectives import LIBRARY_KERNEL, Operation
from tracegraph.core.semantics.dtypes import dtype_of
from tracegraph.core.semantics.roles import Kind
from tracegraph.core.semantics.serving import SGLANG, TENSORRT_LLM, VLLM

_LATE_RANK = "Check for a late rank first, with `tracegraph ranks` on every rank's trace."
_OVERLAP = "Then overlap it with compute, or send less."
_REMEDIES = {
    Operation.ALL_TO_ALL: "Then even out what each rank sends, or overlap it with another micro-batch's compute.",
    Operation.SEND_RECV: "Then even out the ranks' work, or overlap it with another micro-batch's compute.",
    Operation.ALL_GATHER: "Then prefetch it behind earlier compute, or shard over fewer ranks.",
    Operation.REDUCE_SCATTER: "Then overlap it with the backward pass, or shard over fewer ranks.",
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
COMMUNICATION = frozenset({"(communication)"})


def _server_remedy(setting: Setting, rows: Ints) -> str:
    smaller = _SMALLER_GROUP.get(setting.engine, "use less tensor parallelism")
    remedy = f"Then {smaller} and run more replicas, if the model fits."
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
    return (
        f"Then overlap more (smaller buckets),{narrower} or accumulate gradients under no_sync()."
    )


@rule(threshold=0.10)
def exposed_communication(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    if evidence.device is None:
        return
    trace, cost = evidence.trace, evidence.cost(evidence.split("exposed_communication_ns"))
    rows = evidence.work[trace.kind[evidence.work] == Kind.COMMUNICATION]
    if cost.total_ns < least_ns or not rows.size:
        return
    exposed = exposed_ns(evidence, rows)
    operation = Operation(int(sum_by(trace.collective[rows], exposed, len(Operation)).argmax()))
    total = int(evidence.split("communication_ns").sum())
    kind = "" if operation == Operation.OTHER else f", led by {operation.name.lower()},"
    yield Claim(
        cost=cost,
        message=f"Communication{kind} runs {cost} with no compute beside it.",
        facts=[
            f"{percent(total - cost.total_ns, total):.0f}% of communication runs under compute",
            *top_names(cost, time_by_name(trace.names, trace.name_id[rows], exposed)),
        ],
        remedy=(
            f"{_LATE_RANK} "
            f"{_remedy(evidence.setting, operation, rows[trace.collective[rows] == operation])}"
        ),
        command=["collectives"],
        fix=Change(no_communication=True),
        blames=COMMUNICATION,
    )


@rule(threshold=0.05)
def host_communication(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    wait = wait_for(evidence, least_ns, Cause.HOST_COMMUNICATION)
    remedy = f"{_LATE_RANK} Then drop barriers and object collectives from the step."
    yield wait_claim(
        evidence, wait, "communication on the host", remedy, Change(no_communication=True)
    )
