"""Parsed traces on disk, keyed by content and reader. The cache can be deleted at any time."""

import contextlib
import hashlib
import json
import os
import sys
import time
from dataclasses import asdict, dataclass, fields
from functools import cache
from pathlib import Path
from typing import Any

import numpy as np

import tracegraph.core
import tracegraph.parsers
from tracegraph.core.base.arrays import read_only
from tracegraph.core.base.units import parse_size
from tracegraph.core.model.args import ArgColumn, ArgRequest
from tracegraph.core.model.diagnostics import TraceWarning
from tracegraph.core.model.recording import Lane
from tracegraph.core.model.schema import STORED
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.accelerators import DeviceProperties
from tracegraph.parsers.io.array_files import read_arrays, write_arrays
from tracegraph.parsers.io.extension import extension_file
from tracegraph.parsers.io.files import atomic_file

DEFAULT_MAX_BYTES = 5 << 30
SUFFIX = ".tgcache"
# A temporary file this old belongs to a process that was killed.
_ABANDONED_SECONDS = 3600
_ARRAYS = (*(column.name for column in STORED), "flow_source", "flow_target", "flow_category_id")
# Computed columns that reading a file needs anyway, and that load faster than they compute.
_LINKS = ("parent", "launch")
# Listing a large cache costs more than writing a small entry. So a process lists it again only
# after it has written this share of the limit, and a full cache is emptied by twice that.
_LISTING_SHARE = 0.05
# For each directory and limit, the bytes that this process may write before it lists again.
_room_bytes: dict[tuple[Path, int], int] = {}


@dataclass(frozen=True)
class CacheInfo:
    directory: str
    entry_count: int
    size_bytes: int
    max_bytes: int


@dataclass(frozen=True)
class ParsedFile:
    traces: list[Trace]
    unpacked_bytes: int
    depends_on_split: bool = False  # then it is stored under a key for its `Split`


def directory() -> Path:
    if chosen := os.environ.get("TRACEGRAPH_CACHE_DIR"):
        return Path(chosen)
    home = Path(os.path.expanduser("~"))
    if sys.platform == "win32":
        return Path(os.environ.get("LOCALAPPDATA") or home) / "tracegraph" / "Cache"
    if sys.platform == "darwin":
        return home / "Library" / "Caches" / "tracegraph"
    return Path(os.environ.get("XDG_CACHE_HOME") or home / ".cache") / "tracegraph"


def max_bytes() -> int:
    text = os.environ.get("TRACEGRAPH_CACHE_SIZE")
    return parse_size(text, "TRACEGRAPH_CACHE_SIZE") if text else DEFAULT_MAX_BYTES


@cache
def reader_version() -> str:
    """A hash of the code that makes a Trace, so that no change to it can meet a stale entry."""
    digest = hashlib.sha256(tracegraph.__version__.encode())
    paths = [
        os.path.join(folder, name)
        for package in (tracegraph.parsers, tracegraph.core)
        for folder, _, names in os.walk(package.__path__[0])
        for name in names
        if name.endswith(".py")
    ]
    for path in filter(None, [*sorted(paths), extension_file()]):
        with open(path, "rb", buffering=0) as file:
            digest.update(file.readall())
    return digest.hexdigest()


def path_of(content_digest: str) -> Path:
    key = hashlib.sha256((reader_version() + content_digest).encode()).hexdigest()
    return directory() / (key[:40] + SUFFIX)


def _pack(trace: Trace, prefix: str, arrays: dict[str, Any]) -> dict[str, Any]:
    arrays |= {prefix + name: getattr(trace, name) for name in _ARRAYS}
    arrays |= {prefix + name: vars(trace)[name] for name in _LINKS if name in vars(trace)}
    header = {f.name: getattr(trace, f.name) for f in fields(trace) if f.name not in _ARRAYS}
    for number, column in enumerate(trace.args.values()):
        arrays[f"{prefix}rows{number}"] = column.rows
        arrays[f"{prefix}data{number}"] = column.data
    return header | {
        "warnings": [asdict(warning) for warning in trace.warnings],
        "args": [(name, column.key, column.table) for name, column in trace.args.items()],
        "loaded_args": (sorted(trace.loaded_args.names), trace.loaded_args.everything),
    }


def _unpack(header: dict[str, Any], prefix: str, arrays: Any) -> Trace:
    names, everything = header["loaded_args"]
    values = {name: arrays[prefix + name] for name in _ARRAYS}
    values |= header | {
        "names": tuple(header["names"]),
        "resumed_ns": tuple(header["resumed_ns"]),
        "categories": tuple(header["categories"]),
        "lanes": tuple(Lane(*lane) for lane in header["lanes"]),
        "device_properties": tuple(DeviceProperties(*p) for p in header["device_properties"]),
        "warnings": tuple(TraceWarning(**warning) for warning in header["warnings"]),
        "loaded_args": ArgRequest(frozenset(names), everything),
        "args": {
            name: ArgColumn(
                key,
                arrays[f"{prefix}rows{number}"],
                arrays[f"{prefix}data{number}"],
                None if table is None else tuple(table),
            )
            for number, (name, key, table) in enumerate(header["args"])
        },
    }
    trace = Trace(**values)
    links = (name for name in _LINKS if prefix + name in arrays)
    vars(trace).update({name: read_only(arrays[prefix + name]) for name in links})
    return trace


def read(path: Path) -> ParsedFile | None:
    try:
        with open(path, "rb") as file:
            arrays = read_arrays(file)
        header = json.loads(arrays["header"].tobytes())
        traces = [_unpack(t, f"{i}.", arrays) for i, t in enumerate(header["traces"])]
        entry = ParsedFile(traces, header["unpacked_bytes"])
    except Exception:  # absent, cut, or failing its checksum: all mean parsing again
        return None
    with contextlib.suppress(OSError):
        os.utime(path)
    return entry


def write(path: Path, entry: ParsedFile) -> None:
    arrays: dict[str, Any] = {}
    traces = [_pack(trace, f"{i}.", arrays) for i, trace in enumerate(entry.traces)]
    limit = max_bytes()
    with contextlib.suppress(OSError, RecursionError):
        header = json.dumps({"traces": traces, "unpacked_bytes": entry.unpacked_bytes})
        arrays["header"] = np.frombuffer(header.encode(), np.uint8)
        if sum(array.nbytes for array in arrays.values()) <= limit:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with atomic_file(path) as file:
                write_arrays(file, arrays)
                size = file.tell()
            room = _room_bytes.get((path.parent, limit), 0) - size
            _room_bytes[path.parent, limit] = room if room > 0 else _evict(limit, str(path))


def narrowed(trace: Trace, request: ArgRequest) -> Trace:
    """The trace as if only `request` had been loaded, so that a hit never changes a result."""
    if trace.loaded_args == request:
        return trace
    args = {name: column for name, column in trace.args.items() if name in request}
    return trace.updated(args=args, loaded_args=request)


def _files() -> list[tuple[float, int, str]]:
    """The time of last use, size and path of each of our files, oldest first."""
    files = []
    with contextlib.suppress(OSError), os.scandir(directory()) as entries:
        for entry in entries:
            if SUFFIX in entry.name:
                with contextlib.suppress(OSError):
                    files.append((entry.stat().st_mtime, entry.stat().st_size, entry.path))
    return sorted(files)


def _evict(limit: int, newest: str) -> int:
    """Delete the entries that were used longest ago. Returns the bytes until the next listing."""
    files = _files()
    total = sum(size for _, size, _ in files)
    goal = limit if total <= limit else limit * (1 - 2 * _LISTING_SHARE)
    for used, size, path in files:
        is_needless = total > goal and (path != newest or total > limit)
        if is_needless if path.endswith(SUFFIX) else used < time.time() - _ABANDONED_SECONDS:
            with contextlib.suppress(OSError):
                os.unlink(path)
            total -= size
    return min(limit - total, int(limit * _LISTING_SHARE))


def info() -> CacheInfo:
    sizes = [size for _, size, path in _files() if path.endswith(SUFFIX)]
    return CacheInfo(str(directory()), len(sizes), sum(sizes), max_bytes())


def clear() -> CacheInfo:
    """Delete every entry, and nothing else in the directory. Returns what there was."""
    before = info()
    for _, _, path in _files():
        Path(path).unlink(missing_ok=True)
    return before
