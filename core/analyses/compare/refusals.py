"""What the gate refuses to judge. A problem that the user allows becomes a note."""

from collections.abc import Iterable, Mapping

from tracegraph.core.analyses.compare import likeness, metrics, phases, series
from tracegraph.core.analyses.compare.baseline import Baseline
from tracegraph.core.analyses.compare.metrics import Metric
from tracegraph.core.analyses.job.presence import ranges_text
from tracegraph.core.base.errors import UsageError

_HOW_TO_RECORD = {
    metrics.PEAK: "Record with profile_memory=True.",
    metrics.ALLOCATIONS: "Record with profile_memory=True.",
    metrics.FLOPS: "Record with record_shapes=True and no CUDA graphs; in Python, load with args='shapes'.",
    metrics.COLLECTIVE_BYTES: "It needs the size of every collective; in Python, load with args='nccl'.",
    metrics.COPY_BYTES: "It needs device timing, and the size of every copy.",
    metrics.LAUNCHES: "It needs device timing and runtime calls.",
    metrics.OVERLAP: "It needs collectives on the device.",
    metrics.TOKEN_RATE: "Give --tokens-per-step.",
    metrics.MFU: (
        "Give --flops-per-step, or --params and --tokens-per-step; for an unknown device also "
        "--peak-tflops."
    ),
    metrics.SYNCS: "It needs runtime calls.",
}
# These move when a kernel counts as communication on one side only.
_BY_KIND = (
    *(metrics.COMPUTE, metrics.COMMUNICATION, metrics.EXPOSED_COMMUNICATION),
    *(metrics.EXPOSED_MEMORY, metrics.FLOPS, metrics.COLLECTIVE_BYTES),
)


def require_sound(side: Baseline, which: str, allow_damaged: bool) -> list[str]:
    """Raise if a side lost data."""
    if not side.damage:
        return []
    problem = f"{which} has lost data, or has no complete device timing ({', '.join(side.damage)})"
    if not allow_damaged:
        raise UsageError(f"{problem}. Record it again, or pass --allow-damaged.")
    return [problem]


def require_ranks(side: Baseline, which: str, wanted: Iterable[int] | None = None) -> None:
    """Raise if a run lacks any of the wanted ranks. By default, all of the job's are wanted."""
    missing = set(side.missing_ranks)
    if absent := sorted(missing if wanted is None else missing.intersection(wanted)):
        where = "some of its runs lack" if set(absent) & set(side.ranks) else "it lacks"
        raise UsageError(
            f"{which} is not the whole job: {where} rank {ranges_text(absent)} of world size "
            f"{side.world_size}. If that is on purpose, name the recorded ranks with --rank, "
            "or pass --allow-missing-ranks."
        )


def expected_ranks(base: Baseline | None, new: Baseline) -> tuple[int, ...] | None:
    """A baseline of some ranks shows that recording just those is intended."""
    return base.ranks if base and base.ranks and base.world_size == new.world_size else None


def require_comparable(
    base: Baseline,
    new: Baseline,
    judged: Iterable[Metric],
    allow_damaged: bool,
    allow_mismatch: bool,
) -> list[str]:
    """Raise unless the sides are alike in all that these metrics depend on."""
    if new.has_device_time != base.has_device_time and not allow_damaged:
        which = "the baseline" if new.has_device_time else "the trace"
        raise UsageError(f"{which} has no device timing. Record it again, or pass --allow-damaged.")
    different, harmless = list(likeness.mismatches(base, new)), []
    if phases.has_phases(base, new) and phases.in_equal_mix(base, new) is None:
        different.append(phases.NOTHING_ALIKE)
    if kinds := likeness.reclassified(base, new):
        if any(metric.name in _BY_KIND for metric in judged):
            different.append(kinds)
        else:
            harmless.append(kinds)
    if different and not allow_mismatch:
        raise UsageError(
            f"the baseline and the trace do not compare ({'; '.join(different)}). "
            "Write a new baseline, or pass --allow-mismatch."
        )
    return different + harmless


def _why_absent(side: Baseline, which: str, metric: Metric) -> str:
    is_new_count = metric.name in metrics.COUNTS and metric.name != metrics.KERNELS
    is_new_cause = (
        metric.name in metrics.IDLE_CAUSES and metrics.IDLE_CAUSES[0] in side.runs[0].metrics
    )
    if (is_new_count and side.version == 1) or is_new_cause:
        return (
            f"{which} has no {metric.name}: an older tracegraph wrote it. {likeness.RECORD_AGAIN}."
        )
    if metric.name.startswith("pass."):
        return (
            f"{which} has no {metric.name}: it has no backward pass or no device timing, or an "
            "older tracegraph wrote it."
        )
    hint = _HOW_TO_RECORD.get(metric.name, "")
    return f"{which} has no {metric.name}: it was not recorded. {hint}".rstrip()


def require_metric(metric: Metric, sides: Mapping[str, Baseline]) -> None:
    """Raise unless each side has the metric, and a pattern finds a name on one of them."""
    matches = False
    for which, side in sides.items():
        if series.series(side, metric) is None:
            raise UsageError(_why_absent(side, which, metric))
        if metric.table is None or not any(series.matching(run, metric) for run in side.runs):
            continue
        matches = True
        if likeness.lacks_early_names(side) and not series.occurs(side, metric):
            raise UsageError(
                f"{which} has no figures for {metric.name}: it ran before the last "
                f"{likeness.FORMAT_1_NAMED_SAMPLES} iterations, which are all that format 1 kept. "
                f"{likeness.RECORD_AGAIN}."
            )
    if metric.table is not None and not matches:
        raise UsageError(
            f"{metric.text} matches nothing in {' or '.join(sides)}. "
            f"`tracegraph {metric.table}s` lists the names; leave out generated suffixes."
        )
