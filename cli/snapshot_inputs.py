"""Whether a command's inputs are memory snapshots. Every run asks, so this imports little."""

import contextlib
import os
import re
from collections.abc import Sequence
from pathlib import Path

from tracegraph.cli import pipeline, streams
from tracegraph.core.base.errors import ReadError
from tracegraph.parsers.io import sniff
from tracegraph.parsers.io.archives import archive_kind
from tracegraph.parsers.io.discovery import Discovery, discover
from tracegraph.parsers.io.pipes import peekable
from tracegraph.parsers.io.sources import STDIN, Source
from tracegraph.parsers.producers.registry import holds_trace


def _head(source: Source) -> bytes:
    try:
        return source.head(sniff.HEAD_BYTES)
    except ReadError:
        return b""  # the reader of traces will report it


def _is_trace(source: Source) -> bool:
    try:
        return holds_trace(_head(source), source.name)
    except ReadError:
        return False


def _may_be_a_snapshot(head: bytes, name: str) -> bool:
    """A job that dies while writing one leaves it empty or cut."""
    is_cut = len(head) < 32 and name.endswith((".pickle", ".pkl"))
    return is_cut or re.match(sniff.SNAPSHOT_START, head) is not None


def snapshots_in(found: Discovery, paths: Sequence[str], *targets: Path | None) -> Discovery | None:
    """The snapshots behind `paths`, unless there is a trace among them. `found` are their traces.

    A pipe in `found` is replaced by one that keeps what was looked at.
    """
    if any(why == sniff.SNAPSHOT for _, why in found.skipped):
        if any(map(_is_trace, found.sources)):
            return None
        snapshots = discover(paths, _may_be_a_snapshot)
        snapshots.sources = [
            source
            for source in snapshots.sources
            if not (source.discovered and sniff.TRACE_NAME.search(source.name))
        ]
        for target in targets:
            streams.check_target(target, (source.file for source in snapshots.sources))
        return snapshots
    for index, source in enumerate(found.sources):
        with contextlib.suppress(ReadError):
            found.sources[index] = source = peekable(source)
        if source.discovered or not re.match(sniff.PICKLE_START, _head(source)):
            return None
    return found if found.sources else None


def snapshots_at(paths: Sequence[str], *targets: Path | None) -> Discovery | None:
    """For the commands that compare. They read pipes and archives in their own way."""
    for path in paths:
        if path == STDIN or (os.path.exists(path) and not os.path.isdir(path)):
            source = Source.of_file(path)
            if source.size_bytes is None or archive_kind(_head(source)):
                return None
    return snapshots_in(pipeline.find(paths, *targets), paths, *targets)
