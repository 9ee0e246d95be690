"""Where the most is left to win, for a trace without findings."""

from collections.abc import Iterator
from dataclasses import dataclass

from tracegraph.core.analyses.kernels import kernel_rows
from tracegraph.core.base.arrays import percent
from tracegraph.core.base.units import format_ns
from tracegraph.core.derived.causes import Cause
from tracegraph.core.diagnosis.evidence import RECORDING_CAUSES, Evidence, command_line
from tracegraph.core.diagnosis.rules.kernels import ASSUMED_SPEEDUP
from tracegraph.core.diagnosis.savings import LEAST_SAVING_SHARE, Savings
from tracegraph.core.replay.rank import Change
from tracegraph.core.semantics.names import shorten

# Of the families, only the largest few are replayed.
REPLAYED_FAMILIES = 3
# Below this, the device is not what the step waits for.
BUSY_PCT = 50


@dataclass(frozen=True, kw_only=True)
class Outlook:
    message: str
    saving_ns: int | None
    next_command: str


def _unreplayed(evidence: Evidence, message: str, command: str) -> Outlook:
    return Outlook(
        message=message, saving_ns=None, next_command=command_line(evidence.scope, command)
    )


def _of_the_host(evidence: Evidence) -> Outlook | None:
    cost = evidence.cost(evidence.end - evidence.start)
    names = evidence.idle.by_name(*Cause)
    top = next((entry for entry in names if not evidence.is_blank(entry.name)), None)
    if top is None:
        return None
    share = percent(top.time_ns, evidence.judged_ns)
    message = (
        f"The main thread spends the most time in {shorten(top.name, 70)}: "
        f"{cost.part(top.time_ns)} ({share:.0f}%)."
    )
    return _unreplayed(evidence, message, "ops")


def _of_an_idle_device(evidence: Evidence, busy: str) -> Outlook:
    idle = evidence.idle
    if 2 * idle.per_window(*RECORDING_CAUSES).sum() > idle.by_cause().sum():
        return _unreplayed(
            evidence, f"{busy}, and this recording cannot tell what would help.", "idle"
        )
    return _unreplayed(evidence, f"{busy}, and no single cause stands out.", "idle")


def _options(evidence: Evidence) -> Iterator[tuple[Change, str]]:
    """Changes to try, each with where it wins and on what terms."""
    total_ns = evidence.trace.duration_ns[evidence.work].sum()
    for row in kernel_rows(evidence.scope, evidence.work, "family")[:REPLAYED_FAMILIES]:
        share = percent(row.total_ns, total_ns)
        where = f"in the family {row.name}, with {share:.0f}% of its work: twice as fast"
        yield Change(speedups=((row.name, ASSUMED_SPEEDUP),)), where
    yield Change(no_host_overhead=True), "on the host: without its overhead"


def outlook(evidence: Evidence, savings: Savings) -> Outlook | None:
    if evidence.device is None:
        return _of_the_host(evidence)
    busy_pct = percent(evidence.split("busy_ns").sum(), evidence.judged_ns)
    busy = f"The device is {min(busy_pct, 100):.0f}% busy"
    if busy_pct < BUSY_PCT:
        return _of_an_idle_device(evidence, busy)
    tried = [
        (saving, where) for change, where in _options(evidence) if (saving := savings.of(change))
    ]
    if not tried:
        return _unreplayed(evidence, f"{busy}. No saving could be estimated here.", "what-if")
    saving, where = max(tried, key=lambda pair: pair[0].saved_ns)
    if saving.saved_ns * len(evidence.windows) < LEAST_SAVING_SHARE * evidence.judged_ns:
        return _unreplayed(
            evidence, f"{busy}, and by the replay no single change would help.", "critical-path"
        )
    saved = format_ns(saving.saved_ns) + (" a step" if evidence.scope.iteration_count else "")
    return Outlook(
        message=f"{busy}. The most is left to win {where}, it would save {saved}.",
        saving_ns=saving.saved_ns,
        next_command=saving.command,
    )
