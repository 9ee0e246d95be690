"""Sorting and escaping text."""

import re
from collections import Counter
from collections.abc import Iterable


def natural_key(text: str) -> list[tuple[int, str]]:
    """Sorts "rank2" before "rank10"."""
    parts = re.split(r"([0-9]+)", text)
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(parts)]


def distinct_texts(texts: Iterable[str], separator: str) -> list[str]:
    """Each repeat gets a number: "a", "a" and "a" become "a", "a_1" and "a_2"."""
    taken: dict[str, None] = {}
    repeats: Counter[str] = Counter()
    for text in texts:
        free = text
        while free in taken:
            repeats[text] += 1
            free = f"{text}{separator}{repeats[text]}"
        taken[free] = None
    return list(taken)


# GitHub Actions obeys "::" after white space at the start of a line, and "##[" anywhere in one.
# Azure Pipelines acts on "##vso" anywhere. Both search with .NET's linguistic comparison, which
# can pass over characters that do not show, such as a zero-width space.
_IGNORED = r"(?:[^\w\s!-~…]|[\u0640\u07fa])*+"
_HASH_COMMAND = rf"(?i)#(?={_IGNORED}#{_IGNORED}(?:\[|v{_IGNORED}s{_IGNORED}o))"
# A pattern for the start of a line that the runner reads as a command.
COLON_COMMAND = rf"(?:{_IGNORED}[^\S\n])*+{_IGNORED}:{_IGNORED}:"


def _without_hash_commands(text: str) -> str:
    """The escape is JSON's own, so that JSON still decodes to the same text."""
    return re.sub(_HASH_COMMAND, r"\\u0023", text) if "#" in text else text


def without_ci_commands(text: str) -> str:
    """Whole lines of output, of which a CI runner obeys none.

    A leading "::" becomes "\\:", which is as wide, so that a table stays aligned.
    """
    lines = re.sub(rf"\n{COLON_COMMAND}", lambda start: start[0].replace(":", "\\", 1), "\n" + text)
    return _without_hash_commands(lines[1:])


# JSON allows these raw, but some terminals obey them.
_C1_CONTROL = re.compile("[\x7f-\x9f]")


def harmless_json(text: str) -> str:
    """JSON of the same value, with nothing in it that a terminal or a CI runner obeys."""
    if not text.isascii():
        text = _C1_CONTROL.sub(lambda control: f"\\u{ord(control[0]):04x}", text)
    return _without_hash_commands(text)


# Controls, and the characters that reorder or break a line without showing.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Text from a trace, with whatever could drive a terminal or a CI runner spelled out.

    Whether it will start a line is not known yet. `without_ci_commands` sees to that.
    """
    spelled = _UNPRINTABLE.sub(lambda control: control[0].encode("unicode_escape").decode(), text)
    return _without_hash_commands(spelled)
