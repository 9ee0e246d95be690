"""Iterations among the ranges that a program names itself, with NVTX or ROCTX."""

from tracegraph.parsers.dialects.chrome import mark_steps
from tracegraph.parsers.dialects.kineto import INFERENCE_STEP, PROFILER_STEP
from tracegraph.parsers.draft import Draft

# The first that marks anything stands. A bare "step" is as often the optimizer's, so it does not.
STEP_NAMES = (
    PROFILER_STEP,
    r"(?i)(?:train(?:ing)?[ _-]?|global[ _-]?)?(?:step|iter(?:ation)?|batch)[ _#:=-]*([0-9]{1,18})",
    r"(?i)train(?:ing)?[ _-]?step|iteration",
    INFERENCE_STEP,
)


def mark_range_steps(draft: Draft) -> bool:
    return any(mark_steps(draft, pattern) for pattern in STEP_NAMES)
