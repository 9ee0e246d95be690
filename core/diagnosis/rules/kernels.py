"""The device itself: slow kernels, and queued work that does not run."""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from tracegraph.core.analyses.kernels import KernelRow
from tracegraph.core.analyses.roofline.shortfall import largest_shortfall
from tracegraph.core.base.arrays import Ints, no_rows, percent
from tracegraph.core.base.units import format_ns, plural
from tracegraph.core.derived.causes import Cause
from tracegraph.core.diagnosis.claim import Claim
from tracegraph.core.diagnosis.evidence import Evidence, kernel_facts
from tracegraph.core.diagnosis.rule import rule
from tracegraph.core.diagnosis.setting import Setting
from tracegraph.core.model.clocks import MAX_LATENCY_NS
from tracegraph.core.model.trace import Trace
from tracegraph.core.replay.edit import Edit, Speedup
from tracegraph.core.semantics.kernels import FUSABLE_FAMILIES, FUSED_KERNEL, LAYOUT_KERNEL
from tracegraph.core.semantics.names import shorten
from tracegraph.core.semantics.precision import is_matrix_vector

# What a tuned, fused or tensor-core kernel is taken to gain, for the replay.
ASSUMED_SPEEDUP, TWICE_AS_FAST = 2, "these kernels run twice as fast"
# Fusion needs this share of the time to be in kernels that have another to be fused with.
PAIRED_SHARE = 0.3
# Changes of layout get a remedy of their own from this share of that time.
LAYOUT_SHARE = 0.2


# The trace gives no cause for it, so only a share that no launch latency explains is named.
@rule(threshold=0.10)
def device_stall(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    by_gap = evidence.idle.by_gap(Cause.KERNEL_GAP)
    by_gap[by_gap <= MAX_LATENCY_NS] = 0
    if evidence.device is not None and by_gap.sum() >= least_ns:
        cost = evidence.cost(evidence.in_gaps(by_gap))
        yield Claim(
            cost=cost,
            message=(
                "The device shows no work for {cost} although work is queued. The trace does not "
                "say why."
            ),
            facts=[
                f"{plural(int(np.count_nonzero(by_gap)), 'gap')}, the longest "
                f"{format_ns(int(by_gap.max()))}"
            ],
            remedy=(
                "Look for what it leaves out: kernels that were filtered from the file, another "
                "process on the device, or a wait for another rank."
            ),
            command=["idle"],
        )


def _faster(evidence: Evidence, kernels: Sequence[KernelRow], message: str, remedy: str) -> Claim:
    pattern, work = evidence.pattern(kernels), evidence.work_named(kernels)
    return Claim(
        cost=evidence.cost(evidence.busy_ns(work)),
        message=message,
        terms={"name": shorten(kernels[0].name, 70)},
        remedy=remedy,
        rows=work,
        edit=Edit(speedups=(Speedup(pattern, ASSUMED_SPEEDUP),)),
        assumption=TWICE_AS_FAST,
        facts=kernel_facts(kernels),
        command=["kernels", "--match", pattern],
        blames=frozenset(kernel.name for kernel in kernels),
    )


def _tensor_core_remedy(setting: Setting) -> str:
    types = "bf16 or fp16" if setting.has_bf16 else "fp16"
    has_tf32 = (setting.nvidia_generation or 0) >= 8
    if not setting.tunes_pytorch:
        return f"Run them in {types}{', or allow TF32' if has_tf32 else ''}. Keep sizes multiples of 8."
    tf32 = ', or allow TF32 with torch.set_float32_matmul_precision("high")' if has_tf32 else ""
    return f"Use autocast with {types}{tf32}. Keep sizes multiples of 8."


# Twice the speed then saves 5% of a step.
@rule(threshold=0.10)
def no_tensor_cores(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    rows = [r for r in evidence.kernels if r.tensor_cores is False and not is_matrix_vector(r.name)]
    setting, plain_ns = evidence.setting, sum(row.total_ns for row in rows)
    if plain_ns >= least_ns and (setting.nvidia_generation or 7) >= 7:
        message = "Matrix kernels that use no tensor cores take {cost}."
        claim = _faster(evidence, rows, message, _tensor_core_remedy(setting))
        # A few fp32 ops in a 16-bit model are no sign that autocast is off.
        is_fp32 = plain_ns > sum(row.total_ns for row in evidence.kernels if row.tensor_cores)
        yield replace(claim, cause="no_autocast" if is_fp32 and setting.tunes_pytorch else None)


# Some kernel always leads, so it must hold much of the step to stand out.
@rule(threshold=0.40)
def dominant_kernel(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    rows = [row for row in evidence.kernels if row.kind == "compute"]
    # Time in a tensor-core kernel is where time should go, and of two kernels one must lead.
    if (
        len(rows) < 3
        or rows[0].tensor_cores
        or rows[0].family == "graph"
        or rows[0].total_ns < least_ns
    ):
        return
    remedy = "Tune or replace this kernel first: no other can win as much."
    yield _faster(evidence, rows[:1], "One kernel takes {cost}: {name}", remedy)


def _could_be_fused(trace: Trace, work: Ints) -> bool:
    """Whether no compiler made most of these kernels, and they often run in unlike pairs."""
    time = trace.duration_ns[work]
    follows = (np.diff(work) == 1) & (np.diff(trace.name_id[work]) != 0)
    paired_ns = time[np.append(follows, False) | np.append(False, follows)].sum()
    compiled_ns = time[trace.named(FUSED_KERNEL, work)].sum()
    return bool(paired_ns >= PAIRED_SHARE * time.sum() and 2 * compiled_ns <= time.sum())


# A sound eager model has many such kernels too.
@rule(threshold=0.35)
def unfused_kernels(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    rows = [
        row for row in evidence.kernels if row.kind == "compute" and row.family in FUSABLE_FAMILIES
    ]
    if sum(row.total_ns for row in rows) < least_ns:
        return
    work = evidence.work_named(rows)
    if not _could_be_fused(evidence.trace, work):
        return
    cost = evidence.cost(evidence.busy_ns(work))
    share = percent(
        sum(row.total_ns for row in rows), sum(row.total_ns for row in evidence.kernels)
    )
    how = (
        "Fuse them with torch.compile"
        if evidence.setting.tunes_pytorch and not evidence.setting.is_compiled
        else "Fuse them"
    )
    remedy = f"{how}, so that each value is read and written once. Drop needless casts and copies."
    time = evidence.trace.duration_ns[work]
    if time[evidence.trace.named(LAYOUT_KERNEL, work)].sum() >= LAYOUT_SHARE * time.sum():
        remedy += " Many change the layout for convolutions, so keep tensors channels-last."
    families = sorted({row.family or "" for row in rows})
    yield Claim(
        cost=cost,
        message="Elementwise and copy kernels take {cost}, which is {share:.0f}% of device work.",
        terms={"share": share},
        remedy=remedy,
        rows=work,
        edit=Edit(speedups=tuple(Speedup(family, ASSUMED_SPEEDUP) for family in families)),
        assumption=TWICE_AS_FAST,
        facts=kernel_facts(rows),
        command=["kernels", "--sequences"],
    )


# No kernel reaches its roof, so the cost is a generous one and must be large.
@rule(threshold=0.10)
def below_roofline(evidence: Evidence, least_ns: float) -> Iterator[Claim]:
    # No op can be worth more than all the compute, and the model is not free.
    if evidence.trace.duration_ns[evidence.work].sum() < least_ns:
        return
    op = largest_shortfall(evidence.scope, evidence.work)
    if op is None:
        return
    assert op.time_ns and op.attainable_pct is not None and op.recoverable_ns is not None
    if op.recoverable_ns < least_ns:
        return
    shape = f"{op.precision or ''} {op.shape}".strip()
    rows = [row for row in evidence.kernels if row.name == op.kernel]
    edit, remedy = None, "Check its layout, alignment and precision"
    # The op's other kernels and this kernel's other calls must both be few, for it to stand for the op.
    if rows and 0.8 * op.time_ns <= rows[0].total_ns <= 1.25 * op.time_ns:
        factor = round(100 / max(op.attainable_pct, 1), 1)
        edit = Edit(speedups=(Speedup(evidence.pattern(rows), factor),))
    yield Claim(
        cost=evidence.steady_cost(op.recoverable_ns),
        message=(
            "{op.name} reaches {op.attainable_pct:.2g}% of its {op.bound} roof; at the roof it "
            "would take {cost} less."
        ),
        terms={"op": op},
        remedy=remedy + (", or fuse it with its neighbours." if op.bound == "memory" else "."),
        rows=evidence.work_named(rows) if edit else no_rows(),
        edit=edit,
        assumption="its kernel reaches the roof",
        facts=[f"{format_ns(op.time_ns)} in {op.count} x {op.name} on {shape}"],
        command=["roofline"],
        blames=frozenset(row.name for row in rows),
    )
