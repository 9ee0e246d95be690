"""The database that torch_npu and msprof export: ascend_pytorch_profiler_N.db, msprof_TIME.db."""

from collections.abc import Callable
from typing import Any

import numpy as np

from tracegraph.core.base.arrays import Ints, as_of_join, join, take
from tracegraph.core.model.recording import Lane
from tracegraph.core.semantics.accelerators import DeviceProperties
from tracegraph.core.semantics.calls import CallKind
from tracegraph.core.semantics.markers import PROFILER_STEP
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft, Header
from tracegraph.parsers.build.edits import link_launches, mark_steps, set_coded, stream_lane
from tracegraph.parsers.build.reader import TraceFile
from tracegraph.parsers.build.tables import (
    UNNAMED,
    add_slices,
    lane_ids,
    name_ids,
    set_ints,
    string_ids,
    where,
)
from tracegraph.parsers.io.sqlite import ABSENT, Database
from tracegraph.parsers.producers.ascend import rules

# ENUM_API_TYPE, which older exports lack.
API_TYPES = {50001: "op", 50002: "queue", 50003: "trace", 50004: "mstx"}
API_ROLES = {"queue": Role.RUNTIME, "trace": Role.PYTHON, "mstx": Role.ANNOTATION}
# The prefix that the JSON gives a CANN call of each type, so that both name it alike.
CALL_PREFIXES = {"acl": "AscendCL@", "runtime": "Runtime@", "node": "Node@", "hccl": "Hccl@"}

_TOTALS = ("Allocated", "Reserved")

Keyed = tuple[Ints, Ints]  # rows, each with a connection id


def matches(database: Database) -> bool:
    return database.has("STRING_IDS") and any(
        map(database.has, ("TASK", "CANN_API", "PYTORCH_API"))
    )


def header(database: Database, file: TraceFile) -> Header:
    ranks = set(database.ints("RANK_DEVICE_MAP", "rankId")["rankId"].tolist()) - {ABSENT}
    devices = database.texts("NPU_INFO", "id name")
    return Header(
        "ascend-db",
        rank=ranks.pop() if len(ranks) == 1 and min(ranks) >= 0 else None,
        backend="hccl" if database.has("COMMUNICATION_OP") else None,
        vendor=rules.VENDOR,
        device_properties=tuple(DeviceProperties(str(id_), name) for id_, name in devices.items()),
    )


def read(database: Database, file: TraceFile, draft: Draft) -> None:
    export = Export(database, draft)
    ops, calls = export.add_ops(), export.add_calls()
    tasks, collectives = export.add_tasks(), export.add_collectives()
    for rows, wanted in (tasks, collectives):
        launched = np.isin(draft.role[rows], (Role.WORK, Role.WAIT))
        for host_rows, ids in (ops, calls):
            launch = take(host_rows, join(ids, wanted[launched]))
            link_launches(draft.correlation, rows[launched], launch)
    export.add_ranges()
    export.add_memory()
    if not mark_steps(draft, PROFILER_STEP):
        export.add_steps()
    draft.link = lambda trace: rules.with_launches(trace, trace.launch)


def _host_lane(global_tid: int) -> Lane:
    return rules.host_lane(str(global_tid >> 32), str(global_tid & 0xFFFFFFFF))


def _pool_name(pool: int) -> str:
    return f"npu:{pool // 2}" + (" (graph engine)" if pool % 2 else "")


class Export:
    def __init__(self, database: Database, draft: Draft) -> None:
        self.database, self.draft = database, draft
        self.strings = database.texts("STRING_IDS", "id! value!")
        self._types = API_TYPES | database.texts("ENUM_API_TYPE", "id name")
        columns = "startNs! endNs! deviceId connectionId globalTaskId taskType streamId"
        self._tasks = database.ints("TASK", columns)
        devices = self._tasks["deviceId"]
        self._device = max(int(devices[0]), 0) if devices.size else 0

    def _set_text(self, name: str, rows: Ints, ids: Ints, convert: Callable[[Any], Any]) -> None:
        set_coded(self.draft, name, rows, lambda id_: convert(self.strings.get(id_)), ids)

    def add_ops(self) -> Keyed:
        draft, table = self.draft, "PYTORCH_API"
        ops = self.database.ints(
            table,
            "startNs! endNs! globalTid connectionId name type "
            "sequenceNumber fwdThreadId inputShapes inputDtypes",
        )
        role = np.full(len(ops["type"]), Role.OP)
        for id_, type_ in self._types.items():
            role[ops["type"] == id_] = API_ROLES.get(type_, Role.OP)
        name = string_ids(draft, self.strings, ops["name"])
        lane = lane_ids(draft, _host_lane, ops["globalTid"])
        rows = add_slices(draft, table, ops["startNs"], ops["endNs"], name, lane, role)
        set_ints(draft, "sequence_number", rows, ops["sequenceNumber"])
        set_ints(draft, "fwd_thread_id", rows, ops["fwdThreadId"])
        self._set_text("input_dims", rows, ops["inputShapes"], rules.split_dims)
        self._set_text("input_type", rows, ops["inputDtypes"], rules.split_types)
        # An op's connectionId stands for a list of the ids that tasks have.
        links = self.database.ints("CONNECTION_IDS", "id connectionId")
        op, queued = (
            take(rows, join(np.where(role == wanted, ops["connectionId"], -1), links["id"]))
            for wanted in (Role.OP, Role.RUNTIME)
        )
        self._add_queue(queued[queued >= 0], links["connectionId"][queued >= 0])
        return op[op >= 0], links["connectionId"][op >= 0]

    def _add_queue(self, rows: Ints, ids: Ints) -> None:
        """An Enqueue and its Dequeue share an id."""
        draft = self.draft
        enqueues = draft.where_name(lambda name: name.startswith("Enqueue"))[rows]
        draft.call_kind[rows[enqueues]] = CallKind.ENQUEUE
        source = take(rows[enqueues], join(ids[enqueues], ids[~enqueues]))
        draft.set_flows(source[source >= 0], rows[~enqueues][source >= 0])
        category = draft.categories.id(rules.TASK_QUEUE)
        draft.flow_category_id = np.full(np.count_nonzero(source >= 0), category, np.int32)

    def add_calls(self) -> Keyed:
        draft, table = self.draft, "CANN_API"
        calls = self.database.ints(table, "startNs! endNs! globalTid connectionId name type")

        def name_of(id_: int, type_: int) -> str:
            prefix = CALL_PREFIXES.get(self._types.get(type_, ""), "")
            return prefix + self.strings.get(id_, UNNAMED)

        name = name_ids(draft, name_of, calls["name"], calls["type"])
        lane = lane_ids(draft, _host_lane, calls["globalTid"])
        rows = add_slices(draft, table, calls["startNs"], calls["endNs"], name, lane, Role.RUNTIME)
        return rows, calls["connectionId"]

    def add_ranges(self) -> None:
        draft, table = self.draft, "MSTX_EVENTS"
        ranges = self.database.ints(table, "startNs endNs globalTid message")
        start, end = ranges["startNs"], np.maximum(ranges["endNs"], ranges["startNs"])
        name = string_ids(draft, self.strings, ranges["message"])
        lane = lane_ids(draft, _host_lane, ranges["globalTid"])
        role = np.where(end > start, Role.ANNOTATION, Role.INSTANT)
        add_slices(draft, table, start, end, name, lane, role)

    def add_tasks(self) -> Keyed:
        draft, tasks = self.draft, self._tasks
        kernels = self.database.ints("COMPUTE_TASK_INFO", "globalTaskId! name")
        kernel = join(kernels["globalTaskId"], tasks["globalTaskId"])
        name_id = np.where(kernel >= 0, take(kernels["name"], kernel), tasks["taskType"])
        types, at = np.unique(tasks["taskType"], return_inverse=True)
        by_type = [rules.task_role(self.strings.get(id_, "")) for id_ in types.tolist()]
        role, kind = np.array(by_type, np.int64).reshape(-1, 2)[at].T
        # Collectives leave long tasks that are typed as kernels but have no kernel's row.
        unlisted = (kind == Kind.COMPUTE) & (kernel < 0)
        role[unlisted], kind[unlisted] = Role.DEVICE_ANNOTATION, Kind.NONE
        role[kernel >= 0], kind[kernel >= 0] = Role.WORK, Kind.COMPUTE
        if not len(kernels["name"]):
            detail = "the export has no COMPUTE_TASK_INFO"
            draft.diagnostics.add("launches_without_kernels", int(unlisted.sum()), detail=detail)
        name = string_ids(draft, self.strings, name_id)
        lane = lane_ids(
            draft,
            lambda device, stream: stream_lane(str(max(device, 0)), str(stream)),
            tasks["deviceId"],
            tasks["streamId"],
        )
        rows = add_slices(draft, "TASK", tasks["startNs"], tasks["endNs"], name, lane, role, kind)
        return rows, tasks["connectionId"]

    def add_collectives(self) -> Keyed:
        draft, table = self.draft, "COMMUNICATION_OP"
        ops = self.database.ints(
            table, "startNs! endNs! opName connectionId groupName count dataType deviceId rankSize"
        )
        piece = join(self._tasks["connectionId"], ops["connectionId"])
        device = take(self._tasks["deviceId"], piece, self._device)
        device = np.where(ops["deviceId"] != ABSENT, ops["deviceId"], device)
        lane = lane_ids(
            draft,
            lambda id_, group: Lane(str(id_), f"group {group}", f"group {group}", str(id_)),
            np.maximum(device, 0),
            np.unique(ops["groupName"], return_inverse=True)[1],
        )
        name = string_ids(draft, self.strings, ops["opName"])
        times = ops["startNs"], ops["endNs"]
        rows = add_slices(draft, table, *times, name, lane, Role.WORK, Kind.COMMUNICATION)
        set_ints(draft, "count", rows, ops["count"])
        set_ints(draft, "group_size", rows, ops["rankSize"])
        # Exports without the enumeration keep the type's name among the strings.
        types = self.database.texts("ENUM_HCCL_DATA_TYPE", "id name") or self.strings
        set_coded(draft, "data_type", rows, types.get, ops["dataType"])
        rules.describe_collectives(draft, rows)
        return rows, ops["connectionId"]

    def add_steps(self) -> None:
        """Without the framework's markers, the steps bracket the work on the device."""
        draft, table = self.draft, "STEP_TIME"
        steps = self.database.ints(table, "id startNs endNs")
        steps = where(steps, steps["endNs"] != ABSENT)  # the step in which the recording stopped
        name = name_ids(draft, "Step {}".format, steps["id"])
        lane = draft.lanes.id(Lane(str(self._device), "steps", "steps", str(self._device)))
        times = steps["startNs"], steps["endNs"]
        rows = add_slices(draft, table, *times, name, lane, Role.DEVICE_ANNOTATION)
        draft.set_arg("step", rows, steps["id"].tolist())

    def add_memory(self) -> None:
        """A row of OP_MEMORY is one block's life. Either end may lie outside the recording."""
        draft, table = self.draft, "OP_MEMORY"
        totals = [f"{end}Total{what}" for end in ("allocation", "release") for what in _TOTALS]
        blocks = self.database.ints(
            table, f"name size deviceId streamPtr allocationTime releaseTime {' '.join(totals)}"
        )
        blocks = where(blocks, blocks["size"] > 0)
        # The table names the op that allocated, but not its thread.
        ops = np.flatnonzero(draft.role == Role.OP)
        owner = string_ids(draft, self.strings, blocks["name"])
        op = as_of_join(draft.name_id[ops], draft.start_ns[ops], owner, blocks["allocationTime"])
        no_thread = draft.lanes.id(Lane("memory", "0", "memory"))
        blocks["lane"] = take(draft.lane_id[ops], op, no_thread)
        blocks["block"] = np.arange(len(op))
        # The graph engine has an allocator of its own, with its own totals. It names no stream.
        on_stream = blocks["streamPtr"] != ABSENT
        blocks["pool"] = 2 * np.maximum(blocks["deviceId"], 0) + (~on_stream & on_stream.any())
        for end, sign in (("allocation", 1), ("release", -1)):
            part = where(blocks, blocks[f"{end}Time"] > 0)
            time, name = part[f"{end}Time"], draft.names.id("[memory]")
            rows = add_slices(draft, table, time, time, name, part["lane"], Role.MEMORY)
            set_ints(draft, "bytes", rows, sign * part["size"], part["size"] > 0)
            set_ints(draft, "addr", rows, part["block"] + 1)
            for what in _TOTALS:
                set_ints(draft, f"total_{what.lower()}", rows, part[f"{end}Total{what}"])
            set_coded(draft, "allocator", rows, _pool_name, part["pool"])
