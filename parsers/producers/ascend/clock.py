"""An Ascend device's counter, as the side files of its recording tie it to real time."""

import json
import re
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

from tracegraph.core.base.errors import ReadError
from tracegraph.core.model.args import as_int
from tracegraph.parsers.build.values import label, mapping, mappings
from tracegraph.parsers.io.sources import Source

_DEFAULT_HOST_MHZ = 1000


@dataclass(frozen=True)
class Clock:
    device: str
    mhz: Fraction | None
    first_tick: int
    first_tick_unix_ns: int | None

    def ns(self, ticks: int) -> int:
        """The time since the recording began."""
        if self.mhz is None:
            raise ReadError(
                "its times are ticks, and no info.json with hwts_frequency lies beside it or one "
                "folder up. Read it in place, in its device_N folder."
            )
        return round((ticks - self.first_tick) * 1000 / self.mhz)


def _number(value: Any) -> Fraction | None:
    match = re.fullmatch(r"[0-9]{1,20}(\.[0-9]{1,20})?", label(value).strip())
    return (Fraction(match[0]) or None) if match else None


def _json(text: str) -> dict[str, Any]:
    try:
        return mapping(json.loads(text))
    except (ValueError, RecursionError):
        return {}


def _logged(text: str, key: str) -> int | None:
    """The first `key: value` line, which in an INI file is the first section's."""
    match = re.search(rf"(?m)^\s*{key}\s*[:=]\s*(-?[0-9]+)", text)
    return as_int(match[1]) if match else None


def read_clock(source: Source) -> Clock:
    texts: dict[str, str] = {}
    numbers: list[str] = []
    # The nearest file of each name counts. Its suffix, as in info.json.3, is the device.
    for side in source.side_files:
        name, number = re.split(r"\.(?=[0-9]+$)|$", side.name)[:2]
        if name not in texts and (not number or numbers[:1] in ([], [number])):
            texts[name] = side.text()
            numbers += [number] if number else []
    info, start = _json(texts.get("info.json", "")), _json(texts.get("start_info", ""))
    listed = mappings(info.get("DeviceInfo"))
    device = next(iter(numbers), None) or label((listed or [{}])[0].get("id")) or "0"
    listed.sort(key=lambda entry: label(entry.get("id")) != device)
    mhz = _number(listed[0].get("hwts_frequency")) if listed else None

    host_log = texts.get("host_start.log", "")
    first_tick = _logged(texts.get("dev_start.log", ""), "cntvct")
    monotonic_ns = _logged(host_log, "clock_monotonic_raw")
    began_us = as_int(start.get("collectionTimeBegin"))
    began_monotonic_ns = as_int(start.get("clockMonotonicRaw"))
    if first_tick is None or monotonic_ns is None or began_us is None or began_monotonic_ns is None:
        return Clock(device, mhz, first_tick or 0, None)
    host_mhz = _number((mappings(info.get("CPU")) or [{}])[0].get("Frequency"))
    lag_ticks = _logged(host_log, "cntvct_diff") or 0
    monotonic_ns += round(lag_ticks * 1000 / (host_mhz or Fraction(_DEFAULT_HOST_MHZ)))
    return Clock(device, mhz, first_tick, began_us * 1000 + monotonic_ns - began_monotonic_ns)
