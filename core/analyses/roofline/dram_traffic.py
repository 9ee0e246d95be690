"""A row of a survey's ranking by DRAM traffic."""

from dataclasses import dataclass


@dataclass(frozen=True, kw_only=True)
class LoopTraffic:
    """Also of a loop without FLOPs, which has no point."""

    name: str
    dram_bytes: float
    share_pct: float  # of the traffic of all loops
    gbs: float | None  # over elapsed time
    time_ns: int
