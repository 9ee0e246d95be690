"""Samples from the loops of an Intel Advisor survey."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace

from tracegraph.core.analyses.roofline.placement import ratio
from tracegraph.core.analyses.roofline.results import LoopTraffic, Roofs, Unmodelled
from tracegraph.core.analyses.roofline.roofs import Choice
from tracegraph.core.analyses.roofline.samples import Sample, Samples, as_number, merged
from tracegraph.core.base.arrays import percent

GIGA = 10**9
# A loop's time over all threads may pass its elapsed time by this factor and still be one thread's.
ONE_THREAD_RATIO = 1.2
# Advisor samples every 10 ms, so a shorter loop says nothing of its threads.
LEAST_SECONDS = 0.05
ONE_THREAD = (
    "Every loop ran on one thread, so the single-threaded roofs apply. "
    "--no-single-thread gives the whole machine's."
)


@dataclass(frozen=True, kw_only=True)
class MachineRoofs(Roofs):
    """The roofs of all cores, from a file that also has those of one thread."""

    single_thread: Roofs


@dataclass(frozen=True, kw_only=True)
class Loop:
    """A loop's or function's own figures, without those of what it calls. None where absent."""

    name: str
    self_seconds: float  # summed over threads
    elapsed_seconds: float | None = None
    gflop: float | None = None
    gflops: float | None = None  # over elapsed time
    intensity: float | None = None
    memory_gb: float | None = None  # every load and store
    dram_gb: float | None = None
    precision: str | None = None

    @property
    def wall_seconds(self) -> float | None:
        return self.gflop / self.gflops if self.gflop and self.gflops else self.elapsed_seconds


def with_parts(loop: Loop, parts: Sequence[Loop]) -> Loop:
    """A vectorised loop's figures may stand only in the rows of its body, peel and remainder."""
    dram_gb = loop.dram_gb or sum(part.dram_gb or 0 for part in parts) or None
    counted = [sample for part in parts if (sample := _sample(part))]
    if _sample(loop) or not counted:
        return replace(loop, dram_gb=dram_gb)
    sizes = [sample.bytes for sample in counted]
    # A part without FLOPs takes time too, on as many threads as the others.
    counted_ns = sum(sample.time_ns or 0 for sample in counted)
    elapsed_ns = sum(sample.elapsed_ns or 0 for sample in counted)
    stretch = max(loop.self_seconds * GIGA / counted_ns, 1) if counted_ns else 1
    return Loop(
        name=loop.name,
        self_seconds=loop.self_seconds,
        elapsed_seconds=loop.elapsed_seconds or elapsed_ns * stretch / GIGA,
        gflop=sum(sample.flops or 0 for sample in counted) / GIGA,
        memory_gb=None if None in sizes else sum(size or 0 for size in sizes) / GIGA,
        dram_gb=dram_gb,
        precision=loop.precision or max(counted, key=lambda sample: sample.flops or 0).precision,
    )


def with_fitting_roofs(loops: Sequence[Loop], choice: Choice) -> tuple[Choice, tuple[str, ...]]:
    """The roofs of one thread if the run used no more, with a note that says so."""
    timed = [(loop.self_seconds, wall) for loop in loops if (wall := loop.wall_seconds)]
    ratios = [own / wall for own, wall in timed if own >= LEAST_SECONDS]
    is_serial = bool(ratios) and max(ratios) <= ONE_THREAD_RATIO
    # With --scale the user has already said what share of the machine was used.
    if is_serial and isinstance(choice.roofs, MachineRoofs) and choice.scale == 1:
        return replace(choice, roofs=choice.roofs.single_thread), (ONE_THREAD,)
    return choice, ()


def by_dram_traffic(loops: Sequence[Loop]) -> tuple[LoopTraffic, ...]:
    """Empty unless the survey was collected with cache simulation."""
    moving = [(size, loop) for loop in loops if (size := round((loop.dram_gb or 0) * GIGA))]
    total = sum(size for size, _ in moving)
    return tuple(
        LoopTraffic(
            name=loop.name,
            dram_bytes=as_number(size) or 0,
            share_pct=percent(size, total),
            gbs=ratio(loop.dram_gb, loop.wall_seconds or loop.self_seconds),
            time_ns=round(loop.self_seconds * GIGA),
        )
        for size, loop in sorted(moving, key=lambda entry: (-entry[0], entry[1].name))
    )


def _sample(loop: Loop) -> Sample | None:
    """Advisor rounds each column by itself. Its rate and intensity are the ones to reproduce."""
    seconds = loop.elapsed_seconds or loop.self_seconds
    gflop = loop.gflop or (loop.gflops or 0) * seconds
    if not round(gflop * GIGA):
        return None
    moved_gb = gflop / loop.intensity if loop.intensity else loop.memory_gb
    return Sample(
        name=loop.name,
        count=1,
        time_ns=round(loop.self_seconds * GIGA),
        flops=round(gflop * GIGA),
        bytes=round(moved_gb * GIGA) if moved_gb else None,
        precision=loop.precision,
        elapsed_ns=GIGA * (gflop / loop.gflops if loop.gflops else seconds),
        bytes_at_core=True,
        dram_bytes=round(loop.dram_gb * GIGA) if loop.dram_gb else None,
    )


def from_survey(loops: Iterable[Loop]) -> Samples:
    samples, gaps = [], []
    for loop in loops:
        if sample := _sample(loop):
            samples.append(sample)
        else:
            ns = round(loop.self_seconds * GIGA)
            gaps.append(Unmodelled(name=loop.name, count=1, time_ns=ns, reason="no FLOPs counted"))
    return Samples(source="advisor", timed_on="host", samples=samples, gaps=merged(gaps))
