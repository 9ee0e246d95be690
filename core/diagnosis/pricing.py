"""What a claim's edit would save, by the replay of its trace or of the whole job."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, NamedTuple

from tracegraph.core.base.arrays import median
from tracegraph.core.derived.selection import Scope, Selection, parse_phases
from tracegraph.core.diagnosis.commands import Commands
from tracegraph.core.diagnosis.registry import Candidate
from tracegraph.core.model.trace import Trace
from tracegraph.core.replay.edit import Edit
from tracegraph.core.replay.excerpt import Excerpt, typical_run
from tracegraph.core.replay.outcome import Outcome, Replay

if TYPE_CHECKING:
    from tracegraph.core.replay.job import JobReplay

# Beyond this, even a few iterations would take many seconds, and are left to `what-if`.
MAX_REPLAYED_ROWS = 1_000_000
# A fix is not worth naming if it saves less than this share of a step: no rerun would show it.
LEAST_SAVING_SHARE = 0.02


class Price(NamedTuple):
    step_ns: int  # the median of those that were replayed
    saved_ns: int
    command: str  # the `what-if` that predicts it


Pricing = Callable[[Candidate], Price | None]


def _price(replay: Replay, edit: Edit, outcome: Outcome | None, command: str) -> Price | None:
    """None where the replay is not to be trusted."""
    if outcome is None or replay.held_back_ns or replay.is_too_good(edit, outcome):
        return None
    return Price(median(outcome.recorded_ns), outcome.saved_ns, command)


class TracePrices:
    """For a trace by itself."""

    def __init__(self, trace: Trace, fixes: Mapping[Edit, Edit]) -> None:
        self._trace, self._fixes = trace, fixes
        self._excerpts: dict[Selection, tuple[Selection, Excerpt]] = {}

    def __call__(self, candidate: Candidate) -> Price | None:
        return self.of(self._fixes[candidate.fix], candidate.selection, candidate.fix)

    def of(self, edit: Edit, selection: Selection, fix: Edit | None = None) -> Price | None:
        """`fix` names the edit, for a command where no option spells it out."""
        if selection not in self._excerpts:
            typical = typical_run(Scope.of(self._trace, selection))
            self._excerpts[selection] = typical.selection, Excerpt(typical)
        replayed, excerpt = self._excerpts[selection]
        if len(excerpt.scope.trace) > MAX_REPLAYED_ROWS:
            return None
        has_options = not edit.durations and edit.compute_factor == 1
        spelled, selected = (edit, replayed) if has_options or not fix else (fix, selection)
        command = Commands.of(self._trace).line(selected, "what-if", *spelled.options())
        return _price(excerpt.replay, edit, excerpt.replay.run(excerpt.fitted(edit)), command)


class JobPrices:
    """For the ranks of a job. A switch changes every rank, and any other fix those that have it."""

    def __init__(self, replay: "JobReplay", selection: Selection, commands: Commands) -> None:
        self._replay, self._selection, self._commands = replay, selection, commands
        self._prices: dict[tuple[Edit, Selection], Price | None] = {}

    def __call__(self, candidate: Candidate) -> Price | None:
        own, selection = candidate.claim.edit, candidate.selection
        edit = own if own and own.is_only_switches else candidate.fix
        if (edit, selection) not in self._prices:
            self._prices[edit, selection] = self._of(edit, selection)
        return self._prices[edit, selection]

    def _of(self, edit: Edit, selection: Selection) -> Price | None:
        replay, outcome = self._replay, self._replay.run(edit)
        command = self._commands.line(selection, "what-if", *edit.options())
        if selection.phase is None or selection == self._selection:
            return _price(replay, edit, outcome, command)
        (phase,) = parse_phases(selection.phase)
        return _price(replay, edit, replay.in_phase(outcome, phase), command)
