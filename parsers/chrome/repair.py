"""Read one JSON value from text that may be damaged. Valid text is read as it stands."""

import json
import re
from typing import Any

import numpy as np

from tracegraph.core.base.errors import LimitError
from tracegraph.parsers.build.times import exact_float
from tracegraph.parsers.io.limits import MAX_DEPTH

EVENT_KEYS = "ph|name|cat|pid|tid|ts|dur|args|bp"
EVENT_START = rf'\{{\s*+"(?:{EVENT_KEYS})"\s*+:'
BOUNDARY = rf"\}}\s*+,?\s*+{EVENT_START}"

_BODY = r'[^"\\]*+(?:\\.[^"\\]*+)*+'
_STRING = re.compile(rf'"({_BODY})"', re.S)
# yajl and bytes.strip() take form feeds and vertical tabs for white space, so all paths do.
_SPACE = re.compile(r"[ \t\r\n\f\v]*+")
SEPARATORS = re.compile(r"[ \t\r\n\f\v,]*+")
_PLAIN_KEY = re.compile(r'"([ !#-\[\]-~]*+)"[ \t\r\n\f\v]*+:[ \t\r\n\f\v]*+')
_NUMBER = re.compile(r"-?(?:0|[1-9][0-9]{0,400}+)(\.[0-9]++)?([eE][-+]?[0-9]++)?")
_BARE = re.compile(r'[^,:{}\[\]"\r\n]*+')
_NOT_A_NUMBER = re.compile(r"[-+]?(inf(inity)?|nan(\(\w*\))?|n/a|none|\(?nil\)?|1\.#\w+)", re.I)
_LITERALS = {"true": True, "false": False, "null": None}

# What may follow a closing quote. The text may end anywhere in it.
_AFTER_KEY = r"\s*+(?::|\Z)"
_AFTER_ITEM = r"\s*+(?:[,\]]|\Z)"
_AFTER_MEMBER = (
    r"[\s,]*+(?:\}\s*+(?:[,{}\[\]\"]|\Z)|\Z)"
    rf'|(?:\s*+,[\s,]*+|\s++)"{_BODY}(?:"{_AFTER_KEY}|\\?\Z)'
)
_KEY_END, _ITEM_END, _MEMBER_END = (
    re.compile(f'"(?={after})', re.S) for after in (_AFTER_KEY, _AFTER_ITEM, _AFTER_MEMBER)
)
_NEXT_EVENT_KEY = re.compile(rf'"\s*+,\s*+"(?:{EVENT_KEYS})"\s*+:')
_EVENT = re.compile(r'\{\s*+"ph"\s*+:')
_NEXT_EVENT = re.compile(f"{BOUNDARY}|{_EVENT.pattern}")
_ESCAPE_OR_QUOTE = re.compile(r'\\.|"', re.S)
_ALL_ESCAPES_VALID = re.compile(r'(?:[^\\]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+')
_CONTROL = re.compile(r"[\x00-\x1f]")
_SURROGATE = re.compile("[\ud800-\udfff]")
_SUSPECT_UNICODE = re.compile("[\ud800-\udfff]|\\\\u[dD][89a-fA-F]")

# How far, and over how many quotes, the true end of a damaged string is looked for.
_STRING_REACH = 1 << 16
_MAX_CANDIDATES = 256


class BeyondRepairError(Exception):
    """The text makes no sense as a value."""


class IncompleteError(Exception):
    """The text ends inside the value. `damaged` says that it was not valid up to there."""

    def __init__(self, damaged: bool) -> None:
        super().__init__()
        self.damaged = damaged


def _refuse(constant: str) -> None:
    raise ValueError(constant)


_strict = json.JSONDecoder(parse_float=exact_float, parse_constant=_refuse).raw_decode
_lenient = json.JSONDecoder(strict=False).decode

# A warning code, and the position in the text that it is about.
Repair = tuple[str, int]


def has_suspect_unicode(text: str) -> bool:
    return (not text.isascii() or "\\u" in text) and _SUSPECT_UNICODE.search(text) is not None


def nesting_depth(data: bytes) -> int:
    """The nesting depth of valid JSON, which may be cut short."""
    codes = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b""), np.uint8)
    folded = codes | 0x20  # turns square brackets into braces
    codes = codes[(folded == ord("{")) | (folded == ord("}")) | (codes == ord('"'))]
    quote = codes == ord('"')
    brackets = codes[~quote & ~np.logical_xor.accumulate(quote)] | 0x20
    return int(np.cumsum(np.where(brackets == ord("{"), 1, -1)).max(initial=0))


def _too_deep() -> LimitError:
    return LimitError(f"it nests more than {MAX_DEPTH} levels deep: not a trace.")


def _check_depth(valid: str) -> None:
    """How deep the standard decoder goes differs between versions of Python."""
    if (
        valid.count("[") + valid.count("{") >= MAX_DEPTH
        and nesting_depth(valid.encode("utf-8", "replace")) >= MAX_DEPTH
    ):
        raise _too_deep()


def read_value(text: str, start: int, check_unicode: bool) -> tuple[Any, int, list[Repair]]:
    """The value at `start`, the position after it, and the repairs that it took."""
    if text[start] not in "{[":
        return _Parser(text, start).parse()
    # A failing strict parse counts the lines before the error, so it gets only a window.
    size = 2048
    while True:
        window = text[start : start + size]
        try:
            value, end = _strict(window)
        except json.JSONDecodeError as error:
            ran_out = error.pos == len(window) or error.msg.startswith("Unterminated")
            if start + size < len(text) and (ran_out or error.pos > size - 32):
                size *= 8
                continue
            if ran_out:
                _check_depth(window)
                raise IncompleteError(damaged=False) from None
        except (ValueError, RecursionError):
            pass
        else:
            _check_depth(window[:end])
            if not (check_unicode and has_suspect_unicode(window[:end])):
                return value, start + end, []
        return _Parser(text, start).parse()


class _Parser:
    def __init__(self, text: str, position: int) -> None:
        self.text, self.position = text, position
        self.repairs: list[Repair] = []
        self._bound = -1

    def parse(self) -> tuple[Any, int, list[Repair]]:
        root = self._value(_MEMBER_END)
        stack = [root] if isinstance(root, dict | list) else []
        opened = True
        while stack:
            top = stack[-1]
            if self._separators("}" if isinstance(top, dict) else "]", opened):
                stack.pop()
                opened = False
                continue
            if isinstance(top, dict):
                key = self._key()
                value = top[key] = self._value(_MEMBER_END)
            elif self.repairs and _EVENT.match(self.text, self.position):
                raise BeyondRepairError  # an unclosed list is about to swallow the next event
            else:
                top.append(value := self._value(_ITEM_END))
            opened = isinstance(value, dict | list)
            if opened:
                stack.append(value)
                if len(stack) >= MAX_DEPTH:
                    raise _too_deep()
        return root, self.position, self.repairs

    def _repair(self, code: str, position: int | None = None) -> None:
        self.repairs.append((code, self.position if position is None else position))

    def _peek(self) -> str:
        if self.position >= len(self.text):
            raise IncompleteError(bool(self.repairs))
        return self.text[self.position]

    def _skip(self, pattern: re.Pattern[str]) -> str:
        match = pattern.match(self.text, self.position)
        assert match is not None
        self.position = match.end()
        return match[0]

    def _separators(self, closer: str, opened: bool) -> bool:
        """Move to the container's next item. True if the container closes instead."""
        commas = self._skip(SEPARATORS).count(",")
        char = self._peek()
        if commas > (0 if opened or char == closer else 1):
            self._repair("stray_comma")
        if char == closer:
            self.position += 1
            return True
        if char in "]}" or not (commas or opened or char in '"{'):
            raise BeyondRepairError
        if not (commas or opened):
            self._repair("missing_comma")
        return False

    def _key(self) -> str:
        if plain := _PLAIN_KEY.match(self.text, self.position):
            self.position = plain.end()
            return plain[1]
        if self._peek() != '"':
            raise BeyondRepairError
        key = self._string(_KEY_END)
        self._skip(_SPACE)
        if self._peek() != ":":
            raise BeyondRepairError
        self.position += 1
        self._skip(_SPACE)
        return key

    def _value(self, string_end: re.Pattern[str]) -> Any:
        """A scalar, or an empty container that has just been opened."""
        char, start = self._peek(), self.position
        if char == '"':
            return self._string(string_end)
        if char in "{[":
            self.position += 1
            return {} if char == "{" else []
        if char in ",}":
            self._repair("missing_value")
            return None
        word = self._skip(_BARE).strip()
        self._peek()  # a number at the very end of the text may have lost digits
        if number := _NUMBER.fullmatch(word):
            return exact_float(word) if number[1] or number[2] else int(word)
        if word in _LITERALS:
            return _LITERALS[word]
        if not word:
            raise BeyondRepairError
        self._repair("bare_value", start)
        return None if _NOT_A_NUMBER.fullmatch(word) else self._valid_unicode(word, start)

    def _string(self, string_end: re.Pattern[str]) -> str:
        start = self.position + 1
        strict = _STRING.match(self.text, self.position)
        if strict and string_end.match(self.text, strict.end() - 1):
            end = strict.end() - 1
        else:
            end = self._true_end(start, string_end, strict is None)
        self.position = end + 1
        return self._decode(self.text[start:end], start)

    def _true_end(self, start: int, string_end: re.Pattern[str], unterminated: bool) -> int:
        """The closing quote of a string that holds bare quotes.

        A quote and a comma prove nothing, since the string may look like JSON itself. Inner
        quotes come in pairs as a rule; failing that, a following event key decides.
        """
        text = self.text
        if self._bound < start:
            event = _NEXT_EVENT.search(text, start, start + _STRING_REACH)
            self._bound = event.start() if event else min(start + _STRING_REACH, len(text))
        first, end = None, start - 1
        for _ in range(_MAX_CANDIDATES):
            end = text.find('"', end + 1, self._bound)
            if end < 0:
                break
            if not string_end.match(text, end):
                continue
            body = text[start:end]
            paired = (body.count('"') - body.count('\\"')) % 2 == 0
            if paired or (body.count("{") == body.count("}") and _NEXT_EVENT_KEY.match(text, end)):
                return end
            first = end if first is None else first
        if first is not None:
            return first
        if unterminated or (end < 0 and self._bound == len(text)):
            raise IncompleteError(damaged=bool(self.repairs) or not unterminated)
        raise BeyondRepairError

    def _decode(self, body: str, start: int) -> str:
        if control := _CONTROL.search(body):
            self._repair("control_character", start + control.start())
        if '"' in body:
            bare = (match for match in _ESCAPE_OR_QUOTE.finditer(body) if match[0] == '"')
            if quote := next(bare, None):
                self._repair("unescaped_quote", start + quote.start())
        if "\\" in body:
            if _ALL_ESCAPES_VALID.fullmatch(body):
                quoted = _ESCAPE_OR_QUOTE.sub(lambda m: '\\"' if m[0] == '"' else m[0], body)
                body = _lenient(f'"{quoted}"')
            else:
                # The writer escaped nothing, so even what looks like \n is a path separator.
                self._repair("invalid_escape", start + body.index("\\"))
        return self._valid_unicode(body, start)

    def _valid_unicode(self, body: str, start: int) -> str:
        if body.isascii() or not (bad := _SURROGATE.search(body)):
            return body
        self._repair("invalid_utf8", start + bad.start())
        return _SURROGATE.sub("\ufffd", body)
