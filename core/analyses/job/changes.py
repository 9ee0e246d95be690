"""A change to a job, and what it means for each of its ranks."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace

from tracegraph.core.analyses.job.rank_analysis import may_be_in_a_job
from tracegraph.core.base.errors import UsageError
from tracegraph.core.derived.selection import Selection
from tracegraph.core.diagnosis.what_if import Match, WhatIf, predict, require_match
from tracegraph.core.job.presence import ranges_text
from tracegraph.core.model.trace import Trace
from tracegraph.core.replay.rank import Change


@dataclass(frozen=True, kw_only=True)
class JobChange:
    own: Change = field(default_factory=Change)  # what is replayed within a rank
    fix_ranks: tuple[int, ...] = ()
    balance: bool = False
    network: float | None = None
    on_ranks: tuple[int, ...] = ()

    def __post_init__(self) -> None:
        if self.network is not None and not self.network >= 1e-3:
            raise UsageError(f"--network takes a positive factor, as 2, not {self.network:g}")
        if self.on_ranks and not str(replace(self, on_ranks=())):
            raise UsageError("--on-rank confines a change, so give one too")

    @property
    def needs_a_job(self) -> bool:
        return self != JobChange(own=self.own)

    def __str__(self) -> str:
        words = [
            str(self.own),
            f"rank {ranges_text(self.fix_ranks)} like its peers" * bool(self.fix_ranks),
            "compute balanced" * self.balance,
            "" if self.network is None else f"network {self.network:g}x as fast",
        ]
        confined = f", on rank {ranges_text(self.on_ranks)}" * bool(self.on_ranks)
        return ", ".join(filter(None, words)) + confined


def require_matches(by_rank: Iterable[Sequence[Match]]) -> None:
    """A pattern may be absent from some ranks, as a stage's ops are, but not from all."""
    for matches in zip(*by_rank, strict=True):
        require_match(max(matches, key=lambda match: match.work_count + match.host_slice_count))


def predict_rank(
    trace: Trace, selection: Selection | None, change: JobChange, in_job: bool
) -> WhatIf:
    """One trace by itself, under the part of the change that lies within it."""
    is_changed = not change.on_ranks or trace.rank in change.on_ranks
    result = predict(trace, selection, change.own if is_changed else Change())
    if not may_be_in_a_job(trace, in_job):
        require_matches([result.matches])
    return result
