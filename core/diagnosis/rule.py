"""A rule is a function from the evidence to claims."""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

from tracegraph.core.diagnosis.claim import Claim
from tracegraph.core.diagnosis.evidence import Evidence

# It is given the least cost that matters, so that it can stop early.
Detect = Callable[[Evidence, float], Iterable[Claim]]


@dataclass(frozen=True, kw_only=True)
class Rule:
    name: str  # by which `what-if --fix` knows it
    code: str
    cause: str | None  # of all its claims
    threshold: float  # the least share of the judged time that a claim must cost
    detect: Detect


def rule(*, threshold: float) -> Callable[[Detect], Rule]:
    """The function is named for a kind of loss, its code. A claim may name a cause for it."""
    return lambda f: Rule(
        name=f.__name__, code=f.__name__, cause=None, threshold=threshold, detect=f
    )


def cause(*, threshold: float, code: str | None = None) -> Callable[[Detect], Rule]:
    """The function is named for the cause that it recognises, which is also its default code."""
    return lambda f: Rule(
        name=f.__name__, code=code or f.__name__, cause=f.__name__, threshold=threshold, detect=f
    )
