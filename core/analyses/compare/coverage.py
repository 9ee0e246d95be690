"""How much of a run's time no verdict covers."""

from collections import Counter

from tracegraph.core.analyses.compare import phases
from tracegraph.core.analyses.compare.baseline import CUT, NOT_ON_ALL_RANKS, Baseline
from tracegraph.core.analyses.compare.metrics import WALL
from tracegraph.core.base.errors import UsageError
from tracegraph.core.base.units import format_ns

# A pass says nothing of a run if more than this share of its time was not judged.
MOST_UNJUDGED_SHARE = 0.1
_LEFT_OUT = {
    NOT_ON_ALL_RANKS: "steps that some of its ranks lack",
    CUT: "steps that the recording cut",
}


def _sampled_ns(side: Baseline) -> int:
    return sum(sum(run.metrics[WALL].tolist()) for run in side.runs)


def _left_out_ns(side: Baseline) -> Counter[str]:
    return sum((Counter(run.left_out_ns) for run in side.runs), Counter())


def _newly_left_out_ns(base: Baseline | None, new: Baseline) -> dict[str, float]:
    """What the baseline left out too, for as many samples, is no loss: it has not grown."""
    left_out, known = _left_out_ns(new), _left_out_ns(base) if base else Counter()
    scale = sum(run.size for run in new.runs) / sum(run.size for run in (base or new).runs)
    return {
        text: max(left_out[cause] - scale * known[cause], 0) for cause, text in _LEFT_OUT.items()
    }


def require_coverage(
    base: Baseline | None, new: Baseline, *, exact: bool, allow_damaged: bool, allow_mismatch: bool
) -> list[str]:
    """Raise if too much went unjudged. Otherwise returns a note on all that did.

    `exact` is for rules on counts, which compare a server's steps only at the very same size.
    """
    if new.is_snapshot:
        return []
    total_ns = max(_sampled_ns(new) + _left_out_ns(new).total(), 1)
    lost = _newly_left_out_ns(base, new)
    unlike = {
        f"{phase} steps with none of {'the same' if exact else 'a like'} size and context "
        "in the baseline": float(time_ns)
        for phase, time_ns in (phases.uncompared_ns(base, new, exact) if base else {}).items()
    }
    causes = [f"{format_ns(round(ns))} in {text}" for text, ns in (lost | unlike).items() if ns]
    if not causes:
        return []
    lost_ns, unlike_ns = sum(lost.values()), sum(unlike.values())
    problem = (
        f"{(lost_ns + unlike_ns) / total_ns:.0%} of the run's time is not judged: "
        f"{', and '.join(causes)}"
    )
    lost_ns, unlike_ns = 0 if allow_damaged else lost_ns, 0 if allow_mismatch else unlike_ns
    if lost_ns + unlike_ns <= MOST_UNJUDGED_SHARE * total_ns:
        return [problem]
    if lost_ns > unlike_ns:
        advice = "Record it again, choose steps with --iterations, or pass --allow-damaged"
    else:
        advice = "Record both under one load, choose steps with --phase, or pass --allow-mismatch"
    raise UsageError(f"{problem}. {advice}.")
