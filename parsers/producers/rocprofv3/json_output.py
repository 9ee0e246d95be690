"""rocprofv3's own JSON: for each process its agents, strings and symbols, then its records."""

from array import array
from collections import defaultdict
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import Ints
from tracegraph.core.base.errors import ReadError
from tracegraph.parsers.build.draft import Draft, Header
from tracegraph.parsers.build.edits import per_value
from tracegraph.parsers.build.reader import TraceFile
from tracegraph.parsers.build.tables import UNNAMED, name_ids, string_ids
from tracegraph.parsers.build.values import label, mapping, mappings, non_negative
from tracegraph.parsers.io.json_values import BrokenError, Walker
from tracegraph.parsers.io.sqlite import ABSENT, Columns
from tracegraph.parsers.producers.rocprofv3 import records, rules
from tracegraph.parsers.producers.rocprofv3.records import SIZES, Agent, Process

FORMAT = "rocprofv3-json"
GPU = 2  # an agent's type
# The end of a record: another one follows, or its array closes.
_RECORD_END = (
    r'\}(?=\s*,\s*\{\s*"(size|kind|key)"|\s*\]\s*(,\s*"\w+"\s*:\s*[\[{]|\}\s*[,}]\s*[^\s{]))'
)
_SYMBOL_NAMES = ("formatted_kernel_name", "demangled_kernel_name", "kernel_name")
_SHARED = ("start", "end", "kind", "operation", "thread", "correlation")

Record = dict[str, Any]


def _handle(value: Any) -> Any:
    """Ids are wrapped, and may use all 64 bits."""
    value = value["handle"] if type(value) is dict else ABSENT if value is None else value
    return value & (2**63 - 1) if value > 0 else value


def _kernel(record: Record) -> tuple[Any, ...]:
    info = record["dispatch_info"]
    grid, group = info.get("grid_size") or {}, info.get("workgroup_size") or {}
    return (
        _handle(info["agent_id"]),
        _handle(info.get("queue_id")),
        _handle(record.get("stream_id")),
        info["kernel_id"],
        info.get("group_segment_size", ABSENT),
        *(size.get(axis, ABSENT) for size in (grid, group) for axis in "xyz"),
    )


def _copy(record: Record) -> tuple[Any, ...]:
    agents = _handle(record["src_agent_id"]), _handle(record["dst_agent_id"])
    return *agents, _handle(record.get("stream_id")), record.get("bytes", ABSENT)


def _allocation(record: Record) -> tuple[Any, ...]:
    address = record.get("address")
    address = _handle(int(address, 0) if type(address) is str else address)
    return _handle(record.get("agent_id")), address, record.get("allocation_size", ABSENT)


# For each table, its further columns and how to take them from a record.
_TABLES: dict[str, tuple[tuple[str, ...], Callable[[Record], tuple[Any, ...]]]] = {
    records.CALLS: ((), lambda record: ()),
    records.KERNELS: (("agent", "queue", "stream", "kernel", "shared_memory", *SIZES), _kernel),
    records.COPIES: (("source", "target", "stream", "bytes"), _copy),
    records.ALLOCATIONS: (("agent", "address", "bytes"), _allocation),
}


class _Reader:
    """One process. Names are looked up at its end, so the order of its keys does not matter."""

    def __init__(self, walker: Walker, draft: Draft) -> None:
        self._walker, self._draft, self.process = walker, draft, Process()
        self._kinds: list[Record] = []
        self._kernels: dict[int, str] = {}
        self._messages: dict[int, str] = {}
        self._values: dict[str, array[int]] = defaultdict(lambda: array("q"))

    def _objects(self) -> Iterator[Record]:
        return map(mapping, self._walker.elements())

    def walk(self, header_only: bool) -> None:
        walker = self._walker
        for key in walker.keys():  # noqa: SIM118
            if key == "metadata":
                metadata = mapping(walker.value())
                self.process.pid = non_negative(metadata.get("pid")) or 0
                self.process.host = label(mapping(metadata.get("node")).get("hostname"))
            elif key == "agents":
                self._read_agents()
                if header_only:
                    raise BrokenError
            elif key == "kernel_symbols":
                for symbol in self._objects():
                    name = next(filter(None, map(symbol.get, _SYMBOL_NAMES)), None)
                    if name and (id_ := non_negative(symbol.get("kernel_id"))) is not None:
                        self._kernels[id_] = label(name)
            elif key in ("strings", "buffer_records"):
                for name in walker.keys():  # noqa: SIM118
                    (self._read_strings if key == "strings" else self._read_records)(name)
            else:
                walker.skip()

    def _read_agents(self) -> None:
        agents = self.process.agents
        for facts in self._objects():
            is_gpu, ordinal = facts.get("type") == GPU, facts.get("logical_node_type_id")
            if (ordinal := non_negative(ordinal)) is None:
                ordinal = sum(agent.is_gpu == is_gpu for agent in agents.values())
            with suppress(KeyError, TypeError):
                agents[_handle(facts["id"])] = Agent.of(is_gpu, ordinal, facts)

    def _read_strings(self, name: str) -> None:
        if name == "buffer_records":
            # A kind is a position in this list, so the list is of use only if it is whole.
            self._kinds = mappings(self._walker.value())
        elif name == "marker_api":
            for entry in self._objects():
                if (id_ := non_negative(entry.get("key"))) is not None:
                    self._messages[id_] = label(entry.get("value"))
        else:
            self._walker.skip()

    def _read_records(self, name: str) -> None:
        table = records.CALLS if name.endswith("_api") else name
        diagnostics = self._draft.diagnostics
        if self._walker.peek() != "[":
            self._walker.skip()
        elif table not in _TABLES:
            count = sum(1 for _ in self._walker.elements())
            if not name.startswith(("scratch_memory", "pc_sample", "counter_", "kfd")):
                diagnostics.add("unknown_record", count, detail=name[:60])
        else:
            values, further = self._values[table], _TABLES[table][1]
            for record in self._objects():
                try:
                    shared = (
                        record["start_timestamp"],
                        record["end_timestamp"],
                        record.get("kind", ABSENT),
                        record.get("operation", ABSENT),
                        record.get("thread_id", ABSENT),
                        record["correlation_id"]["internal"],
                    )
                    values += array("q", shared + further(record))
                except (KeyError, TypeError, ValueError, AttributeError, OverflowError):
                    diagnostics.add("dropped_event", detail=f"a record of {name[:60]}")

    def _kind(self, kind: int) -> Record:
        return self._kinds[kind] if 0 <= kind < len(self._kinds) else {}

    def _operation(self, kind: int, operation: int) -> str:
        names = self._kind(kind).get("operations")
        if type(names) is list and 0 <= operation < len(names):
            return label(names[operation])
        self._draft.diagnostics.add("inconsistent_record", detail="an operation has no name")
        return UNNAMED

    def finish(self) -> Process:
        draft = self._draft
        for table, values in self._values.items():
            names = (*_SHARED, *_TABLES[table][0])
            matrix = np.frombuffer(values, np.int64).reshape(-1, len(names))
            columns: Columns = dict(zip(names, matrix.T, strict=True))
            kind, operation = columns.pop("kind"), columns.pop("operation")
            if table == records.KERNELS:
                columns["name"] = string_ids(draft, self._kernels, kernel := columns.pop("kernel"))
                unnamed = int((~np.isin(kernel, list(self._kernels))).sum())
                draft.diagnostics.add("inconsistent_record", unnamed, detail="a kernel has no name")
            else:
                columns["name"] = name_ids(draft, self._operation, kind, operation)
            if table == records.CALLS:
                self._name_calls(columns, kind)
            if table == records.ALLOCATIONS:
                del columns["correlation"]
                is_free = np.array([name.endswith("FREE") for name in draft.names.values], int)
                columns["is_free"] = is_free[columns["name"]]
            self.process.add(table, **columns)
        return self.process

    def _name_calls(self, columns: Columns, kind: Ints) -> None:
        draft = self._draft
        domains, group = per_value(lambda each: label(self._kind(each).get("kind")), kind)
        columns["category"] = draft.categories.ids(domains)[group]
        is_marker = np.array([bool(rules.is_marker(domain)) for domain in domains], bool)[group]
        for at in np.flatnonzero(is_marker).tolist():
            if message := self._messages.get(int(columns["correlation"][at])):
                columns["name"][at] = draft.names.id(message)


def _processes(file: TraceFile, draft: Draft, header_only: bool) -> list[Process]:
    walker, readers = Walker(file.stream, file.diagnostics, _RECORD_END), []
    with suppress(BrokenError):
        # Files that were joined with `cat` are read as one with several processes.
        while walker.peek() == "{":
            for key in walker.keys():  # noqa: SIM118
                if key != "rocprofiler-sdk-tool":
                    walker.skip()
                    continue
                for _ in walker.items() if walker.peek() == "[" else [None]:
                    readers.append(_Reader(walker, draft))
                    readers[-1].walk(header_only)
        file.diagnostics.add("trailing_garbage", bool(walker.peek()))
    return [reader.finish() for reader in readers]


def read_header(file: TraceFile) -> Header:
    processes = _processes(file, Draft(Header(FORMAT), file.diagnostics), header_only=True)
    gpus = processes[0].gpus() if processes else ()
    return Header(FORMAT, vendor=records.VENDOR, device_properties=gpus)


def read(file: TraceFile) -> list[Draft]:
    draft = Draft(Header(FORMAT), file.diagnostics)
    rules.interpret(draft, _processes(file, draft, header_only=False), file.options)
    if not len(draft) and any(warning.data_lost for warning in file.diagnostics.warnings()):
        raise ReadError("it is cut or damaged before its first record, and those come last.")
    return [draft]
