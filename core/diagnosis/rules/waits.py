"""The step waits for one kind of host work: data, memory, a compiler, or first-time costs."""

import re
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np

from tracegraph.core.base.arrays import median
from tracegraph.core.base.results import NamedTime
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.selection import Scope
from tracegraph.core.diagnosis.claim import Claim, Cost
from tracegraph.core.diagnosis.evidence import Evidence, usual_step_ns
from tracegraph.core.diagnosis.rule import rule
from tracegraph.core.diagnosis.setting import Setting
from tracegraph.core.replay.edit import Edit, Speedup
from tracegraph.core.semantics.calls import CallKind
from tracegraph.core.semantics.frameworks import (
    DYNAMO_COMPILE,
    LOADER_WITH_WORKERS,
    LOADER_WITHOUT_WORKERS,
    TENSORFLOW,
    XLA,
)

# Time that is simply lost is named from this share on, where a rerun would show the gain.
WAIT_SHARE = 0.05
# In a single window, allocation is a one-off if this few calls take this share of its time.
FEW_CALLS, FEW_CALLS_SHARE = 3, 0.8


class Wait(NamedTuple):
    cost: Cost
    evidence: Evidence  # for the iterations that have it
    causes: Sequence[Cause]

    @property
    def names(self) -> tuple[NamedTime, ...]:
        return self.evidence.idle.by_name(*self.causes)

    def claim(self, what: str, remedy: str, cause: str | None, edit: Edit | None) -> Claim:
        has_device, (rows, row_ns) = self.evidence.device, self.evidence.host_rows(*self.causes)
        return Claim(
            cost=self.cost,
            message="{waiter} waits {cost} for {what}.",
            terms={"waiter": "The device" if has_device else "The step", "what": what},
            remedy=remedy,
            cause=cause,
            rows=rows,
            row_ns=row_ns,
            edit=edit,
            largest=self.names,
            command=["idle" if has_device else "critical-path"],
        )

    def removal(self) -> Edit:
        pattern = "|".join(re.escape(entry.name) for entry in self.names[:5])
        return Edit(speedups=(Speedup(f"^({pattern})$", python_frames=True),))


def wait_for(evidence: Evidence, *causes: Cause) -> Wait:
    """The wait in the typical iterations if it matters there, else in the slow ones that it explains."""
    per_window, slow = evidence.idle.per_window(*causes), evidence.slow
    if slow is not None and per_window.sum() < max(WAIT_SHARE * evidence.judged_ns, 1):
        extra = slow.idle.per_window(*causes) - median(per_window)
        explained = 2 * extra >= slow.end - slow.start - usual_step_ns(evidence.scope, slow.windows)
        if explained.any():
            cost = evidence.confined_cost(int(extra[explained].sum()), slow.windows[explained])
            return Wait(cost, slow, causes)
    return Wait(evidence.cost(per_window), evidence, causes)


def _loader_advice(setting: Setting) -> tuple[str, str | None]:
    """The remedy, and the cause if the loader is a known one."""
    ahead = "or prepare the samples ahead of time."
    if setting.mentions(LOADER_WITH_WORKERS):
        return (
            "The DataLoader has workers, but they fall behind. Add more, keep them alive with "
            f"persistent_workers=True, {ahead}",
            "loader_waits",
        )
    if setting.mentions(LOADER_WITHOUT_WORKERS):
        remedy = (
            f"The DataLoader runs in the main process. Give it workers with num_workers, {ahead}"
        )
        return remedy, "loader_no_workers"
    if setting.trace.framework in (TENSORFLOW, XLA):
        return f"Prefetch batches, map in parallel, {ahead}", None
    return f"Load the next batch in the background while this one runs, {ahead}", None


@rule(threshold=WAIT_SHARE)
def data_loading(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    wait = wait_for(evidence, Cause.DATA_LOADING)
    if wait.cost.total_ns >= least_ns:
        advice = _loader_advice(evidence.setting)
        yield wait.claim("data loading", *advice, Edit(no_data_loading=True))


def _is_in_first_steps(scope: Scope, numbers: Sequence[int]) -> bool:
    return np.array_equal(numbers, scope.steps.index[scope.complete[: len(numbers)]])


def _is_first_allocation(evidence: Evidence, cost: Cost) -> bool:
    """Whether the time went to filling a pool or starting a library, which happens once."""
    trace, scope = evidence.trace, evidence.scope
    if cost.iterations is not None:
        return _is_in_first_steps(scope, cost.iterations)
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


@rule(threshold=WAIT_SHARE)
def allocation_stall(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    wait, known_cause = wait_for(evidence, Cause.ALLOCATION), None
    if wait.cost.total_ns >= least_ns and not _is_first_allocation(evidence, wait.cost):
        remedy = "Allocate buffers once and use them again, or take them from a memory pool."
        if evidence.setting.is_pytorch and evidence.setting.has_graphs:
            known_cause = "allocator"
            remedy = (
                "Keep shapes fixed, avoid empty_cache(), or set "
                "PYTORCH_CUDA_ALLOC_CONF=expandable_segments:True."
            )
        yield wait.claim("memory allocation", remedy, known_cause, wait.removal())


@rule(threshold=WAIT_SHARE)
def warm_up(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    causes, allocation = [Cause.WARM_UP], wait_for(evidence, Cause.ALLOCATION).cost
    if allocation.total_ns and _is_first_allocation(evidence, allocation):
        causes.append(Cause.ALLOCATION)
    wait = wait_for(evidence, *causes)
    if wait.cost.total_ns < least_ns:
        return
    if wait.cost.iterations is None and evidence.scope.iteration_count:
        bearing = evidence.windows[evidence.idle.per_window(*causes) > 0]
        wait = wait._replace(cost=evidence.confined_cost(wait.cost.total_ns, bearing))
    what = "what is paid once: start-up, loading kernels, first launches or first allocations"
    remedy = "Run a few steps before recording, so that the trace shows the steady state."
    yield wait.claim(what, remedy, None, None)


@rule(threshold=WAIT_SHARE)
def compilation(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    wait, setting = wait_for(evidence, Cause.COMPILATION), evidence.setting
    if wait.cost.total_ns < least_ns:
        return
    remedy = "Compile before recording. If it recurs, keep shapes fixed."
    if setting.tunes_pytorch:
        remedy = "Compile before recording. If it recurs, find out why with TORCH_LOGS=recompiles."
    # One step cannot show whether the next would compile too.
    is_steady = wait.cost.step_count > 1
    is_late = not _is_in_first_steps(evidence.scope, wait.cost.iterations or ())
    known_cause = (
        "recompiles" if (is_steady or is_late) and setting.mentions(DYNAMO_COMPILE) else None
    )
    yield wait.claim("compilation", remedy, known_cause, wait.removal() if is_steady else None)
