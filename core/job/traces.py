"""The traces that a question is asked of. Each is reduced where it is read, and only that travels."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Sequence
from typing import Generic, NamedTuple, TypeVar

from tracegraph.core.base.errors import UsageError
from tracegraph.core.model.trace import Trace

R = TypeVar("R")
J = TypeVar("J")


class Answer(NamedTuple, Generic[R, J]):
    traces: Sequence[R]  # in rank order
    job: J | None  # None unless they are one


class Traces(ABC):
    are_one_job = False  # whatever their ranks are

    @abstractmethod
    def map(self, function: Callable[[Trace, bool], R]) -> list[R]:
        """Each trace's result, in rank order. `function` is told whether it may be one of a job.

        It may run in another process, so it must be picklable.
        """

    @abstractmethod
    def arguments(self) -> Sequence[str]:
        """The words that name these traces on a command line, once they have been read."""

    def form_a_job(self, ranks: Iterable[int | None]) -> bool:
        return self.are_one_job or len(set(ranks) - {None}) > 1


class Loaded(Traces):
    """Traces as the Python API takes them. Of a generator's, one at a time is held."""

    def __init__(self, traces: Trace | Iterable[Trace], are_one_job: bool = True) -> None:
        self._traces = [traces] if isinstance(traces, Trace) else traces
        self.are_one_job = are_one_job
        self._origins: list[tuple[int | None, str, bool]] = []

    def map(self, function: Callable[[Trace, bool], R]) -> list[R]:
        results = [
            ((trace.rank, trace.path, trace.shares_its_file), function(trace, self.are_one_job))
            for trace in self._traces
        ]
        if not results:
            raise UsageError("no trace was given")
        results.sort(key=lambda pair: (pair[0][0] is None, pair[0][0]))
        self._origins = [origin for origin, _ in results]
        return [result for _, result in results]

    def arguments(self) -> Sequence[str]:
        ranks, paths, share_a_file = zip(*self._origins, strict=True)
        words = list(dict.fromkeys(path or "TRACE" for path in paths))
        if any(share_a_file) and None not in ranks:
            words += ["--rank", ",".join(map(str, dict.fromkeys(ranks)))]
        return words
