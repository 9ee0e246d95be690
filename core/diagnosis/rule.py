"""A finding is one rule: a function of the evidence, with its threshold and its remedy."""

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass

from tracegraph.core.diagnosis.evidence import Cost, Evidence
from tracegraph.core.replay.rank import Change


@dataclass(frozen=True, kw_only=True)
class Claim:
    """What a rule saw. It becomes a finding if it costs enough, and if its fix would save time."""

    cost: Cost
    message: str
    facts: Sequence[str]
    remedy: str
    command: Sequence[str]  # that shows more, without the trace
    fix: Change | None = None  # what the remedy would change, for the replay
    # What it blames: kernels by name, or the host. Of two claims on the same, the better one stays.
    blames: frozenset[str] = frozenset()


# It is given the least cost that matters, so that it can stop early.
Detect = Callable[[Evidence, float], Iterable[Claim]]


@dataclass(frozen=True, kw_only=True)
class Rule:
    code: str
    threshold: float  # the least share of the judged time that it must cost
    detect: Detect


def rule(*, threshold: float) -> Callable[[Detect], Rule]:
    """The function's name is the finding's code."""
    return lambda detect: Rule(code=detect.__name__, threshold=threshold, detect=detect)
