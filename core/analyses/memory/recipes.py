"""How to make a tensor again: the ops to run, and what must be there for them."""

from bisect import bisect_left
from collections import Counter, defaultdict
from typing import NamedTuple

import numpy as np

from tracegraph.core.analyses.memory.graph import TensorGraph

# A longer chain is most of a forward pass for one tensor, and never worth its time.
MAX_OPS = 24


class Step(NamedTuple):
    """One op that is run again."""

    node: int
    reads: tuple[int, ...]
    makes: tuple[int, ...]
    scratch_bytes: int  # the most that it holds while it runs, its outputs included


class Recipe(NamedTuple):
    steps: tuple[Step, ...]
    sources: frozenset[int]  # read where they are. The steps make everything else.
    cost_ns: int
    extra_bytes: int  # the most that it holds beyond what it is meant to make


class Recipes:
    def __init__(self, graph: TensorGraph) -> None:
        uses, tensors, nodes = graph.uses, graph.tensors, graph.nodes
        self._size, self._died = tensors.size.tolist(), tensors.died.tolist()
        self._producer, self._replayable = tensors.producer.tolist(), nodes.replayable.tolist()
        self._begin, self._cost = nodes.begin.tolist(), nodes.cost_ns.tolist()
        self._born = tensors.born.tolist()
        self._scratch = _scratch_bytes(graph)
        self._reads: dict[int, list[int]] = defaultdict(list)
        self._writers: dict[int, list[int]] = defaultdict(list)
        known = (uses.node >= 0) & (uses.recorded | uses.writes)
        columns = (column[known].tolist() for column in (uses.tensor, uses.node, uses.writes))
        for tensor, node, writes in zip(*columns, strict=True):
            if writes:
                self._writers[tensor].append(node)
            if self._producer[tensor] != node:
                self._reads[node].append(tensor)

    def _written(self, tensor: int, first: int, last: int) -> list[int]:
        """The nodes that write a tensor and begin from point `first` to before `last`."""
        writers, key = self._writers.get(tensor, []), self._begin.__getitem__
        return writers[bisect_left(writers, first, key=key) : bisect_left(writers, last, key=key)]

    def find(self, targets: tuple[int, ...], leave: int, need: int) -> Recipe | None:
        """Remake at point `need` what the tensors held at point `leave`. None if that cannot be."""
        made, sources, chosen = set(targets), set[int](), set[int]()
        waiting = [node for target in targets for node in self._written(target, 0, leave)]
        while waiting:
            node = waiting.pop()
            if node in chosen:
                continue
            chosen.add(node)
            if not self._replayable[node] or len(chosen) > MAX_OPS:
                return None
            for source in self._reads[node]:
                if self._producer[source] > node or self._born[source] > leave:
                    return None  # the records contradict each other
                if source in targets:
                    continue
                if self._died[source] > need:
                    # Overwritten since, as weights are by the optimiser, or by this very op.
                    if self._written(source, self._begin[node], need):
                        return None
                    sources.add(source)
                elif self._producer[source] < 0:
                    return None
                else:
                    made.add(source)
                    waiting += self._written(source, 0, self._begin[node])
        if any(self._producer[each] not in chosen for each in made):
            return None
        steps = tuple(
            Step(
                node,
                tuple(self._reads[node]),
                tuple(sorted(each for each in made if self._producer[each] == node)),
                self._scratch[node],
            )
            for node in sorted(chosen)
        )
        cost_ns = sum(self._cost[node] for node in chosen)
        return Recipe(steps, frozenset(sources), cost_ns, self._extra_bytes(targets, steps, made))

    def _extra_bytes(
        self, targets: tuple[int, ...], steps: tuple[Step, ...], made: set[int]
    ) -> int:
        readers = Counter(each for step in steps for each in step.reads if each in made)
        held = most = 0
        for step in steps:
            outputs = sum(self._size[each] for each in step.makes)
            most = max(most, held + max(step.scratch_bytes, outputs))
            held += outputs
            for each in step.reads:
                readers[each] -= 1
                if each not in targets and readers[each] == 0:
                    held -= self._size[each]
        return max(most - sum(int(self._size[target]) for target in targets), 0)


def _scratch_bytes(graph: TensorGraph) -> list[int]:
    """For each node, the most that its own allocations come to at once."""
    tensors, count = graph.tensors, len(graph.nodes.row)
    own = np.flatnonzero(tensors.producer[: tensors.tracked_count] >= 0)
    node = np.tile(tensors.producer[own], 2)
    change = np.concatenate([tensors.size[own], -tensors.size[own]])
    order = np.lexsort((np.concatenate([tensors.born[own], tensors.died[own]]), node))
    # Each node's changes sum to 0, so one running sum serves them all.
    most = np.zeros(count, np.int64)
    np.maximum.at(most, node[order], np.cumsum(change[order]))
    return most.tolist()
