"""Copies that hold the step up."""

from collections.abc import Iterator
from dataclasses import replace

import numpy as np

from tracegraph.core.analyses.kernels import kernel_rows
from tracegraph.core.base.arrays import Bools, Ints
from tracegraph.core.diagnosis.claim import Claim, Cost
from tracegraph.core.diagnosis.evidence import Evidence, kernel_facts
from tracegraph.core.diagnosis.rule import rule
from tracegraph.core.model.trace import Trace
from tracegraph.core.replay.edit import Edit, Speedup
from tracegraph.core.semantics.calls import SYNCS, CallKind
from tracegraph.core.semantics.copies import Direction
from tracegraph.core.semantics.frameworks import COPY_OP
from tracegraph.core.semantics.roles import Kind


def _claim(evidence: Evidence, work: Ints, cost: Cost, message: str, remedy: str) -> Claim:
    kernels = kernel_rows(evidence.scope, work)
    pattern = evidence.pattern(kernels[:10])
    return Claim(
        cost=cost,
        message=message,
        remedy=remedy,
        rows=work,
        edit=Edit(speedups=(Speedup(pattern),)),
        facts=kernel_facts(kernels),
        command=["kernels", "--match", pattern],
    )


# Copies within the device are part of most models, so only a large share is a fault.
@rule(threshold=0.20)
def exposed_memory(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    if evidence.device is None:
        return
    trace, work = evidence.trace, evidence.work
    pageable_ns = evidence.busy_ns(work[trace.pageable[work]])
    cost = evidence.cost(np.maximum(evidence.split("exposed_memory_ns") - pageable_ns, 0))
    copies = work[(trace.kind[work] == Kind.MEMORY) & ~trace.pageable[work]]
    if cost.total_ns >= least_ns and copies.size:
        message = "Copies and memsets run {cost} with no kernel beside them."
        remedy = "Copy less, or start the copies earlier so that they overlap with compute."
        yield _claim(evidence, copies, cost, message, remedy)


def is_blocking_upload(trace: Trace, copies: Ints) -> Bools:
    """Which of these copies take a PyTorch tensor to the device, in an op that then waits for it."""
    op, waits = trace.op[copies], trace.calls(*SYNCS, CallKind.COPY)
    is_upload: Bools = (trace.copy_direction[copies] == Direction.HtoD) & (op >= 0)
    return is_upload & trace.named(COPY_OP, op) & np.isin(op, trace.op[waits])


# The fix is one argument, so the least saving that is worth naming will do.
@rule(threshold=0.02)
def pageable_copy(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    trace = evidence.trace
    copies = evidence.work[trace.pageable[evidence.work]]
    cost = evidence.cost(evidence.busy_ns(copies))
    if cost.total_ns < least_ns:
        return
    remedy = "Pin the host memory, and copy asynchronously on a stream of its own."
    if evidence.setting.tunes_pytorch:
        remedy = "Pin the host memory (pin_memory=True) and copy with non_blocking=True."
    claim = _claim(
        evidence, copies, cost, "Copies through pageable host memory take {cost}.", remedy
    )
    time_ns = trace.duration_ns[copies]
    are_uploads = 2 * time_ns[is_blocking_upload(trace, copies)].sum() > time_ns.sum()
    yield replace(claim, cause="blocking_to" if are_uploads else None)
