"""Read the captures of a trace's graphs, from --capture or from the folders beside the trace."""

import re
from collections.abc import Callable, Sequence
from dataclasses import replace

from tracegraph.core.base.errors import NotATraceError, ReadError, UsageError
from tracegraph.core.derived.captures import with_captures
from tracegraph.core.model.args import ArgRequest
from tracegraph.core.model.diagnostics import Diagnostics
from tracegraph.core.model.trace import Trace
from tracegraph.parsers.io.options import ReadOptions
from tracegraph.parsers.io.sources import Source
from tracegraph.parsers.run.inputs import find_inputs

_ARGS = ArgRequest.of(("shapes", "nccl", "kernel"))
_RANK = re.compile(r"(?:rank_?|-TP-)(\d{1,7})(?!\d)")

Reader = Callable[[Source, ReadOptions], list[Trace]]


def _of_rank(sources: list[Source], rank: int | None) -> list[Source]:
    """Ranks capture the same graphs, and vLLM records only one's. So the lowest stands in."""
    ranks = [int(match[1]) if (match := _RANK.search(s.name)) else None for s in sources]
    chosen = rank if rank in ranks else min((r for r in ranks if r is not None), default=None)
    return [s for s, its in zip(sources, ranks, strict=True) if its in (None, chosen)]


def joined_with_captures(
    trace: Trace, paths: Sequence[str], options: ReadOptions, read: Reader
) -> Trace:
    """A capture that the user named must be readable. One that merely lies there need not be."""
    inputs = find_inputs(paths, workers_only=False)
    captures, failed = [], inputs.failed
    for source in _of_rank(inputs.sources, trace.rank):
        try:
            captures += read(source, replace(options, args=options.args | _ARGS))
        except ReadError as error:
            if not (source.discovered and isinstance(error, NotATraceError)):
                failed.append((source.path, str(error)))
    if failed and options.capture:
        raise UsageError("--capture {}: {}".format(*failed[0]))
    failed += [(c.path, w.message) for c in captures for w in c.warnings if w.code == "truncated"]
    warnings = Diagnostics(trace.warnings)
    for path, reason in failed:
        warnings.add("damaged_capture", detail=f"{path}: {reason}")
    return with_captures(trace.updated(warnings=warnings.warnings()), captures, options.capture)
