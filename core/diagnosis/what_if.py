"""Predict the step time after a change."""

import math
import re
from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from tracegraph.core.analyses.critical_path import (
    CauseTime,
    cause_times,
    path_doubts,
    synchronisation,
)
from tracegraph.core.base.arrays import median, percent, sum_by
from tracegraph.core.base.errors import UsageError, compile_pattern
from tracegraph.core.base.results import RANKED
from tracegraph.core.base.units import format_ns
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.selection import Scope, Selection
from tracegraph.core.model.trace import Trace
from tracegraph.core.replay.rank import Change, Replay, matching_rows
from tracegraph.core.semantics.names import shorten
from tracegraph.core.semantics.roles import Kind, Role


@dataclass(frozen=True, kw_only=True)
class Scenario:
    """Medians per iteration. The mean also shows work that only some iterations have."""

    change: str
    predicted_ns: int
    predicted_mean_ns: int
    saved_ns: int
    saved_pct: float
    bottleneck: str | None  # the largest cause on the new critical path
    by_cause: tuple[CauseTime, ...]  # of that path, over the complete iterations


@dataclass(frozen=True, kw_only=True)
class Match:
    pattern: str
    work_count: int
    host_slice_count: int


@dataclass(frozen=True, kw_only=True)
class WhatIf:
    """Estimates. `predicted_ns` and `bottleneck` are None for the table of standard changes."""

    recorded_ns: int
    recorded_mean_ns: int
    predicted_ns: int | None
    bottleneck: str | None
    iteration_count: int
    synchronisation: str
    matches: tuple[Match, ...]
    scenarios: tuple[Scenario, ...] = field(metadata=RANKED)
    notes: tuple[str, ...]


def parse_speedup(text: str) -> tuple[str, float]:
    pattern, _, factor = text.rpartition("=")
    try:
        if pattern and (value := float(factor.strip().removesuffix("x"))) >= 1e-3:
            return compile_pattern(pattern, "--speedup").pattern, value
    except ValueError:
        pass
    raise UsageError(f"--speedup takes a pattern and a positive factor, as 'gemm=2', not {text!r}")


def _scenario(replay: Replay, change: Change, title: str | None = None) -> Scenario:
    outcome = replay.run(change)
    saved, causes = replay.saved_ns(outcome), cause_times(*replay.path_causes(outcome))
    return Scenario(
        change=title or str(change),
        predicted_ns=median(outcome.walls_ns),
        predicted_mean_ns=int(outcome.walls_ns.mean()),
        saved_ns=saved,
        saved_pct=percent(saved, median(replay.recorded_walls_ns)),
        bottleneck=causes[0].cause if causes else None,
        by_cause=causes,
    )


def _communicates(replay: Replay) -> bool:
    on_device = (replay.trace.kind == Kind.COMMUNICATION).any()
    return bool(on_device) or replay.has_host_time(Cause.HOST_COMMUNICATION)


def _standard_scenarios(replay: Replay) -> dict[Change, Scenario]:
    """The best first."""
    trace, work = replay.trace, replay.scope.complete_work
    changes = [Change(no_host_overhead=True), Change(compute_factor=2)]
    if replay.has_host_time(Cause.DATA_LOADING):
        changes.append(Change(no_data_loading=True))
    if _communicates(replay):
        changes.append(Change(no_communication=True))
    found = {change: _scenario(replay, change) for change in changes}
    if (compute := work[trace.kind[work] == Kind.COMPUTE]).size:
        totals = sum_by(trace.name_id[compute], trace.duration_ns[compute], len(trace.names))
        name = trace.names[int(totals.argmax())]
        change = Change(speedups=((f"^{re.escape(name)}$", 2),))
        found[change] = _scenario(replay, change, f"2x as fast: {shorten(name, 200)}")
    return dict(sorted(found.items(), key=lambda pair: pair[1].predicted_ns))


def _notes(replay: Replay, asked: Change, scenarios: Mapping[Change, Scenario]) -> Iterator[str]:
    scope = replay.scope
    if asked.no_data_loading and not replay.has_host_time(Cause.DATA_LOADING):
        yield "the trace shows no data loading"
    if asked.no_communication and not _communicates(replay):
        yield "the trace has no communication"
    for change, scenario in scenarios.items():
        if replay.is_too_good(change, scenario.predicted_ns):
            yield (
                f'"{scenario.change}" is below the {format_ns(replay.compute_ns)} of recorded compute: '
                "it needs streams to overlap at full speed, which is unlikely"
            )
    if replay.held_back_ns:
        yield (
            f"for {format_ns(replay.held_back_ns)} the runtime holds the host back until the device "
            "catches up. The replay takes that for work, so a faster device gains more than is shown"
        )
    yield from path_doubts(scope, replay.model.recorded_path(replay.windows))


def find_match(trace: Trace, pattern: str, python_frames: bool) -> Match:
    roles = trace.role[matching_rows(trace, pattern, python_frames)]
    if not roles.size and matching_rows(trace, pattern, python_frames=True).size:
        raise UsageError(
            f"{pattern!r} matches only Python frames. To change those, add --python-frames."
        )
    return Match(
        pattern=pattern,
        work_count=int((roles == Role.WORK).sum()),
        host_slice_count=int((roles <= Role.RUNTIME).sum()),
    )


def require_match(match: Match) -> None:
    if not match.work_count + match.host_slice_count:
        raise UsageError(
            f"{match.pattern!r} matches no kernel or op. `tracegraph kernels` and `ops` list them."
        )


def asked_change(
    speedup: Mapping[str, float] | Iterable[tuple[str, float]],
    remove: str | Iterable[str],
    python_frames: bool,
    **switches: Any,
) -> Change:
    """From the arguments of `what_if`."""
    given = speedup.items() if isinstance(speedup, Mapping) else speedup
    speedups = [parse_speedup(f"{pattern}={factor}") for pattern, factor in given]
    speedups += [
        (pattern, math.inf) for pattern in ([remove] if isinstance(remove, str) else remove)
    ]
    return Change(
        speedups=tuple(speedups), python_frames=python_frames and bool(speedups), **switches
    )


def predict(trace: Trace, selection: Selection | None, change: Change) -> WhatIf:
    """A pattern that matches nothing changes nothing."""
    matches = tuple(
        find_match(trace, pattern, change.python_frames) for pattern, _ in change.speedups
    )
    replay, asked = Replay(Scope.of(trace, selection)), change != Change()
    by_change = {change: _scenario(replay, change)} if asked else _standard_scenarios(replay)
    scenarios = tuple(by_change.values())
    return WhatIf(
        recorded_ns=median(replay.recorded_walls_ns),
        recorded_mean_ns=int(replay.recorded_walls_ns.mean()),
        predicted_ns=scenarios[0].predicted_ns if asked else None,
        bottleneck=scenarios[0].bottleneck if asked else None,
        iteration_count=replay.scope.iteration_count,
        synchronisation=synchronisation(replay.model),
        matches=matches,
        scenarios=scenarios,
        notes=tuple(_notes(replay, change, by_change)),
    )


def what_if(
    trace: Trace,
    selection: Selection | None = None,
    *,
    speedup: Mapping[str, float] | Iterable[tuple[str, float]] = (),
    remove: str | Iterable[str] = (),
    no_host_overhead: bool = False,
    no_data_loading: bool = False,
    no_communication: bool = False,
    no_host_syncs: bool = False,
    python_frames: bool = False,
) -> WhatIf:
    """Predict the step time under the given changes together, or else under each standard one."""
    change = asked_change(
        speedup,
        remove,
        python_frames,
        no_host_overhead=no_host_overhead,
        no_data_loading=no_data_loading,
        no_communication=no_communication,
        no_host_syncs=no_host_syncs,
    )
    result = predict(trace, selection, change)
    for match in result.matches:
        require_match(match)
    return result
