"""Read one source into traces, through the cache."""

import json
import os
import re
from dataclasses import replace
from functools import reduce

from tracegraph.core.base.errors import ReadError
from tracegraph.core.model.joining import joined
from tracegraph.core.model.meaning import with_communication
from tracegraph.core.model.trace import Trace
from tracegraph.parsers.io import cache, engines
from tracegraph.parsers.io.options import Progress, ReadOptions, Split
from tracegraph.parsers.io.sources import Source

_RANK_IN_NAME = re.compile(
    r"(?i)(?:(?<![a-z])(?:rank|worker)|ascend_pytorch_profiler)[-_.]?(\d{1,7})(?!\d)"
)


def read_source(
    source: Source, options: ReadOptions, progress: Progress | None = None
) -> list[Trace]:
    """The traces in a source: one, unless it is a merged file."""
    if engines.is_in_phases(source):
        parts = (replace(source, rest=()), *source.rest)
        traces = [reduce(joined, (t for p in parts for t in _read_file(p, options, progress)))]
    else:
        traces = _read_file(source, options, progress)
    if paths := options.capture or engines.captures_beside(source):
        from tracegraph.parsers.run.captures import joined_with_captures

        traces = [
            joined_with_captures(trace, paths, options, _read_file)
            if options.capture or (trace.graph_replay >= 0).any()
            else trace
            for trace in traces
        ]
    return traces


def _read_file(
    source: Source, options: ReadOptions, progress: Progress | None = None
) -> list[Trace]:
    if rank_in_name(source.path) is not None:
        # A name is better evidence than the order of the file's processes.
        options = replace(options, split=min(options.split, Split.IF_STATED))
    traces = _cached(source, options, progress)
    return [
        with_communication(
            trace.updated(
                path=source.path, rank=rank_of(source, trace.rank), shares_its_file=len(traces) > 1
            ),
            options.communication,
            options.not_communication,
        )
        for trace in traces
    ]


def _cached(source: Source, options: ReadOptions, progress: Progress | None) -> list[Trace]:
    if not options.cache or not source.size_bytes:
        return _parse(source, options, progress).traces
    stamp = _stamp(source)
    digest, request = source.digest(), options.args
    path, split_path = cache.path_of(digest), cache.path_of(digest + options.split.name)
    entry = cache.read(path) or cache.read(split_path)
    held = entry.traces[0].loaded_args if entry else request
    if not (entry and held.covers(request) and entry.unpacked_bytes <= options.max_unpacked_bytes):
        del entry
        # Keeping what was loaded before lets commands that need different args share an entry.
        entry = _parse(source, replace(options, args=request | held), progress)
        # A file that is still being written no longer has the content that was hashed.
        if stamp == _stamp(source) and not request.everything:
            cache.write(split_path if entry.depends_on_split else path, entry)
    return [cache.narrowed(trace, request) for trace in entry.traces]


def _stamp(source: Source) -> list[tuple[int, int]]:
    try:
        statuses = [os.stat(part.file) for part in (source, *source.rest)]
    except OSError:
        return []
    return [(status.st_size, status.st_mtime_ns) for status in statuses]


def _parse(source: Source, options: ReadOptions, progress: Progress | None) -> cache.ParsedFile:
    # A command that is served from the cache should not pay for importing the parsers.
    from tracegraph.parsers.run.parsing import parse

    return parse(source, options, progress)


def rank_of(source: Source, in_metadata: int | None) -> int | None:
    """From the metadata, else a side file, else the file's name, else its place among hosts."""
    if in_metadata is not None:
        return in_metadata
    stated = set()
    for side in source.side_files:
        try:
            rank = json.loads(side.text())["rank_id"]
        except (ValueError, LookupError, TypeError, ReadError):
            continue
        if type(rank) is int and rank >= 0:
            stated.add(rank)
    rank = stated.pop() if len(stated) == 1 else rank_in_name(source.path)
    return source.host_index if rank is None else rank


def rank_in_name(path: str) -> int | None:
    """`rank3.json`, `worker3.pt.trace.json` or `rank3/trace.json`."""
    folder, name = os.path.split(path)
    match = _RANK_IN_NAME.search(name) or re.match(
        r"(?i)rank[-_]?(\d{1,7})(?!\d)", os.path.basename(folder)
    )
    return int(match[1]) if match else None
