"""Whether a command's inputs are memory snapshots. Every run asks, so this imports little."""

import contextlib
import os
import re
from collections.abc import Container, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path

from tracegraph.cli import streams
from tracegraph.core.base.errors import ReadError
from tracegraph.core.semantics.markers import without_numbers
from tracegraph.parsers.io import sniff
from tracegraph.parsers.io.discovery import Discovery, discover
from tracegraph.parsers.io.pipes import peekable
from tracegraph.parsers.io.sources import Source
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


def _should_be_a_snapshot(names: Container[str], head: bytes, name: str) -> bool:
    """A job that dies leaves one empty or cut, and a failed download leaves an error page.

    So a file is tried if it is named as the snapshots are, or as a pickle that it is not.
    """
    is_other_pickle = len(head) >= 32 and re.match(sniff.PICKLE_START, head) is not None
    return (
        re.match(sniff.SNAPSHOT_START, head) is not None
        or without_numbers(name) in names
        or (sniff.PICKLE_NAME.search(name) is not None and not is_other_pickle)
    )


def snapshots_in(found: Discovery, paths: Sequence[str], *targets: Path | None) -> Discovery | None:
    """The snapshots behind `paths`, unless there is a trace among them. `found` are their traces.

    A pipe in `found` is replaced by one that keeps what was looked at.
    """
    if seen := [os.path.basename(path) for path, why in found.skipped if why == sniff.SNAPSHOT]:
        if any(map(_is_trace, found.sources)):
            return None
        snapshots = discover(paths, partial(_should_be_a_snapshot, {*map(without_numbers, seen)}))
        # Each counts as named, so that one which cannot be read is an error and is not skipped.
        snapshots.sources = [
            replace(source, discovered=False)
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
