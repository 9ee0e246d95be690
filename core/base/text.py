"""Sorting and escaping text."""

import re


def natural_key(text: str) -> list[tuple[int, str]]:
    """Sorts "rank2" before "rank10"."""
    parts = re.split(r"([0-9]+)", text)
    return [(len(part) if index % 2 else 0, part) for index, part in enumerate(parts)]


# JSON allows these raw, but some terminals obey them.
_C1_CONTROL = re.compile("[\x7f-\x9f]")


def harmless_json(text: str) -> str:
    return text if text.isascii() else _C1_CONTROL.sub(lambda c: f"\\u{ord(c[0]):04x}", text)


# Controls, and the characters that reorder or break a line without showing.
_UNPRINTABLE = re.compile("[\x00-\x1f\x7f-\x9f\u2028-\u202e\u2066-\u2069\ud800-\udfff\ufffe\uffff]")


def printable(text: str) -> str:
    """Text from a trace, with whatever could drive a terminal spelled out."""
    return _UNPRINTABLE.sub(lambda found: found[0].encode("unicode_escape").decode(), text)
