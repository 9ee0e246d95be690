"""Which of a job's ranks are there."""

from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator
from itertools import count


def run_numbers(ranks: Iterable[int | None]) -> list[int]:
    """Traces that share a rank are its runs, or profiling cycles, 0, 1, 2..."""
    counters: dict[int | None, Iterator[int]] = defaultdict(count)
    return [next(counters[rank]) for rank in ranks]


def missing_ranks(recorded: Iterable[int | None], world_size: int | None) -> tuple[int, ...]:
    return tuple(sorted(set(range(min(world_size or 0, 1 << 20))).difference(recorded)))


def ranges_text(numbers: Iterable[int], most: int = 8) -> str:
    """Sorted numbers as "0-3, 7, 9-12"."""
    runs: list[list[int]] = []
    for number in numbers:
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    texts = [str(low) if low == high else f"{low}-{high}" for low, high in runs]
    return ", ".join([*texts[:most], "..."] if len(texts) > most else texts)


def ranks_text(ranks: Collection[int]) -> str:
    return f"rank{'' if len(ranks) == 1 else 's'} {ranges_text(sorted(ranks))}"
