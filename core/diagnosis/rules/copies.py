"""Copies that hold the step up."""

import math
from collections.abc import Iterator

import numpy as np

from tracegraph.core.analyses.kernels import kernel_rows
from tracegraph.core.base.arrays import Ints
from tracegraph.core.diagnosis.evidence import Cost, Evidence, kernel_facts
from tracegraph.core.diagnosis.rule import Claim, rule
from tracegraph.core.replay.rank import Change
from tracegraph.core.semantics.roles import Kind


def _claim(evidence: Evidence, work: Ints, cost: Cost, message: str, remedy: str) -> Claim:
    rows = kernel_rows(evidence.scope, work)
    pattern = evidence.pattern(rows[:10])
    return Claim(
        cost=cost,
        message=message,
        facts=kernel_facts(rows),
        remedy=remedy,
        command=["kernels", "--match", pattern],
        fix=Change(speedups=((pattern, math.inf),)),
    )


@rule(threshold=0.20)
def exposed_memory(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    if evidence.device is None:
        return
    trace, work = evidence.trace, evidence.work
    pageable_ns = evidence.busy_ns(work[trace.pageable[work]])
    cost = evidence.cost(np.maximum(evidence.split("exposed_memory_ns") - pageable_ns, 0))
    copies = work[(trace.kind[work] == Kind.MEMORY) & ~trace.pageable[work]]
    if cost.total_ns >= least_ns and copies.size:
        message = f"Copies and memsets run {cost} with no kernel beside them."
        remedy = "Copy less, or start the copies earlier so that they overlap with compute."
        yield _claim(evidence, copies, cost, message, remedy)


@rule(threshold=0.02)
def pageable_copy(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    copies = evidence.work[evidence.trace.pageable[evidence.work]]
    cost = evidence.cost(evidence.busy_ns(copies))
    if cost.total_ns >= least_ns:
        remedy = "Pin the host memory, and copy asynchronously on a stream of its own."
        if evidence.setting.tunes_pytorch:
            remedy = "Pin the host memory (pin_memory=True) and copy with non_blocking=True."
        yield _claim(
            evidence, copies, cost, f"Copies through pageable host memory take {cost}.", remedy
        )
