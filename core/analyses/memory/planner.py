"""Choose evictions greedily until the allocated bytes stay under a limit."""

from bisect import bisect_left, bisect_right
from collections import defaultdict
from collections.abc import Iterable
from functools import cached_property

import numpy as np

from tracegraph.core.analyses.memory.evictions import Eviction, Stretch, UnusedStretch
from tracegraph.core.analyses.memory.link import Link, transfer_ns
from tracegraph.core.analyses.memory.places import Places
from tracegraph.core.analyses.memory.recipes import Recipe, Recipes
from tracegraph.core.base.arrays import sum_by
from tracegraph.core.base.levels import Levels

# How many evicted tensors one recomputation may bring back early, as its sources and theirs.
MAX_PULLED = 16
MAX_PASSES = 16
# An unreachable limit is searched towards in this many halvings.
SEARCH_ROUNDS = 6


class PlanDraft:
    """A plan in the making, with the bytes that it leaves at each point."""

    def __init__(self, stretch: Stretch, clock: list[int], target: int, bandwidth: int) -> None:
        self.target, self._clock, self._bandwidth = target, clock, bandwidth
        self.level = Levels(stretch.level)
        self.evictions: dict[int, Eviction] = {}
        self._users: dict[int, set[int]] = defaultdict(set)  # who is recomputed from a tensor
        self._extras: dict[int, dict[int, int]] = defaultdict(dict)  # point: tensor: bytes

    @property
    def chosen(self) -> list[Eviction]:
        return [each for tensor, each in self.evictions.items() if tensor == each.gap.tensor]

    @property
    def peak(self) -> int:
        return self.level.highest(0, len(self.level))

    def _is_over(self, first: int, stop: int) -> bool:
        return self.level.exceeds(first, stop, self.target)

    def _set_extra(self, point: int, tensor: int, size: int) -> None:
        """Recomputations at one point run in turn, so only the largest temporaries count."""
        extras = self._extras[point]
        before = max(extras.values(), default=0)
        extras[tensor] = size
        if change := max(extras.values()) - before:
            self.level.add(point, point + 1, change)

    def _put(self, gap: UnusedStretch, new: Eviction | None) -> None:
        """Add, move or remove a gap's eviction."""
        old = self.evictions.get(gap.tensor)
        if old is not None and new is not None:
            low, high = sorted((old.back, new.back))
            self.level.add(low, high, gap.size if new.back < old.back else -gap.size)
        elif changed := old or new:
            self.level.add(changed.gone, changed.back, gap.size if old else -gap.size)
        if old is not None and old.recipe is not None:
            self._set_extra(old.back, gap.tensor, 0)
            for source in old.recipe.sources:
                self._users[source].discard(gap.tensor)
        if new is None:
            for tensor in gap.tensors:
                del self.evictions[tensor]
            return
        self.evictions.update(dict.fromkeys(gap.tensors, new))
        if new.recipe is not None:
            self._set_extra(new.back, gap.tensor, new.recipe.extra_bytes)
            for source in new.recipe.sources:
                self._users[source].add(gap.tensor)

    def _due(self, gap: UnusedStretch) -> int:
        """When a tensor must be back: for its next access, or for a recomputation from it."""
        backs = (self.evictions[u].back for t in gap.tensors for u in self._users.get(t, ()))
        return min([gap.need, *(back for back in backs if back >= gap.leave)])

    def _open(self, gaps: Iterable[UnusedStretch]) -> Iterable[tuple[UnusedStretch, int]]:
        """The gaps that could still help, each with its due point."""
        for gap in gaps:
            is_free = self.evictions.keys().isdisjoint(gap.tensors)
            if is_free and self._is_over(gap.leave, due := self._due(gap)):
                yield gap, due

    def swap_hidden(self, gaps: list[UnusedStretch]) -> None:
        """Swap the tensors with the most time to spare, as long as no copy delays an op."""
        clock, out, back_in = self._clock, Link(), Link()

        def free_ns(gap: UnusedStretch) -> int:
            return clock[gap.need] - clock[gap.leave] - 2 * transfer_ns(gap.size, self._bandwidth)

        for gap, due in self._open(
            sorted((gap for gap in gaps if free_ns(gap) > 0), key=free_ns, reverse=True)
        ):
            length = transfer_ns(gap.size, self._bandwidth)
            sent = out.earliest(clock[gap.leave], length)
            fetched = back_in.latest(clock[due], length)
            gone, back = bisect_left(clock, sent + length), bisect_right(clock, fetched) - 1
            if self._is_over(gone, back):
                out.book(sent, length)
                back_in.book(fetched, length)
                send = gap.leave if sent == clock[gap.leave] else bisect_right(clock, sent) - 1
                self._put(gap, Eviction(gap, gone, back, None, send, length, sent, fetched))

    def swap_stalling(self, gaps: list[UnusedStretch]) -> None:
        """Swap although ops then wait: out by the first point over the limit, in after the last."""
        clock = self._clock
        for gap in sorted(gaps, key=lambda gap: clock[gap.leave] - clock[gap.need]):
            old = self.evictions.get(gap.tensor)
            if old is not None and old.recipe is not None:
                continue
            due = self._due(gap)
            if not self._is_over(gap.leave, due):
                continue
            # A swap that was hidden is widened, where it leaves too late or returns too early.
            over = gap.leave + np.flatnonzero(self.level.between(gap.leave, due) > self.target)
            gone, back = int(over[0]), int(over[-1]) + 1
            if old is not None:
                gone, back = min(gone, old.gone), max(back, old.back)
                self._put(gap, None)
            length = transfer_ns(gap.size, self._bandwidth)
            times = clock[gap.leave], clock[due]
            self._put(gap, Eviction(gap, gone, back, None, gap.leave, length, *times))

    def recompute(self, ranked: list[tuple[UnusedStretch, Recipe]]) -> None:
        """One that would itself pass the limit is tried again once others have made room."""
        recipes, waiting = dict(ranked), [g for g, _ in ranked]
        for _ in range(MAX_PASSES):
            before = len(self.evictions)
            waiting = [
                gap
                for gap, due in self._open(waiting)
                if not self._try(Eviction(gap, gap.leave, due, recipes[gap]))
            ]
            if len(self.evictions) == before:
                return

    def _pulled(self, new: Eviction) -> list[Eviction] | None:
        """The evicted sources that must come back with `new`. None if one of them cannot."""
        pulled, waiting = dict[int, Eviction](), [new]
        while waiting:
            recipe = waiting.pop().recipe
            for source in recipe.sources if recipe else ():
                old = self.evictions.get(source)
                if old is None or old.gap.tensor in pulled:
                    continue
                if old.recipe is None:
                    if old.gap.leave <= new.back < old.gap.need:
                        return None
                elif old.gone <= new.back < old.back:
                    if old.gone == new.back or len(pulled) == MAX_PULLED:
                        return None
                    pulled[old.gap.tensor] = old
                    waiting.append(old)
        return list(pulled.values())

    def _try(self, new: Eviction) -> bool:
        pulled, extra = self._pulled(new), new.recipe.extra_bytes if new.recipe else 0
        if pulled is None:
            return False
        if not pulled:
            spike = extra - max(self._extras[new.back].values(), default=0)
            if spike > 0 and self.level[new.back] + spike > self.target:
                return False
            self._put(new.gap, new)
            return True
        if self.level[new.back] + sum(old.gap.size for old in pulled) > self.target:
            return False
        self._put(new.gap, new)
        for old in pulled:
            self._put(old.gap, old._replace(back=new.back))
        if not self._is_over(new.back, max(old.back for old in pulled)):
            return True
        for old in pulled:
            self._put(old.gap, old)
        self._put(new.gap, None)
        return False

    def prune(self, ceiling: int) -> None:
        """Drop what later choices made needless, the last and so the worst choice first."""
        for eviction in reversed(self.chosen):
            if self.level.highest(eviction.gone, eviction.back) + eviction.gap.size <= ceiling:
                self._put(eviction.gap, None)


def _bundle(gaps: list[UnusedStretch]) -> UnusedStretch:
    return gaps[0]._replace(
        size=sum(gap.size for gap in gaps),
        leave=max(gap.leave for gap in gaps),
        need=min(gap.need for gap in gaps),
        siblings=tuple(gap.tensor for gap in gaps[1:]),
    )


class Planner:
    def __init__(self, stretch: Stretch, strategy: str, bandwidth: int, allow_stalls: bool) -> None:
        self._stretch, self._bandwidth, self._allow_stalls = stretch, bandwidth, allow_stalls
        self._swaps, self._recomputes = strategy != "recompute", strategy != "swap"
        self._clock: list[int] = stretch.clock_ns.tolist()
        self.places = Places(stretch)

    @cached_property
    def ranked(self) -> list[tuple[UnusedStretch, Recipe]]:
        """What can be recomputed, the most bytes saved per second of recomputation first.

        A tensor that passes from one block of the model to the next comes last: it is where one
        checkpoint would end and the next begin.
        """
        if not (self._recomputes and self._stretch.graph.edges):
            return []
        recipes = Recipes(self._stretch.graph)
        options = [
            (gap, recipe)
            for gap in self._stretch.gaps
            if gap.is_read and (recipe := recipes.find(gap.tensors, gap.leave, gap.need))
        ]
        # What the same ops make is also offered as one bundle, for the cost of one run.
        siblings = defaultdict(list)
        for gap, recipe in options:
            siblings[tuple(step.node for step in recipe.steps)].append(gap)
        for gap in (_bundle(gaps) for gaps in siblings.values() if len(gaps) > 1):
            if gap.leave < gap.need and (both := recipes.find(gap.tensors, gap.leave, gap.need)):
                options.append((gap, both))
        return sorted(options, key=lambda p: (self.places.straddles(*p), p[1].cost_ns / p[0].size))

    def _bound(self) -> int:
        """The peak that would be left if every eviction were free and instant."""
        level = self._stretch.level
        gaps = self._stretch.gaps if self._swaps else [g for g, _ in self.ranked if not g.siblings]
        spans = [(gap.size, gap.leave, gap.need) for gap in gaps]
        size, leave, need = np.array(spans, np.int64).reshape(-1, 3).T
        away = np.cumsum(sum_by(leave, size, len(level)) - sum_by(need, size, len(level)))
        return int((level - away).max())

    def _in_order(self, target: int, swap_first: bool) -> PlanDraft:
        draft = PlanDraft(self._stretch, self._clock, target, self._bandwidth)
        if self._swaps and swap_first and draft.peak > target:
            draft.swap_hidden(self._stretch.gaps)
        if draft.peak > target:
            draft.recompute(self.ranked)
        if self._swaps and not swap_first and draft.peak > target:
            draft.swap_hidden(self._stretch.gaps)
        if self._swaps and self._allow_stalls and draft.peak > target:
            draft.swap_stalling(self._stretch.gaps)
        return draft

    def draft(self, target: int) -> PlanDraft:
        draft = self._in_order(target, swap_first=True)
        # Nothing is recomputed from a swapped tensor, so the other order can get further.
        if draft.peak > target and self._swaps and self.ranked:
            return min(draft, self._in_order(target, swap_first=False), key=lambda each: each.peak)
        return draft

    def plan(self, limit: int) -> list[Eviction]:
        """Evictions that meet the limit or, failing that, give the lowest peak that was found."""
        low = max(limit, self._bound())
        best = self.draft(low)
        # Aiming too low refuses recomputations whose temporaries pass the target, so aim higher.
        high = best.peak
        for _ in range(SEARCH_ROUNDS if self.ranked else 0):
            if best.peak <= low:
                break
            draft = self.draft(target := (low + high) // 2)
            best = min(best, draft, key=lambda each: each.peak)
            low, high = (low if draft.peak <= target else target), best.peak
        best.prune(max(limit, best.peak))
        return best.chosen
