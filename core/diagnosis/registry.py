"""Every rule, and the findings that earn their place."""

from collections.abc import Iterator
from dataclasses import dataclass, replace
from typing import NamedTuple

from tracegraph.core.diagnosis.evidence import Evidence, command_line
from tracegraph.core.diagnosis.rules import (
    communication,
    copies,
    host,
    kernels,
    memory,
    serving,
    steps,
    training,
    waits,
)
from tracegraph.core.diagnosis.savings import LEAST_SAVING_SHARE, Savings

# Of two claims on the same cause, the earlier rule's is the more exact.
RULES = (
    memory.out_of_memory,
    waits.data_loading,
    waits.warm_up,
    waits.allocation_stall,
    waits.compilation,
    training.small_collectives,
    training.exposed_all_gather,
    communication.host_communication,
    communication.exposed_communication,
    serving.eager_decode,
    serving.scheduler_gap,
    host.sync_stall,
    host.launch_bound,
    host.host_bound,
    copies.pageable_copy,
    copies.exposed_memory,
    kernels.device_stall,
    kernels.no_tensor_cores,
    kernels.below_roofline,
    kernels.dominant_kernel,
    kernels.unfused_kernels,
    serving.padded_batch,
    serving.repeated_cast,
    training.graph_breaks,
    training.unfused_optimizer,
    steps.step_outlier,
    memory.memory_leak,
)
# The more exact claim stands for another if it wins this share of what that one would.
STANDS_FOR_SHARE = 0.6


@dataclass(frozen=True, kw_only=True)
class Finding:
    code: str
    message: str
    cost_ns: int  # over all the judged time
    share_pct: float
    evidence: tuple[str, ...]
    remedy: str
    next_command: str
    saving_ns: int | None  # in a step, by the replay
    saving_command: str | None  # the `what-if` that predicts it
    iterations: tuple[int, ...] | None  # that it is confined to
    phase: str | None = None  # of a server's steps, which its cost and share are of


class _Candidate(NamedTuple):
    finding: Finding
    blames: frozenset[str]
    at_stake_ns: int  # over all the judged time: what the fix saves, else the cost

    def stands_for(self, later: "_Candidate") -> bool:
        own, other = self.finding, later.finding
        if other.code == steps.step_outlier.code and own.iterations is not None:
            return set(other.iterations or ()) <= set(own.iterations)
        if own.code == serving.eager_decode.code and other.code == serving.scheduler_gap.code:
            return False  # one is the idle time inside a step, and the other that between steps
        if own.code == serving.eager_decode.code and other.code == host.launch_bound.code:
            return True  # with the scheduler's gap, it is the same time under a better name
        return (
            bool(self.blames & later.blames)
            and self.at_stake_ns >= STANDS_FOR_SHARE * later.at_stake_ns
        )


def _candidates(evidence: Evidence, savings: Savings) -> Iterator[_Candidate]:
    count = len(evidence.windows)
    for rule in RULES:
        least_ns = max(rule.threshold * evidence.judged_ns, 1)
        for claim in rule.detect(evidence, least_ns):
            cost = claim.cost
            if rule.threshold and cost.total_ns < max(rule.threshold * cost.judged_ns, 1):
                continue
            saving = savings.of(claim.fix) if claim.fix and cost.iterations is None else None
            at_stake_ns = saving.saved_ns * count if saving else cost.total_ns
            if saving and at_stake_ns < LEAST_SAVING_SHARE * evidence.judged_ns:
                continue
            finding = Finding(
                code=rule.code,
                message=claim.message,
                cost_ns=cost.total_ns,
                share_pct=cost.share_pct,
                evidence=tuple(claim.facts),
                remedy=claim.remedy,
                next_command=command_line(evidence.scope, *claim.command),
                saving_ns=saving.saved_ns if saving else None,
                saving_command=saving.command if saving else None,
                iterations=cost.iterations,
            )
            # A fix may also remove what other findings are about, which is no credit to this one.
            yield _Candidate(finding, claim.blames, min(at_stake_ns, cost.total_ns))


def _kept(evidence: Evidence, savings: Savings) -> list[_Candidate]:
    kept: list[_Candidate] = []
    for candidate in _candidates(evidence, savings):
        if not any(earlier.stands_for(candidate) for earlier in kept):
            kept.append(candidate)
    return kept


def _in_phase(candidate: _Candidate, phase: str | None) -> _Candidate:
    finding = candidate.finding
    message = f"In {phase} steps: {finding.message}" if phase else finding.message
    return candidate._replace(finding=replace(finding, phase=phase, message=message))


def findings(*judged: tuple[Evidence, Savings]) -> tuple[Finding, ...]:
    """One for each cause, the most time at stake first. A server's phases are judged apart."""
    found = [
        _in_phase(candidate, evidence.phase)
        for evidence, savings in judged
        for candidate in _kept(evidence, savings)
    ]
    found.sort(key=lambda each: (each.finding.code != memory.out_of_memory.code, -each.at_stake_ns))
    # What several phases share is said once, for the phase in which it costs most.
    phase_of = {each.finding.code: each.finding.phase for each in reversed(found)}
    return tuple(c.finding for c in found if c.finding.phase == phase_of[c.finding.code])
