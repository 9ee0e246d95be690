"""Expand a glob. The standard library's `**` follows a loop of links without end."""

import glob
import os
import re
from collections import deque
from collections.abc import Iterator

_SEPARATOR = re.escape(os.sep + (os.altsep or ""))
_ANY_FOLDERS = re.compile(rf"(?<![^{_SEPARATOR}])\*\*(?:[{_SEPARATOR}]+|\Z)")


def is_pattern(text: str) -> bool:
    return re.search(r"[*?\[]", text) is not None


def matches(pattern: str) -> list[str]:
    """As `glob.glob(pattern, recursive=True)`, but `**` enters each real folder only once."""
    stars = _ANY_FOLDERS.search(pattern)
    if stars is None:
        return glob.glob(pattern)
    before, after = pattern[: stars.start()], pattern[stars.end() :]
    tops = glob.glob(before) if before else [""]
    folders = list(_folders(tops))
    if after:
        paths = [p for folder in folders for p in matches(os.path.join(glob.escape(folder), after))]
    elif stars[0] == "**":
        inside = (glob.glob(os.path.join(glob.escape(folder), "*")) for folder in folders)
        paths = [*tops, *(path for some in inside for path in some)]
    else:
        paths = [os.path.join(folder, "") for folder in folders]
    return [path for path in dict.fromkeys(paths) if path]


def _folders(tops: list[str]) -> Iterator[str]:
    """These and all below them. Links come last, so a folder has its own path if it can."""
    seen, waiting = set(), deque(tops)
    while waiting:
        folder = waiting.popleft()
        if (real := os.path.realpath(folder)) in seen:
            continue
        seen.add(real)
        yield folder
        for path in sorted(glob.glob(os.path.join(glob.escape(folder), "*", ""))):
            path = os.path.dirname(path)
            (waiting.append if os.path.islink(path) else waiting.appendleft)(path)
