"""rocpd, the SQLite database that rocprofv3 writes by default.

Only tables are read, since a view is SQL that the file supplies. Of a process only the pid is
selected: its row also holds the whole environment.
"""

from collections.abc import Iterator
from typing import Any

import numpy as np
import orjson

from tracegraph.core.base.arrays import Ints, groups, join, take
from tracegraph.core.base.errors import ReadError
from tracegraph.parsers.build.draft import Draft, Header
from tracegraph.parsers.build.edits import per_value
from tracegraph.parsers.build.reader import TraceFile
from tracegraph.parsers.build.tables import UNNAMED, string_ids, where
from tracegraph.parsers.build.values import label, mapping, non_negative
from tracegraph.parsers.io.sqlite import ABSENT, Columns, Database
from tracegraph.parsers.producers.rocprofv3 import records, rules
from tracegraph.parsers.producers.rocprofv3.records import SIZES, Agent, Process

FORMAT = "rocprofv3-db"
DISPATCHES = "rocpd_kernel_dispatch"
MAJOR_VERSION = "3"
# For those of our columns that have another name in rocpd, that name.
_STORED_AS = {
    "agent": "agent_id",
    "source": "src_agent_id",
    "target": "dst_agent_id",
    "queue": "queue_id",
    "stream": "stream_id",
    "shared_memory": "group_segment_size",
    "bytes": "size",
}


def matches(database: Database) -> bool:
    return bool(database.suffixes(DISPATCHES))


def _json(text: Any) -> dict[str, Any]:
    try:
        return mapping(orjson.loads(text))
    except orjson.JSONDecodeError:
        return {}


def _agents(run: Database) -> dict[int, Agent]:
    agents = {}
    columns = "id! type type_index name product_name extdata"
    for id_, type_, index, name, product, more in run.rows("info_agent", columns):
        facts = _json(more) | {"name": name, "product_name": product}
        ordinal = non_negative(index)
        agents[id_] = Agent.of(type_ == "GPU", id_ if ordinal is None else ordinal, facts)
    return agents


def _runs(database: Database) -> Iterator[Database]:
    """The rows of each guid in the tables of each suffix. Ids mean nothing outside their run."""
    for suffix in database.suffixes(DISPATCHES):
        tables = database.within("rocpd_", suffix)
        for tag, value in tables.rows("metadata", "tag value"):
            if tag == "schema_version" and label(value).partition(".")[0] != MAJOR_VERSION:
                raise ReadError(
                    f"its rocpd schema is version {label(value)[:20]}, and only version "
                    f"{MAJOR_VERSION} is read. Convert it with `rocpd convert -f csv -i FILE`."
                )
        guids = dict.fromkeys(tables.rows("info_process", "guid"))
        for (guid,) in guids if len(guids) > 1 else [(None,)]:
            yield tables if guid is None else tables.only("guid", guid)


def header(database: Database, file: TraceFile) -> Header:
    gpus = records.gpus_of(Process(agents=_agents(run)) for run in _runs(database))
    return Header(FORMAT, vendor=records.VENDOR, device_properties=gpus)


def read(database: Database, file: TraceFile, draft: Draft) -> None:
    processes = [process for run in _runs(database) for process in _Reader(run, draft).read()]
    rules.interpret(draft, processes, file.options)


class _Reader:
    def __init__(self, run: Database, draft: Draft) -> None:
        self._run, self._draft = run, draft
        self._strings = run.texts("string", "id! string!")
        self._events = run.ints("event", "id! category_id stack_id")
        self._threads = run.ints("info_thread", "id! tid")
        self._processes: dict[int, Process] = {}

    def read(self) -> list[Process]:
        run = self._run
        self._add_regions()
        self._add_kernels()
        self._add_copies()
        self._add_allocations()
        agents, hosts = _agents(run), run.texts("info_node", "id! hostname")
        listed = {id_: (pid, node) for id_, pid, node in run.rows("info_process", "id! pid nid")}
        threads = {tid: label(name) for tid, name in run.rows("info_thread", "tid name")}
        for id_, process in self._processes.items():
            pid, node = listed.get(id_, (id_, None))
            process.pid, process.host = non_negative(pid) or 0, hosts.get(node, "")
            process.agents, process.thread_names = agents, threads
        return list(self._processes.values())

    def _select(self, table: str, names: str) -> Columns:
        return self._resolved(self._run.ints(table, f"start! end! pid tid event_id {names}"))

    def _resolved(self, columns: Columns) -> Columns:
        """`correlation_id` is the user's own id. Work shares `stack_id` with its launch."""
        event = join(self._events["id"], columns["event_id"])
        thread = join(self._threads["id"], columns["tid"])
        return columns | {
            "correlation": take(self._events["stack_id"], event),
            "category": take(self._events["category_id"], event),
            "thread": np.where(thread >= 0, take(self._threads["tid"], thread), columns["tid"]),
        }

    def _add(self, table: str, selected: Columns, **columns: Ints) -> None:
        """`columns` are those of the table's that were not selected as they are."""
        for name in ("start", "end", *records.COLUMNS[table]):
            if name not in columns:
                columns[name] = selected[_STORED_AS.get(name, name)]
        for pid, at in groups(selected["pid"]):
            self._processes.setdefault(pid, Process()).add(table, **where(columns, at))

    def _marks(self) -> Columns:
        """What has no duration is stored as a sample."""
        samples = self._run.ints("sample", "track_id timestamp event_id")
        tracks = self._run.ints("track", "id pid tid name_id")
        track = join(tracks.pop("id"), samples["track_id"])
        marks = {name: take(column, track) for name, column in tracks.items()}
        times = dict.fromkeys(("start", "end"), samples["timestamp"])
        marks = self._resolved(marks | times | {"event_id": samples["event_id"]})
        return where(marks, self._is_marker(marks["category"]))

    def _is_marker(self, category: Ints) -> Any:
        markers = [id_ for id_, text in self._strings.items() if rules.is_marker(text)]
        return np.isin(category, markers)

    def _add_regions(self) -> None:
        draft, regions, marks = self._draft, self._select("region", "name_id"), self._marks()
        calls = {name: np.append(regions[name], marks[name]) for name in regions}
        name = string_ids(draft, self._strings, calls["name_id"])
        # A range is named for the ROCTx function, and its text is in the event.
        ranges = np.flatnonzero(self._is_marker(calls["category"]))
        if ranges.size:
            more = self._run.texts("event", "id! extdata")
            for at, event in zip(ranges.tolist(), calls["event_id"][ranges].tolist(), strict=True):
                if message := _json(more.get(event, "{}")).get("message"):
                    name[at] = draft.names.id(label(message))
        texts, group = per_value(lambda id_: self._strings.get(id_, UNNAMED), calls["category"])
        self._add(records.CALLS, calls, name=name, category=draft.categories.ids(texts)[group])

    def _add_kernels(self) -> None:
        run, columns = self._run, "agent_id! kernel_id! queue_id stream_id group_segment_size"
        kernels = self._select("kernel_dispatch", f"{columns} {' '.join(SIZES)}")
        names = run.texts("info_kernel_symbol", "id! kernel_name")
        names |= {k: v for k, v in run.texts("info_kernel_symbol", "id! display_name").items() if v}
        symbols = run.ints("info_kernel_symbol", "id! arch_vgpr_count")
        symbol = join(symbols["id"], kernels["kernel_id"])
        self._draft.diagnostics.add(
            "inconsistent_record", int((symbol < 0).sum()), detail="a kernel has no name"
        )
        name = string_ids(self._draft, names, kernels["kernel_id"])
        registers = take(symbols["arch_vgpr_count"], symbol)
        self._add(records.KERNELS, kernels, name=name, registers=registers)

    def _add_copies(self) -> None:
        copies = self._select("memory_copy", "name_id src_agent_id dst_agent_id size stream_id")
        name = string_ids(self._draft, self._strings, copies["name_id"])
        self._add(records.COPIES, copies, name=name)

    def _add_allocations(self) -> None:
        events = self._select("memory_allocate", "agent_id address size")
        actions = [
            ABSENT if level == "SCRATCH" else {"ALLOC": 0, "FREE": 1}.get(type_, ABSENT)
            for type_, level in self._run.rows("memory_allocate", "type level")
        ]
        events["is_free"] = np.array(actions, np.int64)
        events = where(events, events["is_free"] != ABSENT)
        name = np.full(len(events["start"]), self._draft.names.id(UNNAMED))
        self._add(records.ALLOCATIONS, events, name=name)
