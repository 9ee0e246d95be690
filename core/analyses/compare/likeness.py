"""Whether two sides measure the same thing, and what it takes to make them do so."""

from dataclasses import replace

from tracegraph.core.analyses.compare.baseline import Baseline, Run
from tracegraph.core.analyses.compare.kinds import format_1_kind
from tracegraph.core.analyses.compare.samples import OWN_MARKERS
from tracegraph.core.semantics.accelerators import OR
from tracegraph.core.semantics.markers import is_inference_step

# Format 1 kept only so many of a run's last iterations: for its metrics, and for its tables.
FORMAT_1_SAMPLES, FORMAT_1_NAMED_SAMPLES = 1000, 32
RECORD_AGAIN = "Record the baseline again with `tracegraph baseline`"


def _steps_text(side: Baseline) -> str:
    if side.step_marker is not None and side.step_source != OWN_MARKERS:
        return f"--step-marker {side.step_marker!r}"
    return repr(side.step_names[0]) if side.step_names else "the trace's own markers"


def _has_same_markers(base: Baseline, new: Baseline) -> bool:
    """Two patterns can choose the same slices, and two traces can have other markers of their own."""
    are_own = all(s.step_marker is None or s.step_source == OWN_MARKERS for s in (base, new))
    if not are_own:
        return base.step_marker == new.step_marker
    if all(run.step_kinds for side in (base, new) for run in side.runs):
        return True  # a server's steps, whose names hold their batches
    names = set(base.step_names), set(new.step_names)
    return not all(names) or not names[0].isdisjoint(names[1])


def with_same_steps(base: Baseline, new: Baseline) -> tuple[Baseline, Baseline]:
    """Traces are measured as a baseline was, and without steps where only one side's are inferred."""
    if min(base.step_rules, new.step_rules) == 1 or base.has_iterations != new.has_iterations:
        marked = base.as_marked or base, new.as_marked or new
        if step_mismatch(*marked) is None or step_mismatch(base, new) is not None:
            return marked
    return base, new


def step_mismatch(base: Baseline, new: Baseline) -> str | None:
    """Why a sample is not the same stretch of the program on both sides."""
    if base.has_iterations != new.has_iterations:
        units = ("iterations" if side.has_iterations else "the whole trace" for side in (base, new))
        return f"different unit of comparison: {' against '.join(units)}"
    if not _has_same_markers(base, new):
        return f"different step marker: {_steps_text(base)} against {_steps_text(new)}"
    return None


def mismatches(base: Baseline, new: Baseline) -> tuple[str, ...]:
    """The ways in which two sides are not the same job on the same hardware."""

    def ranks(side: Baseline) -> str:
        counts = sorted({max(len(run.ranks), 1) for run in side.runs})
        return " or ".join(map(str, counts))

    facts: dict[str, tuple[object, ...]] = {
        "accelerator": (base.accelerator, new.accelerator),
        "world size": (base.world_size or 1, new.world_size or 1),
        "number of devices": (
            base.device_count or new.device_count,
            new.device_count or base.device_count,
        ),
        "number of ranks given": (ranks(base), ranks(new)),
    }
    if base.accelerator_type == new.accelerator_type and None in (
        base.accelerator_model,
        new.accelerator_model,
    ):
        facts["accelerator"] = tuple(
            side.accelerator_model or "an unknown model" for side in (base, new)
        )
    # A device without a name can be one of several models.
    models = [set((side.accelerator_model or "").split(OR)) - {""} for side in (base, new)]
    if not models[0].isdisjoint(models[1]):
        del facts["accelerator"]
    found = [f"different {what}: {a} against {b}" for what, (a, b) in facts.items() if a != b]
    return tuple(filter(None, [*found, step_mismatch(base, new)]))


def kernel_kinds(side: Baseline) -> dict[str, str]:
    """Each kernel's kind as it was recorded. Format 1 has only names and patterns to tell by."""
    kinds: dict[str, str] = {}
    for run in side.runs:
        table = run.tables["kernel"]
        for name in table.names:
            if name not in kinds:
                recorded = table.labels.get(name, {}).get("kind")
                kinds[name] = recorded or format_1_kind(name, side.communication).name.lower()
    return kinds


def reclassified(base: Baseline, new: Baseline) -> str | None:
    """Names a kernel that is of one kind on one side and of another on the other, if there is one."""
    patterns = [list(map(set, side.kind_patterns)) for side in (base, new)]
    if min(base.version, new.version) == 1 and patterns[0] == patterns[1]:
        return None
    before, after = kernel_kinds(base), kernel_kinds(new)
    for name, kind in before.items():
        if after.get(name, kind) != kind:
            return f"different kind of the kernel {name!r}: {kind} against {after[name]}"
    return None


def _as_format_1(run: Run) -> Run:
    return replace(
        run,
        iterations=run.iterations and run.iterations[-FORMAT_1_SAMPLES:],
        peak_bytes=None,
        metrics={name: values[-FORMAT_1_SAMPLES:] for name, values in run.metrics.items()},
        tables={key: table.last(FORMAT_1_NAMED_SAMPLES) for key, table in run.tables.items()},
    )


def lacks_early_names(side: Baseline) -> bool:
    """Whether its kernels, ops and spans are known for only the last of its iterations."""
    return any(table.size < run.size for run in side.runs for table in run.tables.values())


def like_with_like(base: Baseline, new: Baseline) -> tuple[Baseline, Baseline]:
    """Where format 1 left iterations out of one side, the same are left out of the other."""

    def matched(side: Baseline, other: Baseline) -> Baseline:
        if other.version > 1:
            return side
        if lacks_early_names(other):
            return replace(side, runs=tuple(map(_as_format_1, side.runs)))
        return replace(side, runs=tuple(replace(run, peak_bytes=None) for run in side.runs))

    return matched(base, new), matched(new, base)


def format_note(*sides: Baseline) -> list[str]:
    notes = []
    names = (name for side in sides for name in side.step_names if side.step_rules == 1)
    if any(map(is_inference_step, names)):
        notes.append(
            "the baseline does not know its steps' phases, so prefill and decode are judged "
            f"together. {RECORD_AGAIN} to compare like with like"
        )
    if not any(map(lacks_early_names, sides)):
        return notes
    return [
        *notes,
        f"a baseline of format 1 has kernels, ops and spans for only the last "
        f"{FORMAT_1_NAMED_SAMPLES} iterations, so only those are compared. {RECORD_AGAIN} to cover all",
    ]
