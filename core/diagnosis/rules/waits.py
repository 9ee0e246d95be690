"""The step waits for one kind of host work: data, memory, a compiler, or first-time costs."""

import math
import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import median
from tracegraph.core.base.results import NamedTime
from tracegraph.core.derived.causes import Cause
from tracegraph.core.diagnosis.evidence import Cost, Evidence, top_names, usual_step_ns
from tracegraph.core.diagnosis.rule import Claim, rule
from tracegraph.core.diagnosis.setting import Setting
from tracegraph.core.replay.rank import Change
from tracegraph.core.semantics.calls import CallKind
from tracegraph.core.semantics.frameworks import (
    LOADER_WITH_WORKERS,
    LOADER_WITHOUT_WORKERS,
    TENSORFLOW,
    XLA,
)

# In a single window, allocation is a one-off if this few calls take this share of its time.
FEW_CALLS, FEW_CALLS_SHARE = 3, 0.8


class Wait(NamedTuple):
    cost: Cost
    names: tuple[NamedTime, ...]


def wait_for(evidence: Evidence, least_ns: float, *causes: Cause) -> Wait:
    """In the typical iterations if it matters there, else in the slow ones that it explains."""
    per_window, slow = evidence.idle.per_window(*causes), evidence.slow
    if slow is not None and per_window.sum() < least_ns:
        extra = slow.idle.per_window(*causes) - median(per_window)
        explained = 2 * extra >= slow.end - slow.start - usual_step_ns(evidence.scope, slow.windows)
        if explained.any():
            cost = evidence.confined_cost(int(extra[explained].sum()), slow.windows[explained])
            return Wait(cost, slow.idle.by_name(*causes))
    return Wait(evidence.cost(per_window), evidence.idle.by_name(*causes))


def wait_claim(evidence: Evidence, wait: Wait, what: str, remedy: str, fix: Change | None) -> Claim:
    waiter, command = ("The device", "idle") if evidence.device else ("The step", "critical-path")
    return Claim(
        cost=wait.cost,
        message=f"{waiter} waits {wait.cost} for {what}.",
        facts=top_names(wait.cost, wait.names),
        remedy=remedy,
        command=[command],
        fix=fix,
    )


def _removal(names: Sequence[NamedTime]) -> Change:
    pattern = "|".join(re.escape(entry.name) for entry in names[:5])
    return Change(speedups=((f"^({pattern})$", math.inf),), python_frames=True)


def _loader_remedy(setting: Setting) -> str:
    if setting.mentions(LOADER_WITH_WORKERS):
        return (
            "The DataLoader has workers, but they fall behind. Add more, keep them alive with "
            "persistent_workers=True, or prepare the samples ahead of time."
        )
    if setting.mentions(LOADER_WITHOUT_WORKERS):
        return (
            "The DataLoader runs in the main process. Give it workers with num_workers, or "
            "prepare the samples ahead of time."
        )
    if setting.trace.framework in (TENSORFLOW, XLA):
        return "Prefetch batches, map in parallel, or prepare the samples ahead of time."
    return (
        "Load the next batch in the background while this one runs, or prepare the samples ahead "
        "of time."
    )


@rule(threshold=0.05)
def data_loading(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    wait = wait_for(evidence, least_ns, Cause.DATA_LOADING)
    if wait.cost.total_ns >= least_ns:
        yield wait_claim(
            evidence,
            wait,
            "data loading",
            _loader_remedy(evidence.setting),
            Change(no_data_loading=True),
        )


def _is_first_allocation(evidence: Evidence, cost: Cost) -> bool:
    """Whether the time went to filling a pool or starting a library, which happens once."""
    trace, scope = evidence.trace, evidence.scope
    if cost.iterations is not None:
        leading = scope.steps.index[scope.complete[: len(cost.iterations)]]
        return np.array_equal(cost.iterations, leading)
    if len(scope.complete) > 1:
        return False
    made, freed = (
        scope.keep(trace.calls(kind)) for kind in (CallKind.ALLOCATION, CallKind.BLOCKING_FREE)
    )
    took = np.sort(trace.duration_ns[np.append(made, freed)])
    in_few_calls = (
        len(took) > 2 * FEW_CALLS and took[-FEW_CALLS:].sum() >= FEW_CALLS_SHARE * took.sum()
    )
    return bool(in_few_calls or 2 * len(freed) < len(made))


@rule(threshold=0.05)
def allocation_stall(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    wait = wait_for(evidence, least_ns, Cause.ALLOCATION)
    if wait.cost.total_ns >= least_ns and not _is_first_allocation(evidence, wait.cost):
        remedy = "Allocate buffers once and use them again, or take them from a memory pool."
        if evidence.setting.is_pytorch and evidence.setting.has_graphs:
            remedy = (
                "Keep shapes fixed, avoid empty_cache(), or set "
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
            )
        yield wait_claim(evidence, wait, "memory allocation", remedy, _removal(wait.names))


@rule(threshold=0.05)
def warm_up(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    causes = [Cause.WARM_UP]
    allocation = wait_for(evidence, least_ns, Cause.ALLOCATION).cost
    if allocation.total_ns and _is_first_allocation(evidence, allocation):
        causes.append(Cause.ALLOCATION)
    cost, names = wait_for(evidence, least_ns, *causes)
    if cost.iterations is None and evidence.scope.iteration_count:
        bearing = evidence.idle.per_window(*causes) > 0
        cost = evidence.confined_cost(cost.total_ns, evidence.windows[bearing])
    what = "what is paid once: start-up, loading kernels, first launches or first allocations"
    remedy = "Run a few steps before recording, so that the trace shows the steady state."
    yield wait_claim(evidence, Wait(cost, names), what, remedy, None)


@rule(threshold=0.05)
def compilation(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    wait = wait_for(evidence, least_ns, Cause.COMPILATION)
    remedy = "Compile before recording. If it recurs, keep shapes fixed."
    if evidence.setting.tunes_pytorch:
        remedy = "Compile before recording. If it recurs, find out why with TORCH_LOGS=recompiles."
    # One step cannot show whether the next would compile too.
    fix = _removal(wait.names) if wait.cost.step_count > 1 else None
    yield wait_claim(evidence, wait, "compilation", remedy, fix)
