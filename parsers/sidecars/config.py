"""The gate's settings, from `tracegraph.toml` or `[tool.tracegraph]` in `pyproject.toml`."""

import difflib
import re
import tomllib
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from tracegraph.core.base.errors import ReadError, UsageError, unknown_choice
from tracegraph.parsers.io.sources import Source, errors_of

KEYS = {
    "baseline": str,
    "max-regression": str,
    "budgets": list,
    "rules": list,
    "fail-inconclusive": bool,
    "allow-damaged": bool,
    "allow-mismatch": bool,
    "allow-missing-ranks": bool,
    "step-marker": str,
    "communication": list,
    "not-communication": list,
}
# Other tools have rules and baselines too, but not these.
_ONLY_OURS = ("budgets", "max-regression", "fail-inconclusive", "step-marker")
OWN_TABLE = "tool.tracegraph"
# A name this like one of ours, by difflib's measure, is a typo: one or two letters differ.
NEAR_RATIO = 0.85
_EXAMPLES = {str: "a string in quotes", list: "a list of strings", bool: "true or false"}


@dataclass(frozen=True, kw_only=True)
class Config:
    path: str | None = None
    baseline: str | None = None
    max_regression: str | None = None
    budgets: tuple[str, ...] = ()
    rules: tuple[str, ...] = ()
    fail_inconclusive: bool = False
    allow_damaged: bool = False
    allow_mismatch: bool = False
    allow_missing_ranks: bool = False
    step_marker: str | None = None
    communication: tuple[str, ...] = ()
    not_communication: tuple[str, ...] = ()
    files: tuple[str, ...] = ()  # all that a setting came from
    warnings: tuple[str, ...] = ()  # about settings that are misplaced or overridden


def _parsed(path: Path) -> dict[str, Any]:
    try:
        return tomllib.loads(Source.of_file(str(path)).text())
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        raise ReadError(f"this is not valid TOML: {error}") from None


def _own_table(data: dict[str, Any]) -> Any:
    tool = data.get("tool")
    return tool.get("tracegraph") if isinstance(tool, dict) else None


def _settings(table: Any) -> dict[str, Any]:
    """The values of a table, by the fields of `Config` that they set."""
    if not isinstance(table, dict):
        raise UsageError("it has no [tool.tracegraph] table")
    values: dict[str, Any] = {}
    for written, value in table.items():
        key, name = written.replace("_", "-"), written.replace("-", "_")
        if key not in KEYS:
            raise unknown_choice("key", written, KEYS)
        items = value if isinstance(value, list) else []
        if type(value) is not KEYS[key] or not all(isinstance(item, str) for item in items):
            raise UsageError(f"{written} should be {_EXAMPLES[KEYS[key]]}, not {value!r}")
        if name in values:
            raise UsageError(f"{key} is given twice")
        values[name] = tuple(value) if isinstance(value, list) else value
    return values


def _is_ours(key: str) -> bool:
    """Also if it is misspelt, as "budget" is."""
    return bool(difflib.get_close_matches(key.replace("_", "-"), KEYS, 1, NEAR_RATIO))


def _tables(data: dict[str, Any], above: str = "") -> Iterator[tuple[str, dict[str, Any]]]:
    """All tables but tracegraph's own, at any depth, each with its dotted name."""
    for key, value in data.items():
        name = above + (f'"{key}"' if "." in key else key)
        for table in value if isinstance(value, list) else [value]:
            if isinstance(table, dict) and name != OWN_TABLE:
                yield name, table
                yield from _tables(table, f"{name}.")


def _is_misplaced(name: str, table: dict[str, Any]) -> bool:
    """Whether a table is meant for tracegraph, as [tracegraph] and [tools.tracegraph] are."""
    words = re.split(r'[."_]', name.lower())
    is_named_for_us = difflib.get_close_matches("tracegraph", words, 1, NEAR_RATIO)
    has_only_our_keys = _own_keys(table) and all(map(_is_ours, table))
    return bool(has_only_our_keys or (is_named_for_us and any(map(_is_ours, table))))


def _own_keys(table: dict[str, Any]) -> list[str]:
    return [key for key in table if key.replace("_", "-") in _ONLY_OURS]


class _Place(NamedTuple):
    """Settings that stand together in a file."""

    path: Path
    name: str
    values: dict[str, Any]
    is_misplaced: bool = False


def _places(path: Path, data: dict[str, Any], warnings: list[str]) -> Iterator[_Place]:
    """The most binding first."""
    table, is_shared = _own_table(data), path.name == "pyproject.toml"
    misplaced = [(name, each) for name, each in _tables(data) if _is_misplaced(name, each)]
    holders = {key for key in data if any(name.strip('"').startswith(key) for name, _ in misplaced)}
    for name, each in _tables(data):
        strays = [name] if name in _ONLY_OURS else [f"{key} in [{name}]" for key in _own_keys(each)]
        if not _is_misplaced(name, each):
            warnings += [f"{path}: {key} is ignored. Set it in [{OWN_TABLE}]." for key in strays]
    top_level = {key: value for key, value in data.items() if key not in holders}
    if table is not None:
        yield _Place(path, f"[{OWN_TABLE}]", _settings(table))
    if table is not None or is_shared:
        # Such a file may hold other tools' keys and tables too.
        others = [k for k, v in top_level.items() if not (_is_ours(k) or isinstance(v, dict))]
        if table is not None:
            warnings += [
                f"{path}: the top-level {key} is no setting, and is ignored" for key in others
            ]
        top_level = {k: v for k, v in top_level.items() if _is_ours(k) and not isinstance(v, dict)}
    if top_level:
        yield _Place(path, "the top level", _settings(top_level), is_shared and table is None)
    for name, values in misplaced:
        yield _Place(path, f"[{name}]", _settings(values), is_misplaced=True)


def _merged(places: Sequence[_Place], warnings: list[str]) -> dict[str, Any]:
    """Lists are joined, and otherwise the first place to set a key wins.

    A misplaced setting applies too: a gate without it would pass what the user meant it to stop.
    """
    values: dict[str, Any] = {}
    setters: dict[str, _Place] = {}
    for place in sorted(places, key=lambda place: place.is_misplaced):
        if place.is_misplaced:
            warnings.append(
                f"{place.path}: the settings in {place.name} apply, but are misplaced. "
                f"Move them to [{OWN_TABLE}]."
            )
        for name, setting in place.values.items():
            setting = str(place.path.parent / setting) if name == "baseline" else setting
            if isinstance(setting, tuple):
                values[name] = tuple(dict.fromkeys((*setting, *values.get(name, ()))))
            elif values.setdefault(name, setting) != setting:
                warnings.append(
                    f"{place.path}: {name.replace('_', '-')} in {place.name} is ignored: "
                    f"{setters[name].name} sets it too"
                )
            setters.setdefault(name, place)
    return values


def _candidates() -> list[Path]:
    """From the working directory up to the root of its repository."""
    paths = []
    for depth, folder in enumerate([Path.cwd(), *Path.cwd().parents]):
        paths += [Path(*[".."] * depth, name) for name in ("tracegraph.toml", "pyproject.toml")]
        if (folder / ".git").exists():
            break
    return [path for path in paths if path.is_file()]


def _shadowed(path: Path) -> list[str]:
    """A warning if settings lie beside a tracegraph.toml, where they are not read."""
    beside = path.with_name("pyproject.toml")
    try:
        if beside != path and beside.is_file() and _own_table(_parsed(beside)):
            return [f"{beside}: its [tool.tracegraph] is ignored, since {path} comes first"]
    except ReadError:
        pass  # a broken pyproject.toml is no concern of a gate that does not use it
    return []


def load_config(chosen: Path | None) -> Config:
    """The chosen file's settings, else the nearest ones, else none."""
    warnings: list[str] = []
    places: list[_Place] = []
    own = None
    for path in [chosen] if chosen else _candidates():
        with errors_of(path):
            data = _parsed(path)
            places += _places(path, data, warnings)
        if path.name != "pyproject.toml" or _own_table(data) is not None:
            own = str(path)
            warnings += [] if chosen else _shadowed(path)
            break
    files = tuple(dict.fromkeys(filter(None, [own, *(str(place.path) for place in places)])))
    if chosen and not files:
        raise UsageError(f"{chosen}: it has no [{OWN_TABLE}] table")
    values = _merged(places, warnings)
    return Config(path=next(iter(files), None), files=files, warnings=tuple(warnings), **values)
