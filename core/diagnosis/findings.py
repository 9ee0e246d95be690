"""From claims to findings: price them, keep one for each loss, rank them, and put them into words."""

from collections.abc import Iterable
from dataclasses import dataclass, field
from typing import NamedTuple

from tracegraph.core.base.arrays import Ints, no_rows
from tracegraph.core.base.results import NOT_IN_JSON
from tracegraph.core.diagnosis.commands import Commands
from tracegraph.core.diagnosis.place import Place
from tracegraph.core.diagnosis.pricing import LEAST_SAVING_SHARE, Price, Pricing
from tracegraph.core.diagnosis.registry import Candidate
from tracegraph.core.diagnosis.rules import host, memory, serving, steps
from tracegraph.core.replay.edit import Edit

# The more exact claim stands for another if it wins this share of what that one would. Below it,
# the user who followed only the first would still have much of the loss.
STANDS_FOR_SHARE = 0.6
LARGEST_NAMES = 3
LATE_RANK_FIRST = "Check for a late rank first, with `tracegraph ranks` on every rank's trace."


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: str  # the kind of loss
    cause: str | None = None  # None for an observation
    message: str
    place: Place | None = None
    cost_ns: int = 0  # over all the judged time
    share_pct: float = 0
    evidence: tuple[str, ...]
    remedy: str
    next_command: str
    saving_ns: int | None = None  # in the median step, by the replay
    step_ns: int | None = None  # that step, as recorded
    assumption: str | None = None  # that the saving rests on. Without one, it is a bound.
    saving_command: str | None = None  # the `what-if` that predicts it
    iterations: tuple[int, ...] | None = None  # that it is confined to
    phase: str | None = None  # of a server's steps, which its cost and share are of

    topic: str = field(metadata=NOT_IN_JSON)  # the name of the command that shows more
    at_stake_ns: int = field(default=0, metadata=NOT_IN_JSON)
    kernels: tuple[str, ...] = field(default=(), metadata=NOT_IN_JSON)
    edit: Edit | None = field(default=None, metadata=NOT_IN_JSON, compare=False, repr=False)
    # Those of a trace by itself. A job's stay where the ranks were read.
    rows: Ints = field(default_factory=no_rows, metadata=NOT_IN_JSON, compare=False, repr=False)


def urgency(code: str, at_stake_ns: int) -> tuple[bool, int]:
    """The key that findings are sorted by. The job may have died of a failed allocation."""
    return code != memory.out_of_memory.code, -at_stake_ns


class Priced(NamedTuple):
    candidate: Candidate
    price: Price | None

    @property
    def won_ns(self) -> int:
        """Over all the judged time: what the fix saves, else the cost."""
        cost = self.candidate.claim.cost
        return self.price.saved_ns * max(cost.step_count, 1) if self.price else cost.total_ns

    @property
    def at_stake_ns(self) -> int:
        """A fix may also remove what other findings are about, which is no credit to this one."""
        return min(self.won_ns, self.candidate.claim.cost.total_ns)

    def stands_for(self, later: "Priced") -> bool:
        own, other = self.candidate, later.candidate
        if own.selection != other.selection:
            return False
        if other.code == steps.step_outlier.code:
            return set(other.claim.cost.iterations or ()) <= set(own.claim.cost.iterations or ())
        if own.code == serving.eager_decode.code and other.code == serving.scheduler_gap.code:
            return False  # one is the idle time inside a step, and the other that between steps
        if own.code == serving.eager_decode.code and other.code == host.launch_bound.code:
            return True  # with the scheduler's gap, it is the same time under a better name
        return (
            bool(own.claim.blames & other.claim.blames)
            and self.at_stake_ns >= STANDS_FOR_SHARE * later.at_stake_ns
        )

    def worded(self, commands: Commands) -> Finding:
        (candidate, price), claim = self, self.candidate.claim
        cost, remedy = claim.cost, claim.remedy
        message = claim.message.format(cost=cost, **claim.terms)
        largest = claim.largest[:LARGEST_NAMES]
        details = [f"{cost.part(entry.time_ns)} in {entry.name}" for entry in largest]
        if candidate.may_be_waiting:
            remedy = f"{LATE_RANK_FIRST} {remedy}"
        return Finding(
            code=candidate.code,
            cause=claim.cause,
            message=f"In {candidate.phase} steps: {message}" if candidate.phase else message,
            place=candidate.place,
            cost_ns=cost.total_ns,
            share_pct=cost.share_pct,
            evidence=(*claim.facts, *details),
            remedy=remedy,
            next_command=commands.line(candidate.selection, *claim.command),
            saving_ns=price.saved_ns if price else None,
            step_ns=price.step_ns if price else None,
            assumption=claim.assumption if price else None,
            saving_command=price.command if price else None,
            iterations=cost.iterations,
            phase=candidate.phase,
            topic=claim.command[0],
            at_stake_ns=self.at_stake_ns,
            kernels=candidate.kernels,
            edit=claim.edit,
            rows=claim.rows,
        )


def worth_naming(claimed: Iterable[Candidate], pricing: Pricing) -> list[Priced]:
    """One trace's claims that earn their place, the most time at stake first."""
    kept: list[Priced] = []
    for candidate in (each for each in claimed if each.matters):
        claim = candidate.claim
        is_replayed = claim.edit is not None and claim.cost.iterations is None
        priced = Priced(candidate, pricing(candidate) if is_replayed else None)
        is_futile = priced.price and priced.won_ns < LEAST_SAVING_SHARE * claim.cost.judged_ns
        if not is_futile and not any(earlier.stands_for(priced) for earlier in kept):
            kept.append(priced)
    kept.sort(key=lambda each: urgency(each.candidate.code, each.at_stake_ns))
    # What several phases share is said once, for the phase in which it costs most.
    phase_of = {each.candidate.rule: each.candidate.phase for each in reversed(kept)}
    return [each for each in kept if each.candidate.phase == phase_of[each.candidate.rule]]
