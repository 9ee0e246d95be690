"""What a report calls its input files, so that it does not say where they lay."""

import contextlib
import os
import re
from collections import Counter
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from tracegraph.cli.report.homes import without_homes
from tracegraph.core.base.text import distinct_texts
from tracegraph.parsers.io.globs import is_pattern
from tracegraph.parsers.run.results import Results

_MORE_OF_A_PATH = re.compile(r"[\w/\\-]|\.\w")
_FIRST_FOLDER = re.compile(r"[/\\]*[^/\\]*")


def _parts(path: Path) -> tuple[str, ...]:
    """Its folders and name below the root, or from "~" on."""
    homeless = Path(without_homes(str(path)))
    return homeless.parts[1:] if homeless.anchor else homeless.parts


def _named_count(path: Path, inputs: set[Path]) -> int:
    """How many of its last parts the user named: by a directory, an archive or a glob."""
    named = [p for p in (path, *path.parents) if p.name and (p in inputs or is_pattern(p.name))]
    return len(path.parts) - len(named[-1].parts) + 1 if named else 1


def _short_names(paths: list[Path]) -> list[str]:
    """A path below the working folder starts there. Another keeps the end that tells it apart."""
    working, inputs = Path(os.sep), set(paths)
    with contextlib.suppress(FileNotFoundError):  # it may have been deleted
        working = Path.cwd()
    base, parts = _parts(working), [_parts(path) for path in paths]
    counts = [
        len(own) - len(base)
        if base and path.is_relative_to(working) and own[: len(base)] == base
        else min(_named_count(path, inputs), len(own))
        for path, own in zip(paths, parts, strict=True)
    ]
    while True:
        names = [os.sep.join(own[len(own) - n :]) for own, n in zip(parts, counts, strict=True)]
        uses = Counter(names)
        alike = [i for i, name in enumerate(names) if uses[name] > 1 and counts[i] < len(parts[i])]
        if not alike:
            return distinct_texts([name or os.curdir for name in names], "#")
        for at in alike:
            counts[at] += 1


def _in_quotes(path: str) -> str:
    """The path, escaped for the single quotes of a printed command."""
    return path.replace("'", "'\"'\"'")


class InputNames:
    """Short, distinct names for the paths that were given, and for the files found in them."""

    def __init__(self, paths: Iterable[str]) -> None:
        absolute = {path: Path(os.path.abspath(os.path.expanduser(path))) for path in paths}
        files = list(dict.fromkeys(absolute.values()))
        short = dict(zip(files, _short_names(files), strict=True))
        self._files: dict[str, str] = {}
        # For what a message mentions in or beside an input, such as a capture.
        self._folders: dict[str, str] = {}
        for given, file in absolute.items():
            name = short[file]
            for spelling in (given, os.path.expanduser(given), os.path.normpath(given), str(file)):
                if os.path.normpath(spelling) != name:
                    self._add(spelling, name)
                    self._add(_in_quotes(spelling), _in_quotes(name))
        self._lengths = sorted({*map(len, self._files), *map(len, self._folders)}, reverse=True)
        # Thousands of ranks would make a pattern of whole paths slow.
        starts = {start[0] for path in self._files if (start := _FIRST_FOLDER.match(path))}
        self._start = re.compile(rf"(?<![\w./\\~-])(?={'|'.join(map(re.escape, starts))})")

    @classmethod
    def of(cls, results: Results[Any], *given: str | None) -> "InputNames":
        """For the files of `results`, and the paths on the command line."""
        read = [entry.path for entry in results.entries]
        failed = [path for path, _ in results.failed]
        return cls([*read, *failed, *filter(None, given)])

    def _add(self, path: str, name: str) -> None:
        self._files[path] = name
        self._folders[os.path.join(path, "")] = os.path.join(name, "")
        if (parent := os.path.dirname(path.rstrip(os.sep))).strip(os.sep):
            beside = os.path.join(os.path.dirname(name), "")
            self._folders.setdefault(os.path.join(parent, ""), beside)

    def _known_path(self, text: str, start: int) -> tuple[str, str] | None:
        """The longest known path that stands at `start`, and its name."""
        for length in self._lengths:
            path = text[start : start + length]
            end = start + len(path)
            if path in self._files and not _MORE_OF_A_PATH.match(text, end):
                return path, self._files[path]
            if path in self._folders:
                rest = text[end:].partition(" ")[0]
                # Without its beginning, a home further down could not be recognised.
                is_above_home = without_homes(path + rest) != without_homes(path) + rest
                return None if is_above_home else (path, self._folders[path])
        return None

    def shortened(self, text: str) -> str:
        """`text` with the inputs' names in place of their paths."""
        pieces, done = [], 0
        for match in self._start.finditer(text) if self._files else ():
            if match.start() >= done and (known := self._known_path(text, match.start())):
                path, name = known
                pieces += [text[done : match.start()], name]
                done = match.start() + len(path)
        return "".join([*pieces, text[done:]])
