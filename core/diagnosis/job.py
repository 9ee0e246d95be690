"""One summary of a whole job, for `analyze`."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from tracegraph.core.analyses.job.parallelism import Pipeline
from tracegraph.core.analyses.job.ranks import RankRow, Ranks
from tracegraph.core.analyses.job.straggler import Straggler
from tracegraph.core.base.arrays import median
from tracegraph.core.diagnosis.analyze import Analysis
from tracegraph.core.diagnosis.registry import Finding
from tracegraph.core.job.matching import Job

FIGURES = (
    *("wall", "compute", "exposed_communication", "exposed_memory", "idle"),
    *("data_loading", "collective", "waiting"),
)
# An outlier is this many median deviations from the median, and this share of a step.
OUTLIER_DEVIATIONS, OUTLIER_STEP_SHARE = 5, 0.05


@dataclass(frozen=True, kw_only=True)
class Spread:
    """One per-iteration figure across the ranks."""

    figure: str
    min_ns: int
    median_ns: int
    max_ns: int
    min_rank: int | None
    max_rank: int | None
    outlier_ranks: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class JobFinding:
    """A finding that several ranks may share, as it stands on the one where it costs most."""

    rank_count: int
    worst_rank: int | None
    finding: Finding


@dataclass(frozen=True, kw_only=True)
class JobOverview:
    rank_count: int
    run_count: int
    world_size: int | None
    missing_ranks: tuple[int, ...]
    accelerators: tuple[str, ...]
    straggler: Straggler | None
    imbalance: str | None
    reason: str | None
    pipeline: Pipeline | None
    spreads: tuple[Spread, ...]
    findings: tuple[JobFinding, ...]


def _spread(figure: str, rows: Sequence[RankRow], wall_ns: int) -> Spread | None:
    rows = [row for row in rows if getattr(row, f"{figure}_ns") is not None]
    values = np.array([getattr(row, f"{figure}_ns") for row in rows], np.int64)
    if not values.any():
        return None
    middle = median(values)
    distance = np.abs(values - middle)
    far = distance > max(OUTLIER_DEVIATIONS * median(distance), OUTLIER_STEP_SHARE * wall_ns)
    outliers = {
        row.rank for row, out in zip(rows, far, strict=True) if out and row.rank is not None
    }
    low, high = rows[values.argmin()].rank, rows[values.argmax()].rank
    return Spread(
        figure=figure,
        min_ns=int(values.min()),
        median_ns=middle,
        max_ns=int(values.max()),
        min_rank=low,
        max_rank=high,
        outlier_ranks=tuple(sorted(outliers)),
    )


def job_overview(job: Job, compared: Ranks, analyses: Sequence[Analysis]) -> JobOverview:
    """`analyses` are those of the job's traces, in their order."""
    summaries = job.ranks
    wall = median([row.wall_ns for row in compared.ranks])
    by_code = defaultdict(list)
    for summary, analysis in zip(summaries, analyses, strict=True):
        for finding in analysis.findings:
            by_code[finding.code].append((summary.rank, finding))
    findings = []
    for found in by_code.values():
        worst_rank, worst = max(found, key=lambda pair: pair[1].cost_ns)
        findings.append(
            JobFinding(
                rank_count=len({rank for rank, _ in found}), worst_rank=worst_rank, finding=worst
            )
        )
    spreads = (_spread(figure, compared.ranks, wall) for figure in FIGURES)
    return JobOverview(
        rank_count=len({summary.rank for summary in summaries}),
        run_count=max(job.runs) + 1,
        world_size=job.world_size,
        missing_ranks=job.missing_ranks,
        accelerators=tuple(sorted({a.accelerator.model or a.accelerator.type for a in analyses})),
        straggler=compared.straggler,
        imbalance=compared.imbalance,
        reason=compared.reason,
        pipeline=compared.pipeline,
        spreads=tuple(spread for spread in spreads if spread),
        findings=tuple(sorted(findings, key=lambda entry: -entry.finding.cost_ns)),
    )
