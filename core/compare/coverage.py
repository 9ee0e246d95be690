"""How much of a run's time no verdict covers."""

from collections import Counter

from tracegraph.core.base.errors import UsageError
from tracegraph.core.base.units import format_ns
from tracegraph.core.compare import phases
from tracegraph.core.compare.baseline import CUT, NOT_ON_ALL_RANKS, Baseline
from tracegraph.core.compare.metrics import WALL

# A pass says nothing of a run if more than this share of its time was not judged.
MOST_UNJUDGED_SHARE = 0.1
LEAST_NOTED_SHARE = 0.005  # less cannot move a verdict
_LEFT_OUT = {
    NOT_ON_ALL_RANKS: "steps that some of its ranks lack",
    CUT: "steps that the recording cut",
}


def _sampled_ns(side: Baseline) -> int:
    return sum(sum(run.metrics[WALL].tolist()) for run in side.runs)


def _left_out_ns(side: Baseline) -> dict[str, int]:
    totals = sum((Counter(run.left_out_ns) for run in side.runs), Counter[str]())
    return {text: totals[cause] for cause, text in _LEFT_OUT.items()}


def _waiting_ns(side: Baseline) -> int:
    return sum(run.waiting_ns or 0 for run in side.runs)


def _new_waiting_ns(base: Baseline, new: Baseline) -> int:
    """A server that hardly waited before is not paced by its requests, so its waits may be stalls."""
    share = _waiting_ns(base) / max(_sampled_ns(base), 1)
    if share > MOST_UNJUDGED_SHARE or any(run.waiting_ns is None for run in base.runs):
        return 0
    steps = new.sample_count / base.sample_count
    return max(_waiting_ns(new) - round(steps * _waiting_ns(base)), 0)


def require_coverage(
    base: Baseline | None, new: Baseline, *, exact: bool, allow_damaged: bool, allow_mismatch: bool
) -> list[str]:
    """Raise if too much went unjudged. Otherwise returns a note on all that did.

    `exact` is for rules on counts, which compare a server's steps only at the very same size.
    """
    if new.is_snapshot:
        return []
    lost, unlike = _left_out_ns(new), {}
    total_ns = max(_sampled_ns(new) + sum(lost.values()), 1)
    if base is not None:
        size = "the same size" if exact else "a like size"
        for phase, time_ns in phases.uncompared_ns(base, new, exact).items():
            unlike[f"{phase} steps with none of {size} and context in the baseline"] = time_ns
        waiting_ns = _new_waiting_ns(base, new)
        unlike["silences that look like waits for requests, which the baseline lacks"] = waiting_ns
        total_ns += waiting_ns
    causes = [f"{format_ns(ns)} in {text}" for text, ns in (lost | unlike).items() if ns]
    lost_ns, unlike_ns = sum(lost.values()), sum(unlike.values())
    if lost_ns + unlike_ns < LEAST_NOTED_SHARE * total_ns:
        return []
    problem = (
        f"{(lost_ns + unlike_ns) / total_ns:.1%} of the run's time is not judged: "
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
