"""Hold a sample against its roofs: what bounds it, and how much time it could give back."""

from typing import NamedTuple

from tracegraph.core.analyses.roofline.results import ComputeRoof, MemoryRoof, Point, Roofs
from tracegraph.core.analyses.roofline.roofs import compute_roof, main_memory
from tracegraph.core.analyses.roofline.samples import Sample, as_number
from tracegraph.core.base.arrays import percent

# GB/s is bytes per nanosecond, and TFLOP/s is this many FLOPs per nanosecond.
FLOPS_PER_NS = 1000


class Placed(NamedTuple):
    sample: Sample
    point: Point
    roof: ComputeRoof | None
    at_peak_ns: float | None  # what one call's FLOPs take at the compute roof
    least_ns: float | None  # what one call takes at the lower of its roofs


def ratio(amount: float | None, per: float | None, unit: float = 1) -> float | None:
    """To six digits, which is more than any input has."""
    return float(f"{amount / per / unit:.6g}") if amount is not None and per else None


def _memory_limit(sample: Sample, roofs: Roofs) -> tuple[float, MemoryRoof] | None:
    """Bytes counted at the core may all come from cache, so only the fastest level limits them."""
    main = main_memory(roofs)
    if main is None or sample.bytes is None:
        return None
    traffic = [(sample.bytes, roofs.memory[0] if sample.bytes_at_core else main)]
    traffic += [(sample.dram_bytes, main)] if sample.dram_bytes else []
    return max(((size / roof.bandwidth_gbs, roof) for size, roof in traffic), key=lambda t: t[0])


def place(sample: Sample, roofs: Roofs, forced: str | None, all_ns: int) -> Placed:
    roof = compute_roof(roofs, forced or sample.precision, sample.matrix)
    at_peak_ns = 0.0 if sample.flops == 0 else None
    if roof is not None and sample.flops:
        at_peak_ns = sample.flops / roof.peak_tflops / FLOPS_PER_NS
    memory_ns, memory = _memory_limit(sample, roofs) or (None, None)
    least_ns = bound = reached = None
    if at_peak_ns is not None and memory_ns is not None and (at_peak_ns or memory_ns):
        least_ns, bound = max((at_peak_ns, "compute"), (memory_ns, "memory"), key=lambda t: t[0])
    call_ns = sample.rate_ns / sample.count if sample.rate_ns else None
    if least_ns is not None and call_ns:
        reached = least_ns / call_ns
    time_ns = sample.time_ns
    point = Point(
        name=sample.name,
        shape=sample.shape,
        precision=sample.precision,
        count=sample.count,
        time_ns=time_ns,
        share_pct=None if time_ns is None else percent(time_ns, all_ns),
        flops=as_number(sample.flops),
        bytes=as_number(sample.bytes),
        intensity=ratio(sample.flops, sample.bytes),
        tflops=ratio(sample.flops, call_ns, FLOPS_PER_NS),
        gbs=ratio(sample.bytes, call_ns),
        bound=bound,
        attainable_tflops=ratio(sample.flops, least_ns, FLOPS_PER_NS),
        attainable_pct=None if reached is None else percent(reached, 1),
        recoverable_ns=None if reached is None else round((time_ns or 0) * max(1 - reached, 0)),
        above_roof=None if reached is None else percent(reached, 1) > 100,
        approximate=sample.approximate,
        compute_roof=roof.name if roof and sample.flops else None,
        memory_roof=memory.name if memory else None,
        kernel=sample.kernel,
        input_dims=sample.input_dims,
        input_types=sample.input_types,
        dram_bytes=as_number(sample.dram_bytes),
    )
    return Placed(sample, point, roof if sample.flops else None, at_peak_ns, least_ns)
