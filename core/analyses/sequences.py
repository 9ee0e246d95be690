"""Runs of consecutive kernels that repeat: candidates for fusion."""

import re
from dataclasses import dataclass

import numpy as np

from tracegraph.core.base.arrays import Ints, run_starts
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.roles import Kind

MAX_LENGTH = 6
MAX_CANDIDATES = 2000


@dataclass(frozen=True, kw_only=True)
class Sequence:
    kernels: tuple[str, ...]
    count: int
    total_ns: int  # the kernels' own time
    gap_ns: int  # between the kernels of the runs


def _candidates(name: Ints, stretch: Ints) -> list[Ints]:
    """Each repeated run, as a matrix with the positions of one occurrence a row."""
    repeats = []
    at: Ints = np.arange(len(name))
    gram: Ints = name.astype(np.int64)
    for length in range(2, MAX_LENGTH + 1):
        last = np.minimum(at + length - 1, len(name) - 1)
        fits = (at + length <= len(name)) & (stretch[last] == stretch[at])
        at, gram = at[fits], gram[fits] * (int(name.max(initial=0)) + 1) + name[last[fits]]
        order = np.argsort(gram, kind="stable")
        opens = run_starts(gram[order])
        at, gram, first = at[order], np.cumsum(opens) - 1, np.flatnonzero(opens)
        counts = np.diff(first, append=len(at))
        for i in np.argsort(-counts, kind="stable")[:MAX_CANDIDATES].tolist():
            if counts[i] > 1:
                repeats.append((_apart(at[first[i] : first[i] + counts[i]], length), length))
    repeats.sort(key=lambda run: (-len(run[0]), -run[1], run[0][0]))
    return [starts[:, None] + np.arange(length) for starts, length in repeats[:MAX_CANDIDATES]]


def _apart(starts: Ints, length: int) -> Ints:
    """Occurrences that do not overlap each other, taken from the left."""
    if (np.diff(starts) >= length).all():
        return starts
    kept = [-length]
    for start in starts.tolist():
        if start >= kept[-1] + length:
            kept.append(start)
    return np.array(kept[1:])


def frequent_sequences(
    trace: Trace, work: Ints, pattern: re.Pattern[str] | None
) -> tuple[Sequence, ...]:
    """The most frequent runs first. No kernel is counted in two of them."""
    # A run ends at another stream, and at a copy or collective, which cannot be fused.
    fusable = trace.kind[work] == Kind.COMPUTE
    stretch = np.cumsum(run_starts(trace.lane_id[work]) | ~fusable)[fusable]
    rows = work[fusable]
    wanted = np.ones(len(rows), bool) if pattern is None else trace.named(pattern, rows)
    taken = np.zeros(len(rows), bool)
    sequences = []
    for positions in _candidates(trace.name_id[rows], stretch):
        free = positions[~taken[positions].any(axis=1)]
        # A run that has mostly gone to a more frequent one is only a leftover of it.
        if len(free) < max(2, len(positions) / 2) or not wanted[free[0]].any():
            continue
        taken[free] = True
        runs = rows[free]
        gaps = np.maximum(trace.start_ns[runs[:, 1:]] - trace.end_ns[runs[:, :-1]], 0)
        names = tuple(trace.name(row) for row in runs[0].tolist())
        sequences.append(
            Sequence(
                kernels=names,
                count=len(runs),
                total_ns=int(trace.duration_ns[runs].sum()),
                gap_ns=int(gaps.sum()),
            )
        )
    return tuple(sorted(sequences, key=lambda run: (-run.count, -run.total_ns)))
