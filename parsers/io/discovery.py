"""Find the traces behind paths, directories, globs and archives."""

import contextlib
import glob
import os
import re
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field, replace

from tracegraph.core.base.errors import NotATraceError, ReadError
from tracegraph.core.base.text import natural_key
from tracegraph.parsers.io import archives, companions, engines, globs, sniff
from tracegraph.parsers.io.sources import STDIN, Source, read_error

# Files that describe a trace near them, by the name of that trace.
SIDE_FILES = {
    r"trace_view\.json.*|ascend_pytorch_profiler.*\.db.*": r"profiler_info(_\d+)?\.json",
    r"step_trace\.db.*": r"(info\.json|dev_start\.log|host_start\.log|start_info)(\.\d+)?",
}
_ANY_SIDE_FILE = re.compile("|".join(SIDE_FILES.values()) + r"|profiler_metadata\.json")
# From a file's first bytes and its name, whether it is a trace.
ContentTest = Callable[[bytes, str], bool]
_SLICE = re.compile(r"(?<=msprof_slice_)\d+(?=_)")


@dataclass
class Discovery:
    sources: list[Source] = field(default_factory=list)
    skipped: list[tuple[str, str]] = field(default_factory=list)  # path and reason
    failed: list[tuple[str, str]] = field(default_factory=list)


def discover(
    paths: Iterable[str], holds_trace: ContentTest, workers_only: bool = True
) -> Discovery:
    """`workers_only` leaves out what an inference server writes beside its ranks' traces."""
    found = Discovery()
    for given in paths:
        literal = given == STDIN or os.path.lexists(given) or not globs.is_pattern(given)
        matches = [given] if literal else sorted(globs.matches(given), key=natural_key)
        if not matches:
            found.failed.append((given, "no file matches this pattern."))
        for path in matches:
            try:
                _expand(path, found, holds_trace)
            except ReadError as error:
                found.failed.append((path, str(error)))
    # The same file reached twice, as by a directory and a glob, is one trace.
    unique: dict[object, Source] = {}
    for source in found.sources:
        unique.setdefault((os.path.realpath(source.file), source.member), source)
    found.sources = companions.grouped(_join_slices(list(unique.values())))
    if workers_only:
        found.sources, others = engines.workers_only(found.sources)
        found.skipped += others
    return found


def _expand(path: str, found: Discovery, holds_trace: ContentTest) -> None:
    before = len(found.sources), len(found.failed)
    if path != STDIN and os.path.isdir(path):
        _choose(list(_walk(path, found)), found, holds_trace)
    else:
        source = Source.of_file(path)
        kind = archives.archive_kind(source.head(512)) if source.size_bytes else None
        if kind is None:
            found.sources.append(_with_side_files(source, None))
            return
        _choose(_members(source, kind, found), found, holds_trace)
    if (len(found.sources), len(found.failed)) == before:
        raise ReadError("it holds no trace. Expected files such as *.pt.trace.json.gz.")


def _walk(directory: str, found: Discovery) -> Iterator[Source]:
    def failed(error: OSError) -> None:
        found.failed.append((error.filename, str(read_error(error))))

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
                found.failed.append((path, "it is a broken link, or not a regular file."))


def _members(archive: Source, kind: str, found: Discovery) -> list[Source]:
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
        found.failed.append((archive.path, str(error)))
    return sources


def _choose(files: list[Source], found: Discovery, holds_trace: ContentTest) -> None:
    """Files named like traces are always tried, so that a broken one is reported."""
    side_files = defaultdict(list)  # by folder
    for file in files:
        if _ANY_SIDE_FILE.fullmatch(file.name):
            side_files[os.path.dirname(file.path)].append(file)
    for file in files:
        if _ANY_SIDE_FILE.fullmatch(file.name):
            continue
        try:
            is_named = sniff.TRACE_NAME.search(file.name) or companions.is_csv_of_a_set(file.name)
            if is_named or _has_trace_content(file, holds_trace):
                found.sources.append(_with_side_files(file, side_files if file.member else None))
        except NotATraceError as error:
            found.skipped.append((file.path, str(error)))


def _has_trace_content(file: Source, holds_trace: ContentTest) -> bool:
    head = b""
    with contextlib.suppress(ReadError):  # its name may still show that it should be read
        head = file.head(sniff.HEAD_BYTES)
    try:
        return holds_trace(head, file.name)
    except NotATraceError:
        raise
    except ReadError:
        return False


def _with_side_files(source: Source, in_archive: dict[str, list[Source]] | None) -> Source:
    """Side files lie beside the trace or one level up."""
    pattern = next((s for t, s in SIDE_FILES.items() if re.fullmatch(t, source.name)), None)
    if pattern is None:
        return source
    folder = os.path.dirname(source.path if source.member else source.file)
    sides: list[Source] = []
    for place in (folder, os.path.dirname(folder)):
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
