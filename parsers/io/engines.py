"""What an inference server writes beside its workers' traces."""

import os
import re
from collections import defaultdict
from dataclasses import replace

from tracegraph.core.base.errors import NotATraceError
from tracegraph.parsers.io.sources import Source

CAPTURE_FOLDERS = ("capture_traces", "graph_capture_profile")
FRONT_END = "it is the trace of vLLM's API server, which is no rank."
CAPTURE = "it is a capture of graphs. Give it with --capture."
_FRONT_END = re.compile(r"\.async_llm\.")
# SGLang can write one rank's prefill and decode steps to a file each.
_PHASE = re.compile(r"-(EXTEND|DECODE)(?=\.trace\.json)")


def _is_a_worker(source: Source) -> bool:
    is_capture = os.path.basename(os.path.dirname(source.path)) in CAPTURE_FOLDERS
    return not (is_capture or _FRONT_END.search(source.name))


def is_in_phases(source: Source) -> bool:
    return bool(source.rest and _PHASE.search(source.name))


def workers_only(sources: list[Source]) -> tuple[list[Source], list[tuple[str, NotATraceError]]]:
    """One source for each rank, and the other files with why they are left out.

    Without a worker's trace among them, they all stay.
    """
    has_workers = any(map(_is_a_worker, sources))
    by_rank: dict[object, list[Source]] = defaultdict(list)
    skipped = []
    for index, source in enumerate(sources):
        if _is_a_worker(source) or not has_workers:
            rank = _PHASE.sub("", source.path) if _PHASE.search(source.name) else index
            by_rank[rank].append(source)
        elif _FRONT_END.search(source.name):
            skipped.append((source.path, NotATraceError(FRONT_END)))
        elif source.member or not source.discovered:
            skipped.append((source.path, NotATraceError(CAPTURE)))
    kept = [
        replace(first, rest=tuple(rest)) if rest else first for first, *rest in by_rank.values()
    ]
    return kept, skipped


def captures_beside(source: Source) -> list[str]:
    if source.member or source.size_bytes is None:
        return []
    folders = (os.path.join(os.path.dirname(source.path), name) for name in CAPTURE_FOLDERS)
    return [folder for folder in folders if os.path.isdir(folder)]
