"""Which ops enclose each name's self time, so that a new op is blamed and not what it calls."""

from collections import defaultdict
from collections.abc import Container, Iterable, Sequence

import numpy as np

from tracegraph.core.base.arrays import Ints, factorize, lookup, sum_by, take
from tracegraph.core.derived.context import op_parent, tree_paths
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.names import stable_name
from tracegraph.core.semantics.roles import Role

# Ops nest a few deep. The limit only bounds the memory that a recursion could take.
MAX_DEPTH = 16

# Mean nanoseconds per iteration, by the ops around the time (outermost first) and its own name.
Callers = dict[tuple[tuple[str, ...], str], float]


class OpPaths:
    """The chains of nested op names in a trace."""

    def __init__(self, trace: Trace) -> None:
        self._trace, self._ops = trace, trace.rows(Role.OP)
        parent = lookup(self._ops, op_parent(trace)[self._ops])
        self._path, nodes = tree_paths(parent, trace.name_id[self._ops].astype(np.int64))
        self._chains: list[tuple[str, ...]] = []
        for above, name in nodes:
            outer = self._chains[above] if above >= 0 else ()
            self._chains.append((*outer, stable_name(trace.names[name]))[:MAX_DEPTH])

    def callers(self, rows: Ints, time_ns: Ints, iteration_count: int) -> Callers:
        """`time_ns` is self time of these host rows, which may repeat."""
        trace = self._trace
        around = np.where(trace.role[rows] == Role.OP, op_parent(trace)[rows], trace.op[rows])
        nested = (around >= 0) & (time_ns > 0)
        path = take(self._path, lookup(self._ops, around[nested]))
        name = trace.name_id[rows[nested]]
        group, first = factorize(path, name)
        totals = sum_by(group, time_ns[nested], len(first)).tolist()
        by_caller: Callers = defaultdict(float)
        for at, total in zip(first.tolist(), totals, strict=True):
            key = self._chains[path[at]], stable_name(trace.names[name[at]])
            by_caller[key] += total / iteration_count
        return dict(by_caller)


def scaled_sum(parts: Iterable[Callers], divisor: int) -> Callers:
    total: Callers = defaultdict(float)
    for part in parts:
        for key, time_ns in part.items():
            total[key] += time_ns / divisor
    return dict(total)


def inside_new_ops(runs: Sequence[Callers], known: Container[str]) -> dict[str, dict[str, float]]:
    """For each name, its time inside each outermost op that is not `known`."""
    by_name: dict[str, dict[str, float]] = defaultdict(lambda: defaultdict(float))
    for (chain, name), time_ns in scaled_sum(runs, len(runs)).items():
        if new_op := next((op for op in chain if op not in known), None):
            by_name[name][new_op] += time_ns
    return by_name
