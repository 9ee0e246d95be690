"""Quantities as people write and read them."""

import re
from fractions import Fraction

from tracegraph.core.base.errors import UsageError

TIME_UNITS = {"ns": 1, "us": 10**3, "µs": 10**3, "ms": 10**6, "s": 10**9, "min": 60 * 10**9}
SIZE_UNITS = {"b": 1} | {
    f"{prefix}{suffix}": base ** (power + 1)
    for power, prefix in enumerate("kmgt")
    for suffix, base in (("b", 1000), ("ib", 1024), ("", 1024))
}
COUNT_UNITS = {"": 1, "k": 10**3, "m": 10**6, "b": 10**9, "g": 10**9, "t": 10**12, "p": 10**15}
_QUANTITY = re.compile(r"\s*((?:[0-9]+\.?[0-9]*|\.[0-9]+)(?:[eE][-+]?[0-9]{1,2})?)\s*(\S*)\s*")


def split_quantity(text: str) -> tuple[Fraction, str] | None:
    """A non-negative number and its unit in lower case."""
    match = _QUANTITY.fullmatch(text) if len(text) < 64 else None
    return (Fraction(match[1]), match[2].lower()) if match else None


def parse_size(text: str, option: str) -> int:
    """Bytes from "8GiB", "500MB" or a plain number."""
    number, unit = split_quantity(text) or (0, "?")
    if unit and unit not in SIZE_UNITS:
        raise UsageError(f"{option} takes a size such as 8GiB or 500MB, not {text!r}")
    return int(number * SIZE_UNITS.get(unit, 1))


def _scaled(value: float, base: int, units: tuple[str, ...]) -> str:
    power = 0
    while abs(value) >= 999.95 and power < len(units) - 1:
        value, power = value / base, power + 1
    digits = 0 if power == 0 or abs(value) >= 1000 else 2 if abs(value) < 9.995 else 1
    return f"{value:.{digits}f} {units[power]}".rstrip()


def format_ns(value: float) -> str:
    return _scaled(value, 1000, ("ns", "us", "ms", "s")) if value else "0"


def exact_micros(nanos: int) -> str:
    """Microseconds to three decimals, as a Chrome trace spells a time."""
    return f"{'-' if nanos < 0 else ''}{abs(nanos) // 1000}.{abs(nanos) % 1000:03}"


def format_bytes(value: float) -> str:
    return _scaled(value, 1024, ("B", "KiB", "MiB", "GiB", "TiB"))


def format_flops(value: float) -> str:
    return _scaled(value, 1000, ("", "k", "M", "G", "T", "P"))


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}" + ("" if count == 1 else "s")


def parse_count(text: str, option: str) -> float:
    """A number such as "8944", "8.2e12" or "7B"."""
    number, unit = split_quantity(text.replace("_", "").replace(",", "")) or (0, "?")
    if unit not in COUNT_UNITS or not number:
        raise UsageError(
            f"{option} takes a positive number such as 8192, 8.2e12 or 7B, not {text!r}"
        )
    return float(number * COUNT_UNITS[unit])
