"""Write out what this process has buffered, without running what the program runs on exit."""

from __future__ import annotations

import contextlib
import gc
import io
import os
import signal
import stat
import sys
import threading
import time
from collections.abc import Collection
from typing import Any, NoReturn

# Text first: it is flushed into the others. Methods are taken from these classes and not from the
# objects, since the program's subclass may save or upload when it is flushed or closed.
_BUFFERED: tuple[Any, ...] = (io.TextIOWrapper, io.BufferedWriter, io.BufferedRandom)
# These cannot be read unless they were closed.
_COMPRESSED = {"zipfile": "ZipFile", "gzip": "GzipFile", "bz2": "BZ2File", "lzma": "LZMAFile"}
_ENTRY_POINTS = frozenset(["write", "writestr", "open", "flush", "tell", "close", "closed"])


def wait_to_be_killed() -> NoReturn:
    """Meanwhile a launcher may pass SIGTERM on, if another machine's record has stopped first."""
    if threading.get_ident() == threading.main_thread().ident:
        for number in (signal.SIGTERM, signal.SIGINT, signal.SIGHUP):
            signal.signal(number, signal.SIG_IGN)
    while True:
        time.sleep(60)


def flush_all(inherited: Collection[int]) -> None:
    """The process cannot go on afterwards.

    `inherited` has the descriptors that it got by a fork. Their buffers are copies of the
    parent's, and would be written twice.
    """
    for descriptor in inherited:
        if _is_regular_file(descriptor):
            os.dup2(os.open(os.devnull, os.O_WRONLY), descriptor)
    classes = tuple(
        getattr(sys.modules[module], name)
        for module, name in _COMPRESSED.items()
        if hasattr(sys.modules.get(module), name)
    )
    buffered, compressed = _find_streams(classes)
    buffered = [pair for pair in buffered if _descriptor(pair[1]) not in inherited]
    # A pipe can block for good, and so can a log handler, so files come before either.
    files = [pair for pair in buffered if _is_regular_file(_descriptor(pair[1]))]
    _flush(files)
    _flush_log_handlers()
    for _, stream in compressed:
        with contextlib.suppress(Exception):
            _block_other_threads(stream)
    if compressed:
        time.sleep(0.05)  # for a write that another thread has begun
    _flush(files)
    for owner, stream in compressed:
        with contextlib.suppress(Exception):
            owner.close(stream)
    _flush(files)
    with contextlib.suppress(Exception):
        import ctypes

        ctypes.CDLL(None).fflush(None)  # C's stdio
    _flush(buffered)


def _find_streams(compressed: tuple[Any, ...]) -> tuple[list[Any], list[Any]]:
    """The buffered and the compressed streams, each as a pair of standard class and object."""
    gc.disable()  # a collection would run the program's __del__ methods
    gc.unfreeze()
    objects = gc.get_objects()
    # By type, since isinstance would ask each of the program's proxy objects for its __class__.
    classes = _BUFFERED + compressed
    kinds = {id(type(thing)): type(thing) for thing in objects}
    wanted = {key for key, kind in kinds.items() if issubclass(kind, classes)}
    streams = [thing for thing in objects if id(type(thing)) in wanted]
    pairs = [(owner, s) for owner in classes for s in streams if issubclass(type(s), owner)]
    return [p for p in pairs if p[0] in _BUFFERED], [p for p in pairs if p[0] in compressed]


def _descriptor(stream: Any) -> int:
    try:
        return int(stream.fileno())
    except Exception:
        return -1


def _is_regular_file(descriptor: int) -> bool:
    try:
        return stat.S_ISREG(os.fstat(descriptor).st_mode)
    except OSError:
        return False


def _flush(streams: list[Any]) -> None:
    for owner, stream in streams:
        with contextlib.suppress(Exception):
            owner.flush(stream)


def _flush_log_handlers() -> None:
    """Newest first, as logging does at exit: a MemoryHandler is made after its target."""
    for reference in getattr(sys.modules.get("logging"), "_handlerList", [])[::-1]:
        with contextlib.suppress(Exception):
            reference().flush()


def _block_other_threads(stream: Any) -> None:
    """A thread that wrote to the closed stream would get an error, and run its `finally` blocks."""
    base: Any = type(stream)
    this_thread = threading.get_ident()

    def get_attribute(self: Any, name: str) -> Any:
        if name in _ENTRY_POINTS and threading.get_ident() != this_thread:
            wait_to_be_killed()
        return base.__getattribute__(self, name)

    members = {"__getattribute__": get_attribute, "__slots__": ()}
    stream.__class__ = type(base)(base.__name__, (base,), members)
