"""Reduce a trace to per-iteration samples: all that a comparison or a baseline needs of it."""

from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from typing import NamedTuple

import numpy as np

from tracegraph.core.analyses.iterations import step_source
from tracegraph.core.analyses.memory.ledger import highest, host_window
from tracegraph.core.analyses.memory.usage import window_peaks
from tracegraph.core.analyses.ops import op_times, ownerless_labels
from tracegraph.core.analyses.passes import PASSES, pass_times
from tracegraph.core.analyses.spans import SpanTree
from tracegraph.core.analyses.throughput import Workload, throughput
from tracegraph.core.base.arrays import INT_MAX, Ints, factorize, sum_by, take
from tracegraph.core.base.intervals import union_lengths
from tracegraph.core.base.nesting import ancestors, is_outermost
from tracegraph.core.compare import metrics
from tracegraph.core.compare.callers import Callers, OpPaths, scaled_sum
from tracegraph.core.compare.counts import counts, judged_ledgers, sample_of
from tracegraph.core.compare.tables import NameTable
from tracegraph.core.derived.accelerator import infer_accelerator
from tracegraph.core.derived.causes import Cause
from tracegraph.core.derived.idle_totals import IdleTotals
from tracegraph.core.derived.profiler_cost import counted_by
from tracegraph.core.derived.selection import Scope, Selection
from tracegraph.core.derived.split import step_splits
from tracegraph.core.derived.steps import find_steps
from tracegraph.core.model.markers import Source
from tracegraph.core.model.passes import backward_passes
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.kernels import FAMILY_NAMES
from tracegraph.core.semantics.markers import without_numbers
from tracegraph.core.semantics.names import stable_name
from tracegraph.core.semantics.roles import kind_name
from tracegraph.core.semantics.serving import Phase

# What marked the iterations: the trace's own markers, or other slices that a pattern chose.
OWN_MARKERS, CHOSEN_MARKERS = Source.MARKERS.value, Source.STEP_MARKER.value
# The damage of a trace in which nothing took any time.
NO_SLICES = "no_slices"


class StepKind(NamedTuple):
    """A server's steps are alike if they agree in this."""

    phase: str
    size: int | None  # requests in decode, and else tokens
    speculates: bool = False  # whether a decode step computes several tokens for a request
    context: int | None = None  # how many tokens the mean token attends to


class CutStep(NamedTuple):
    """A partial iteration, which is no sample."""

    number: int
    wall_ns: int
    is_expected: bool  # starting and stopping a recording may each cost one


@dataclass(frozen=True, eq=False, kw_only=True)
class Setup:
    """What a rank or a job ran on, and what its iterations are."""

    accelerator_type: str
    accelerator_model: str | None
    world_size: int | None
    devices: tuple[str, ...] = ()
    step_marker: str | None
    model: str | None = None  # as it was selected
    step_source: str | None = None
    step_names: tuple[str, ...] = ()  # of the markers, without their numbers
    counted_by: str | None = None  # what ended a step of `tracegraph record`
    backward_pass_count: int | None = None  # in a sample
    # Whether each sample is just what its marker spans, as under the first step rules. Not stored.
    is_as_marked: bool = True


@dataclass(frozen=True, eq=False, kw_only=True)
class Figures:
    """What was measured, on one rank or over all those of a run."""

    iterations: tuple[int, ...] | None  # None: the whole trace is the one sample
    damage: tuple[str, ...]  # why the figures may be too low
    peak_bytes: int | None = None  # of the whole selection, so also outside the complete iterations
    flops_coverage_pct: int | None = None  # of kernel time, on the rank with the least
    metrics: dict[str, Ints]
    tables: dict[str, NameTable]
    # For "op_host", "op_device" and "host". Not stored.
    callers: dict[str, Callers] = field(default_factory=dict)
    step_kinds: tuple[StepKind, ...] | None = None  # of a server
    waiting_ns: int | None = None  # of a server, in empty turns and waits for requests


@dataclass(frozen=True, eq=False, kw_only=True)
class RankSamples(Setup, Figures):
    rank: int | None
    cut_steps: tuple[CutStep, ...]


class _Sampler:
    def __init__(self, scope: Scope) -> None:
        self.scope, self.trace = scope, scope.trace
        self.size = len(scope.complete)
        self.device_count = max(len(scope.devices), 1)
        self.callers: dict[str, Callers] = {}
        self._paths = OpPaths(self.trace)

    def table(self, names: Sequence[str], name: Ints, sample: Ints, **fields: Ints) -> NameTable:
        stable = list(names)
        for index in np.flatnonzero(np.bincount(name[sample >= 0])).tolist():
            stable[index] = stable_name(names[index])
        return NameTable.summed(self.size, stable, name, sample, fields)

    def per_device(self, values: Ints) -> Ints:
        return values // self.device_count

    def kernels(self) -> NameTable:
        trace, work = self.trace, self.scope.work
        table = self.table(
            trace.names,
            trace.name_id[work],
            sample_of(self.scope, work),
            time=self.per_device(trace.duration_ns[work]),
            count=np.ones_like(work),
        )
        return replace(table, labels=self._kernel_labels())

    def _kernel_labels(self) -> dict[str, dict[str, str]]:
        """Where kernels of one name differ in kind or family, those with the most time decide."""
        trace, work = self.trace, self.scope.work
        group, first = factorize(trace.name_id[work], trace.kind[work], trace.family[work])
        by_time = np.argsort(sum_by(group, trace.duration_ns[work], len(first)), kind="stable")
        labels = {}
        for row in work[first[by_time]].tolist():
            label = {"kind": kind_name(int(trace.kind[row]))}
            if trace.family[row]:
                label["family"] = FAMILY_NAMES[trace.family[row]]
            labels[stable_name(trace.name(row))] = label
        return labels

    def ops(self) -> NameTable:
        trace = self.trace
        loose, loose_group, loose_names = ownerless_labels(trace, self.scope.work)
        times = op_times(self.scope, loose)
        rows, loose_ns = np.append(times.rows, loose), trace.duration_ns[loose]
        fields = {
            "self_host": np.append(times.self_host_ns, np.zeros_like(loose)),
            "host": np.append(times.total_host_ns, np.zeros_like(loose)),
            "self_device": self.per_device(np.append(times.self_device_ns, loose_ns)),
            "device": self.per_device(np.append(times.total_device_ns, loose_ns)),
            "count": np.ones_like(rows),
        }
        sample = sample_of(self.scope, rows)
        sampled = np.flatnonzero(sample[: len(times.rows)] >= 0)
        for kind, key in (("op_host", "self_host"), ("op_device", "self_device")):
            self.callers[kind] = self._paths.callers(rows[sampled], fields[key][sampled], self.size)
        name = np.append(trace.name_id[times.rows], loose_group + len(trace.names))
        return self.table([*trace.names, *loose_names], name, sample, **fields)

    def spans(self) -> NameTable:
        trace, tree = self.trace, SpanTree.of(self.trace)
        sample, count = sample_of(self.scope, tree.rows), len(tree.rows)
        outer = is_outermost(tree.parent, np.arange(count), tree.name)
        device_ns = np.zeros(count, np.int64)
        for device in self.scope.devices:
            position, span = ancestors(tree.parent, tree.owner(device.rows))
            work = device.rows[position]
            device_ns += union_lengths(span, trace.start_ns[work], trace.end_ns[work], count)
        return self.table(
            tree.names,
            tree.name,
            sample,
            host=np.where(outer, trace.duration_ns[tree.rows], 0),
            device=self.per_device(np.where(outer, device_ns, 0)),
            count=np.ones(count, np.int64),
        )

    def stalls(self) -> tuple[NameTable, dict[str, Ints]]:
        """What the host did while it held the step up, by name and (with a device) by cause."""
        devices = self.scope.timed_devices
        totals = [IdleTotals.of(self.scope, device) for device in devices or (None,)]
        opens = self.scope.recorded_windows(self.scope.complete)[0]
        parts = (
            (p.row, p.label, p.cause, (p.end - np.maximum(p.start, opens[at])).clip(0), at)
            for stalls in totals
            for p, at in stalls.by_window()
        )
        row, label, cause, time, sample = map(np.concatenate, zip(*parts, strict=True))
        markers = set(self.trace.name_id[self.scope.steps.spanning_rows].tolist())
        names = [without_numbers(n) if i in markers else n for i, n in enumerate(totals[0].names)]
        table = self.table(names, label, sample, time=time // len(totals))
        # Time inside a data loader or the like goes by that name, not by the innermost slice's.
        named = label == take(self.trace.name_id, row)
        callers = self._paths.callers(row[named], time[named], self.size)
        self.callers["host"] = scaled_sum([callers], len(totals))
        by_cause = sum_by(cause.astype(np.int64) * self.size + sample, time, len(Cause) * self.size)
        causes = zip(
            metrics.IDLE_CAUSES, by_cause.reshape(-1, self.size) // len(totals), strict=True
        )
        return table, dict(causes) if devices else {}

    def times(self) -> dict[str, Ints]:
        scope = self.scope
        start, end = scope.recorded_windows(scope.complete)
        times: dict[str, Ints] = {metrics.WALL: end - start}
        if scope.iteration_count:
            times["iteration.host"] = scope.steps.host_ns[scope.complete]
        if scope.devices:
            splits = step_splits(scope, scope.complete, recorded=True)
            for name in (metrics.BUSY, metrics.COMMUNICATION, *metrics.SPLIT):
                key = f"{name.removeprefix('device.')}_ns"
                totals = [sum(getattr(split, key) for split in each) for each in splits]
                times[name] = self.per_device(np.array(totals))
        return times


def _memory(scope: Scope) -> tuple[dict[str, Ints], int | None]:
    """The peak of each iteration, and of the whole selection."""
    chosen = judged_ledgers(scope)
    if not chosen:
        return {}, None
    by_allocator = window_peaks(scope)
    peaks = np.max([by_allocator[ledger.allocator] for ledger in chosen], axis=0)
    start, end = (np.array([time]) for time in host_window(scope))
    peak = max(highest(one.level, one.before(start), one.before(end))[0] for one in chosen)
    return {metrics.PEAK: peaks.clip(0)}, max(int(peak), 0)


def _passes(scope: Scope) -> dict[str, Ints]:
    if (times := pass_times(scope)) is None:
        return {}
    tables = {part: getattr(times, f"{part}_ns") for part in metrics.PASS_PARTS}
    return {
        metrics.pass_metric(kind, part): table[kind]
        for kind in PASSES
        for part, table in tables.items()
        if table is not None
    }


def _rates(scope: Scope, workload: Workload) -> dict[str, Ints]:
    """What a step does, from which the rates follow: tokens, and its FLOPs' time at the peak."""
    rates, count = throughput(scope, workload), len(scope.complete)
    amounts = {metrics.TOKENS: workload.tokens_per_step}
    if rates and rates.tflops and rates.peak_tflops:
        amounts[metrics.AT_PEAK] = rates.step_ns * rates.tflops / rates.peak_tflops
    return {
        name: np.full(count, min(round(amount), INT_MAX // 2**20))
        for name, amount in amounts.items()
        if amount
    }


def _step_source(scope: Scope) -> str | None:
    if not scope.steps.is_marked:
        return None
    own, markers = find_steps(scope.trace), scope.steps.markers
    if scope.selection.step_marker is None:
        return own.source and own.source.value
    is_own = own.source == Source.MARKERS and np.array_equal(
        markers.row[markers.is_listed], own.row[own.markers.is_listed]
    )
    return OWN_MARKERS if is_own else CHOSEN_MARKERS


def _step_kinds(scope: Scope) -> tuple[StepKind, ...] | None:
    if not scope.is_serving:
        return None
    batches = (scope.steps.batches[at] for at in scope.complete.tolist())
    return tuple(
        StepKind(b.phase.label or "unknown", b.size, b.speculates, b.context) for b in batches
    )


def _is_as_marked(scope: Scope) -> bool:
    steps, markers = scope.steps, scope.steps.markers
    owns_gaps = (markers.owns_until_ns != markers.closes_ns).any() or not markers.spans
    starts_late = (steps.recorded_start_ns != steps.start_ns)[scope.complete].any()
    return bool(markers.is_listed.all() and not (owns_gaps or starts_late))


def _cut_steps(scope: Scope) -> tuple[CutStep, ...]:
    steps = scope.steps
    cut = np.setdiff1d(scope.chosen, scope.complete)
    cut = cut[steps.phase[cut] != Phase.EMPTY]
    wall_ns = steps.end_ns - steps.start_ns
    at_the_ends = (cut[cut < scope.complete[0]], cut[cut > scope.complete[-1]])
    expected = [each[wall_ns[each].argmax()] for each in at_the_ends if each.size]
    return tuple(CutStep(int(steps.index[at]), int(wall_ns[at]), at in expected) for at in cut)


def _waiting_ns(scope: Scope) -> int | None:
    """Between the first sample and the last. None if those are only some of the phases."""
    if not scope.is_serving or scope.selection.phase is not None:
        return None
    steps, between = scope.steps, np.arange(scope.complete[0], scope.complete[-1])
    waits = between[(steps.index[between] < 0) | (steps.phase[between] == Phase.EMPTY)]
    start, end = scope.windows(waits)
    # The time between two recordings of one rank is no wait.
    resumed = np.array(scope.trace.resumed_ns, np.int64)
    is_recorded = np.searchsorted(resumed, start, "right") == np.searchsorted(resumed, end, "right")
    return int((end - start)[is_recorded].sum())


def _step_names(scope: Scope) -> tuple[str, ...]:
    """The markers' names. A whole recording gives its own, to show whether it marks steps."""
    steps = scope.steps
    if scope.selection.whole_recording:
        steps = find_steps(scope.trace)
        if steps.source != Source.MARKERS:
            return ()
    if steps.source in (Source.BACKWARD, Source.LAUNCH_PERIOD):
        return ()
    used = np.unique(scope.trace.name_id[steps.row[steps.markers.is_listed]]).tolist()
    # Numbers first, so that the slower rules run once for each name and not for each iteration.
    names = {without_numbers(scope.trace.names[index]) for index in used}
    return tuple(sorted(set(map(stable_name, names))))


def _backward_pass_count(scope: Scope) -> int | None:
    if source := step_source(scope):
        return source.backward_pass_count
    return len(backward_passes(scope.trace).start_ns) or None


def rank_samples(
    trace: Trace, selection: Selection | None = None, workload: Workload | None = None
) -> RankSamples:
    """Device times are means over the trace's devices."""
    scope = Scope.of(trace, selection)
    sampler, accelerator = _Sampler(scope), infer_accelerator(trace)
    host, causes = sampler.stalls()
    tables = {"kernel": sampler.kernels(), "op": sampler.ops(), "span": sampler.spans()}
    counted, flops_coverage_pct = counts(scope)
    peaks, peak_bytes = _memory(scope)
    damage = [warning.code for warning in trace.warnings if warning.data_lost]
    if not damage and trace.declares_missing_work:
        damage.append("partial_device_timing")
    if not trace.window_ns:
        damage.append(NO_SLICES)
    return RankSamples(
        rank=trace.rank,
        world_size=trace.world_size,
        devices=tuple(device.device for device in scope.devices),
        accelerator_type=accelerator.type,
        accelerator_model=accelerator.model,
        step_marker=scope.selection.step_marker,
        model=None if scope.selection.model is None else str(scope.selection.model),
        step_source=_step_source(scope),
        counted_by=counted_by(scope),
        backward_pass_count=_backward_pass_count(scope),
        step_names=_step_names(scope),
        iterations=tuple(scope.steps.index[scope.complete].tolist())
        if scope.iteration_count
        else None,
        damage=tuple(damage),
        peak_bytes=peak_bytes,
        flops_coverage_pct=flops_coverage_pct,
        metrics=sampler.times()
        | counted
        | peaks
        | causes
        | _passes(scope)
        | _rates(scope, workload or Workload()),
        tables=tables | {"host": host},
        callers=sampler.callers,
        step_kinds=_step_kinds(scope),
        cut_steps=_cut_steps(scope),
        waiting_ns=_waiting_ns(scope),
        is_as_marked=_is_as_marked(scope),
    )
