"""What every output of rocprofv3 holds, gathered by process before it becomes rows."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Ints, no_rows
from tracegraph.core.semantics.accelerators import DeviceProperties
from tracegraph.parsers.build.values import label, mappings, non_negative
from tracegraph.parsers.io.sqlite import ABSENT, Columns

VENDOR = "AMD GPU"
CALLS, KERNELS, COPIES, ALLOCATIONS = "call", "kernel_dispatch", "memory_copy", "memory_allocation"
SIZES = tuple(f"{name}_{axis}" for name in ("grid_size", "workgroup_size") for axis in "xyz")
# Each table also has `start`, `end`, `name` and `category`, or else the `row` that it already
# has in the draft. Names and categories are the draft's ids, and agents are keys of `agents`.
COLUMNS = {
    CALLS: ("thread", "correlation"),
    KERNELS: ("correlation", "agent", "queue", "stream", *SIZES, "shared_memory", "registers"),
    COPIES: ("correlation", "source", "target", "stream", "bytes"),
    ALLOCATIONS: ("thread", "agent", "address", "bytes", "is_free"),
}

_AGENT = re.compile(r"(?P<type>[A-Za-z]*)[ _-]*(?P<number>[0-9]{1,6})")
# With `--agent-index type-relative` each type counts from 0, so each gets keys of its own.
_FIRST_KEY = {"CPU": 1_000_000, "GPU": 2_000_000}


class Agent(NamedTuple):
    is_gpu: bool
    properties: DeviceProperties  # `device` is its number among the agents of its type

    @classmethod
    def of(cls, is_gpu: bool, ordinal: int, facts: Mapping[str, Any]) -> "Agent":
        """`facts` has the keys of the SDK's own description of an agent."""
        version = non_negative(facts.get("gfx_target_version"))
        sizes = [bank.get("size_in_bytes") for bank in mappings(facts.get("mem_banks"))]
        properties = DeviceProperties(
            str(ordinal),
            label(facts.get("product_name") or facts.get("name")),
            f"{version // 10000}.{version // 100 % 100}" if version else None,
            non_negative(facts.get("cu_count")) or None,
            sum(non_negative(size) or 0 for size in sizes) or None,
        )
        return cls(is_gpu, properties)


@dataclass(kw_only=True)
class Process:
    pid: int = 0
    host: str = ""
    agents: dict[int, Agent] = field(default_factory=dict)
    thread_names: dict[int, str] = field(default_factory=dict)
    other_rows: Ints = field(default_factory=no_rows)  # in the draft, whether in a table or not
    _parts: dict[str, list[Columns]] = field(default_factory=lambda: defaultdict(list))

    def add(self, table: str, **columns: Ints | int) -> None:
        """Add records. A column is an array or one value for all, and ABSENT if left out."""
        count = max(len(column) for column in columns.values() if not isinstance(column, int))
        given = dict.fromkeys(COLUMNS[table], ABSENT) | columns
        if count:
            part = {name: np.broadcast_to(np.int64(0) + c, count) for name, c in given.items()}
            self._parts[table].append(part)

    def has(self, table: str) -> bool:
        return bool(self._parts[table])

    def take(self, table: str) -> Columns:
        """All the records of a table, which is empty afterwards."""
        parts = self._parts.pop(table, None)
        if not parts:
            return dict.fromkeys(("row", *COLUMNS[table]), no_rows())
        return {name: np.concatenate([part[name] for part in parts]) for name in parts[0]}

    def agent_key(self, spelled: Any) -> int:
        """Of an agent as CSV and Perfetto spell it: 1, "Agent 1", "Agent-1" or "GPU 0"."""
        match = _AGENT.fullmatch(label(spelled).strip())
        if not match:
            return ABSENT
        type_, number = match["type"].upper(), int(match["number"])
        key = _FIRST_KEY.get(type_, 0) + number
        if type_ in _FIRST_KEY:
            self.agents.setdefault(key, Agent.of(type_ == "GPU", number, {}))
        return key

    def device(self, agent: int) -> str:
        """A GPU's number among the GPUs, or the agent's own where the file lists none."""
        if agent in self.agents:
            return self.agents[agent].properties.device
        return "unknown" if agent == ABSENT else str(agent)

    def gpus(self) -> tuple[DeviceProperties, ...]:
        listed = (agent.properties for agent in self.agents.values() if agent.is_gpu)
        return tuple(gpu for gpu in listed if gpu.name or gpu.capability)


def gpus_of(processes: Iterable[Process]) -> tuple[DeviceProperties, ...]:
    return tuple({gpu.device: gpu for process in processes for gpu in process.gpus()}.values())
