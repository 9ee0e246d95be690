"""List the files behind paths, directories, globs and archives."""

import glob
import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field, replace
from pathlib import Path

from tracegraph.core.base.errors import NotATraceError, ReadError
from tracegraph.core.base.text import natural_key
from tracegraph.parsers.io import archives, companions, globs, sniff
from tracegraph.parsers.io.sources import STDIN, Source, read_error

# Files that describe a trace near them, by the name of that trace.
SIDE_FILES = {
    r"trace_view\.json.*|ascend_pytorch_profiler.*\.db.*": r"profiler_info(_\d+)?\.json",
    r"step_trace\.db.*": r"(info\.json|dev_start\.log|host_start\.log|start_info)(\.\d+)?",
}
_ANY_SIDE_FILE = re.compile("|".join(SIDE_FILES.values()) + r"|profiler_metadata\.json")
_SLICE = re.compile(r"(?<=msprof_slice_)\d+(?=_)")


@dataclass
class Listing:
    """The files that one path leads to."""

    path: str
    files: list[Source] = field(default_factory=list)
    failed: list[tuple[str, str]] = field(default_factory=list)  # path and reason


def listings(paths: Iterable[str]) -> Iterator[Listing]:
    """A listing for each path, and for each match of a glob."""
    for given in dict.fromkeys(paths):
        literal = given == STDIN or os.path.lexists(given) or not globs.is_pattern(given)
        matches = [given] if literal else sorted(globs.matches(given), key=natural_key)
        if not matches:
            yield Listing(given, failed=[(given, "no file matches this pattern.")])
        for listing in map(Listing, matches):
            try:
                listing.files = _files(listing)
            except ReadError as error:
                listing.failed.append((listing.path, str(error)))
            yield listing


def is_named_like_a_trace(name: str) -> bool:
    return bool(sniff.TRACE_NAME.search(name)) or companions.is_csv_of_a_set(name)


def one_for_each_recording(sources: Iterable[Source]) -> list[Source]:
    # The same file reached twice, as by a directory and a glob, is one trace.
    unique: dict[object, Source] = {}
    for source in sources:
        unique.setdefault((os.path.realpath(source.file), source.member), source)
    return companions.grouped(_join_slices(list(unique.values())))


def _files(listing: Listing) -> list[Source]:
    """The files at a path, each with its side files, which are not listed themselves."""
    if listing.path != STDIN and os.path.isdir(listing.path):
        files = list(_walk(listing.path, listing))
    else:
        # A path may lead into an archive, as those that we print for its members do.
        around = (os.fspath(each) for each in Path(listing.path).parents if os.path.isfile(each))
        source = Source.of_file(next(around, listing.path))
        kind = archives.archive_kind(source.head(512)) if source.size_bytes else None
        if kind is None:
            return [_with_side_files(Source.of_file(listing.path), None)]
        files = _members(source, kind, listing)
    side_files = defaultdict(list)  # by folder
    for file in files:
        if _ANY_SIDE_FILE.fullmatch(file.name):
            side_files[os.path.dirname(file.path)].append(file)
    return [
        _with_side_files(file, side_files if file.member else None)
        for file in files
        if not _ANY_SIDE_FILE.fullmatch(file.name)
        and (not file.member or Path(file.path).is_relative_to(listing.path))
    ]


def _walk(directory: str, listing: Listing) -> Iterator[Source]:
    def failed(error: OSError) -> None:
        listing.failed.append((error.filename, str(read_error(error))))

    seen = set()
    for root, folders, names in os.walk(directory, onerror=failed, followlinks=True):
        seen.add(os.path.realpath(root))
        folders[:] = sorted(
            (f for f in folders if f[0] != "." and os.path.realpath(f"{root}/{f}") not in seen),
            key=natural_key,
        )
        for name in sorted(names, key=natural_key):
            path = os.path.join(root, name)
            if name.startswith("."):
                continue
            if os.path.isfile(path):
                yield Source.of_file(path, discovered=True)
            elif sniff.TRACE_NAME.search(name):
                listing.failed.append((path, "it is a broken link, or not a regular file."))


def _members(archive: Source, kind: str, listing: Listing) -> list[Source]:
    sources = []
    try:
        for member in archives.members(archive.file, kind):
            name = os.path.normpath(member.name).lstrip("/")
            if name.endswith("data.pkl"):
                raise NotATraceError(sniff.PICKLE)
            if not re.search(r"(^|/)(\.[^./]|__MACOSX/)", name):
                path = f"{archive.path}/{name}"
                sources.append(Source(path, archive.file, member.size_bytes, member, True))
    except ReadError as error:
        if not sources or isinstance(error, NotATraceError):
            raise
        listing.failed.append((archive.path, str(error)))
    return sources


def _with_side_files(source: Source, in_archive: dict[str, list[Source]] | None) -> Source:
    """Side files lie beside the trace or one level up."""
    pattern = next((s for t, s in SIDE_FILES.items() if re.fullmatch(t, source.name)), None)
    if pattern is None:
        return source
    sides: list[Source] = []
    for place in (source.folder, os.path.dirname(source.folder)):
        if in_archive is None:
            paths = sorted(glob.glob(os.path.join(glob.escape(place), "*")))
            near = [Source.of_file(path) for path in paths if os.path.isfile(path)]
        else:
            near = in_archive.get(place, [])
        sides += [file for file in near if re.fullmatch(pattern, file.name)]
    return replace(source, side_files=tuple(sides))


def _join_slices(sources: list[Source]) -> list[Source]:
    """msprof stores a large trace as msprof_slice_0_TIME.json, msprof_slice_1_TIME.json..."""
    together: dict[object, list[Source]] = defaultdict(list)
    for index, source in enumerate(sources):
        sliced = _SLICE.search(source.name)
        together[os.path.dirname(source.path) if sliced else index].append(source)
    joined = []
    for parts in together.values():
        # Each export of the same recording adds a set of slices, numbered from 0 again.
        parts.sort(key=lambda part: (_SLICE.sub("", part.name), natural_key(part.name)))
        sets: list[list[Source]] = []
        for part in parts:
            number = _SLICE.findall(part.name)
            if not sets or any(_SLICE.findall(other.name) == number for other in sets[-1]):
                sets.append([])
            sets[-1].append(part)
        joined += [replace(first, rest=tuple(rest)) for first, *rest in sets]
    return joined
