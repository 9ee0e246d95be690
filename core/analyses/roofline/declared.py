"""Samples from work that states its own FLOPs and bytes, as XLA's does."""

from dataclasses import replace

import numpy as np

from tracegraph.core.analyses.roofline.results import ComputeRoof, MemoryRoof, Roofs, Unmodelled
from tracegraph.core.analyses.roofline.roofs import Choice
from tracegraph.core.analyses.roofline.samples import Sample, Samples, merged
from tracegraph.core.base.arrays import factorize, sum_by
from tracegraph.core.derived.selection import Scope
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.kernels import ASYNCHRONOUS_HALF
from tracegraph.core.semantics.roles import Kind, Role


def with_declared_peaks(scope: Scope, choice: Choice) -> Choice:
    """A TPU states its own peaks. They stand wherever the user gave none."""
    stated = scope.trace.metadata.get("device_peaks")
    if choice.accelerator is not None or not scope.devices or not isinstance(stated, dict):
        return choice
    peaks, given = stated.get(scope.devices[0].device), choice.roofs or Roofs()
    tflops, gbs = (peaks.get(key) if isinstance(peaks, dict) else None for key in ("tflops", "gbs"))
    roofs = given
    if isinstance(tflops, int | float) and tflops > 0 and not given.compute:
        roofs = replace(
            roofs, compute=(ComputeRoof(name="peak", precision=None, peak_tflops=tflops),)
        )
    if isinstance(gbs, int | float) and gbs > 0 and not given.memory:
        roofs = replace(roofs, memory=(MemoryRoof(name="HBM", bandwidth_gbs=gbs),))
    if roofs == given:
        return choice
    return replace(choice, roofs=replace(roofs, sources=(*given.sources, "stated in the trace")))


def has_declared_costs(trace: Trace) -> bool:
    return bool((trace.role[trace.arg("model_flops").rows] == Role.WORK).any())


def from_declared_costs(scope: Scope) -> Samples:
    trace, work = scope.trace, scope.work
    work = work[trace.kind[work] == Kind.COMPUTE]
    flops, moved = (trace.arg(name).ints(work) for name in ("model_flops", "raw_bytes_accessed"))
    usable = ((flops > 0) | (moved > 0)) & ~trace.named(ASYNCHRONOUS_HALF, work)
    group, first = factorize(trace.name_id[work], flops, moved)
    counts = np.bincount(group).tolist()
    times = sum_by(group, trace.duration_ns[work], len(first)).tolist()
    samples, gaps = [], []
    for at, count, time in zip(first.tolist(), counts, times, strict=True):
        name = trace.name(work[at])
        if usable[at]:
            done, size = (int(column[at]) if column[at] >= 0 else None for column in (flops, moved))
            # With no type on record, only a roof that the user names can be trusted.
            samples.append(
                Sample(name=name, count=count, time_ns=time, flops=done, bytes=size, matrix=True)
            )
        else:
            gaps.append(Unmodelled(name=name, count=count, time_ns=time, reason="no cost stated"))
    return Samples(
        source="xla",
        timed_on="device",
        samples=samples,
        gaps=merged(gaps),
        call_sample=(np.cumsum(usable[first]) - 1)[group[usable]],
        call_row=work[usable],
        call_ns=trace.duration_ns[work[usable]],
        unmodelled_row=work[~usable],
        unmodelled_ns=trace.duration_ns[work[~usable]],
    )
