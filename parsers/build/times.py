"""Microseconds as a file spells them, to exact integer nanoseconds."""

import re
from decimal import Decimal, InvalidOperation
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import INT_MIN, Ints

# Below this a float64 is within half a nanosecond of the digits that it was read from.
FLOAT_EXACT_US = 2.0**43
# Leaves room to add or subtract two times in an int64.
MAX_NS = 4 * 10**18
MAX_DURATION_NS = 30 * 86400 * 10**9
NO_TIME = INT_MIN

_TIME = r"[12]?[0-9]{15}\.[0-9]{3}"  # well below MAX_NS
_THREE_DECIMALS = re.compile(rf"{_TIME}(?: {_TIME})*+")


class InexactError(Exception):
    """A number lost digits in a float, so its batch must be decoded by the slow path."""


class Digits(float):
    """A float that remembers its text."""

    text: str


def exact_float(text: str) -> float:
    value = float(text)
    if -FLOAT_EXACT_US < value < FLOAT_EXACT_US:
        return value
    digits = Digits(value)
    digits.text = text
    return digits


def _as_float(value: Any) -> float:
    try:
        return float(value)
    except (TypeError, ValueError, OverflowError):
        return float("nan")


def _exact_ns(value: Any) -> int:
    if type(value) is int:
        return value * 1000
    if type(value) is float:
        raise InexactError
    text = value if isinstance(value, str) else value.text
    whole, _, fraction = text.partition(".")
    try:
        if len(fraction) == 3:
            return int(whole + fraction)
    except ValueError:
        pass
    try:
        return round(Decimal(text).scaleb(3))
    except InvalidOperation:
        return NO_TIME


def _three_decimals(values: list[Any]) -> Ints | None:
    """All at once, if all are texts that spell out the nanoseconds, as epoch times do."""
    try:
        joined = " ".join(values)
    except TypeError:
        return None
    if not _THREE_DECIMALS.fullmatch(joined):
        return None
    nanos = np.fromstring(joined.replace(".", ""), np.int64, sep=" ")
    return nanos if len(nanos) == len(values) else None


def to_ns(values: list[Any], exact: bool = True) -> Ints:
    """NO_TIME stands for what is not a number. Digits past the nanosecond are rounded."""
    if (nanos := _three_decimals(values)) is not None:
        return nanos
    try:
        micros = np.fromiter(values, np.float64, len(values))
    except (TypeError, ValueError, OverflowError):
        micros = np.array([_as_float(value) for value in values], np.float64)
    size = np.abs(micros)
    usable = size < MAX_NS / 1000
    missing = np.isnan(micros)
    micros = np.where(usable, micros, 0)
    whole = np.floor(micros)
    nanos = whole.astype(np.int64) * 1000 + np.rint((micros - whole) * 1000).astype(np.int64)
    large = np.flatnonzero(usable & (size >= FLOAT_EXACT_US))
    if exact and large.size and set(map(type, values)) - {int, type(None)}:
        nanos[large] = [_exact_ns(values[index]) for index in large.tolist()]
    nanos[~usable] = NO_TIME if exact else MAX_NS
    nanos[missing] = NO_TIME
    return nanos
