"""Ascend NPUs: torch_npu's trace_view.json, and msprof's JSON."""

import re
from dataclasses import replace

import numpy as np

from tracegraph.core.base.arrays import Ints
from tracegraph.core.base.text import natural_key
from tracegraph.core.model.recording import Lane
from tracegraph.core.model.trace import Trace
from tracegraph.core.semantics.calls import CallKind
from tracegraph.core.semantics.markers import PROFILER_STEP
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.edits import (
    derive_arg,
    discard,
    mark_steps,
    set_correlation,
    stream_lane,
)
from tracegraph.parsers.build.times import NO_TIME, to_ns
from tracegraph.parsers.build.values import label
from tracegraph.parsers.chrome.columns import Signature
from tracegraph.parsers.chrome.dialect import Chrome, Placement
from tracegraph.parsers.chrome.events import Events
from tracegraph.parsers.producers.ascend import rules

HARDWARE, STEP_TRACE = "Ascend Hardware", "Step Trace"
COLLECTIVES = ("HCCL", "Communication")
HOST = ("Python", "CANN")
HOST_ROLES = {
    "python_function": Role.PYTHON,
    "user_annotation": Role.ANNOTATION,
    "enqueue": Role.RUNTIME,
    "dequeue": Role.RUNTIME,
}
# Arrows from a launch to its task: from the framework's op, and from the CANN call.
FROM_OP, FROM_CALL = "async_npu", "HostToDevice"
NO_MODEL = 4294967295  # single operators, outside any compiled graph

_MODEL = re.compile(r"Model ID: ?(\d+)")
_ITERATION = re.compile(r"Iteration ([0-9]{1,18})")
_PHASES = {"step_forward_backward_ns": "FP_BP Time {}", "step_refresh_ns": "Iteration Refresh {}"}


class Ascend(Chrome):
    format = "ascend"
    vendor = rules.VENDOR
    args = Chrome.args | {"labels", "connection_id", "model_id", "count", "data_type", "rank_size"}
    args |= {"fp_start", "bp_end"}
    allows_unfinished = False

    def __init__(self, events: Events) -> None:
        super().__init__(events)
        rows = np.flatnonzero(events.where(lambda s: s.phase == "M" and s.name == "process_labels"))
        self._labels = {
            events.signatures[events.signature[row]].pid: label(text)
            for row, text in zip(rows.tolist(), events.arg("labels").values(rows), strict=True)
        }
        self._devices = {pid: self._device(pid) for pid in events.process_names}
        # CANN is drawn as a process of its own, but its calls are made inside the ops of Python's.
        self._process_of_thread = {
            s.tid: s.pid for s in events.signatures if self._process(s) == "Python"
        }

    @classmethod
    def matches(cls, events: Events) -> bool:
        names = set(events.process_names.values())
        if names & {HARDWARE, STEP_TRACE, "CANN"} or FROM_OP in events.categories:
            return True
        return not events.metadata and "Python" in names and "cpu_op" in events.categories

    def _process(self, event: Signature) -> str:
        return self.events.process_names.get(event.pid, "")

    def _device(self, pid: str) -> str:
        if labelled := re.fullmatch(r"NPU ?(\d+)", self._labels.get(pid, "")):
            return labelled[1]
        # Newer pids pack the system's pid (from bit 10), a sort index and the device (5 bits).
        names = self.events.process_names
        numbers = {other: int(other) for other in names if re.fullmatch(r"[0-9]{1,18}", other)}
        owner = numbers.get(pid, 0) >> 10
        related = (p != pid and owner in (n, n >> 10) for p, n in numbers.items())
        if owner and any(related):
            return str(numbers[pid] & 31)
        alike = sorted((other for other in names if names[other] == names[pid]), key=natural_key)
        return str(alike.index(pid))

    def place(self, event: Signature) -> Placement:
        process, name = self._process(event), event.name
        thread = self.events.thread_names.get((event.pid, event.tid), "")
        device = self._devices.get(event.pid, "0")
        if process in (HARDWARE, STEP_TRACE) and (model := _MODEL.search(thread)):
            return Placement(Role.DEVICE_ANNOTATION, rules.model_lane(device, model[1]), name)
        if process == HARDWARE:
            role, kind = rules.task_role(name)
            lane = stream_lane(device, thread.removeprefix("Stream ") or event.tid)
            return Placement(role, lane, name, kind)
        if process in COLLECTIVES:
            group = thread.removesuffix(" Communication").lower() or event.tid
            lane = Lane(device, group, thread, device)
            if "Communication" in thread or (name.startswith("hcom_") and "Plane" not in thread):
                return Placement(Role.WORK, lane, name, Kind.COMMUNICATION)
            return Placement(Role.BOOKKEEPING, lane, name)
        if process in HOST or event.category == "cpu_op":
            role = HOST_ROLES.get(event.category, Role.RUNTIME if process == "CANN" else Role.OP)
            owner = self._process_of_thread.get(event.tid) if process == "CANN" else None
            return Placement(role, rules.host_lane(owner or event.pid, event.tid), name)
        on_npu = self._labels.get(event.pid, "").startswith("NPU")
        derived = on_npu or process in ("Overlap Analysis", STEP_TRACE)
        role = Role.BOOKKEEPING if derived else Role.ANNOTATION
        return Placement(role, self.host_lane(event), name)

    def keeps_flow(self, event: Signature) -> bool:
        return event.category in (FROM_OP, FROM_CALL, "fwdbwd", rules.TASK_QUEUE)

    def refine(self, draft: Draft) -> None:
        discard(draft, draft.role == Role.BOOKKEEPING)
        ops = np.flatnonzero(draft.role == Role.OP)
        derive_arg(draft, "input_dims", "input_dims", ops, rules.split_dims)
        derive_arg(draft, "input_type", "input_type", ops, rules.split_types)
        collectives = np.flatnonzero(draft.kind == Kind.COMMUNICATION)
        rules.describe_collectives(draft, collectives)
        draft.set_arg("group_size", collectives, draft.arg("rank_size"))
        enqueues = self.events.where(lambda s: s.category == "enqueue" and s.phase == "X")
        draft.call_kind[enqueues] = CallKind.ENQUEUE
        # Tie each piece of work to its graph, so that models that run side by side stay apart.
        work = np.flatnonzero(draft.role == Role.WORK)
        work = work[~np.isin(draft.arg("model_id").ints(work), (-1, NO_MODEL))]
        derive_arg(draft, "step_model", "model_id", work, str)
        linked = np.flatnonzero((draft.role >= Role.RUNTIME) & (draft.role <= Role.WAIT))
        set_correlation(draft, "connection_id", linked)
        mark_steps(draft, PROFILER_STEP)
        _mark_iterations(draft)

    def link(self, trace: Trace) -> Trace:
        """A task's launch is the op that its arrow comes from, else the CANN call."""
        by_op, by_call = (rules.arrow_sources(trace, kind) for kind in (FROM_OP, FROM_CALL))
        # In some versions the connection ids of tasks and of calls are unrelated.
        drawn = by_call >= 0
        trusted = 2 * np.count_nonzero(trace.launch[drawn] == by_call[drawn]) >= drawn.sum()
        linked = rules.with_launches(trace, by_op, by_call, *([trace.launch] if trusted else []))
        other = ~(rules.arrows(trace, FROM_OP) | rules.arrows(trace, FROM_CALL))
        return replace(
            linked,
            flow_source=trace.flow_source[other],
            flow_target=trace.flow_target[other],
            flow_category_id=trace.flow_category_id[other],
        )


def _mark_iterations(draft: Draft) -> None:
    """msprof's `Iteration N` slices, with the phases that are drawn beside them."""
    on_model = draft.where_lane(lambda lane: lane.thread.startswith("model "))
    timed = (draft.start_ns != NO_TIME) & (draft.duration_ns >= 0)
    rows = np.flatnonzero(on_model & timed & (draft.role == Role.DEVICE_ANNOTATION))
    slices = zip(draft.lane_id[rows].tolist(), draft.name_id[rows].tolist(), strict=True)
    keys = [(lane, draft.names.values[name]) for lane, name in slices]
    durations = dict(zip(keys, draft.duration_ns[rows].tolist(), strict=True))
    numbered = [(lane, _ITERATION.fullmatch(name)) for lane, name in keys]
    markers = rows[np.array([match is not None for _, match in numbered], bool)]
    steps = [(lane, int(match[1])) for lane, match in numbered if match]
    draft.set_arg("step", markers, [number for _, number in steps])
    models = [draft.lanes.values[lane].thread.removeprefix("model ") for lane, _ in steps]
    draft.set_arg("step_model", markers, models)
    for (arg, name), stated in zip(_PHASES.items(), _stated_phases(draft, markers), strict=True):
        drawn = [durations.get((lane, name.format(number))) for lane, number in steps]
        draft.set_arg(arg, markers[stated >= 0], stated[stated >= 0].tolist())
        draft.set_arg(arg, markers, drawn)


def _stated_phases(draft: Draft, markers: Ints) -> tuple[Ints, Ints]:
    """The phases by the markers' own args, where those are times inside the marker; else -1."""
    forward = to_ns(list(map(label, draft.arg("fp_start").values(markers))))
    backward = to_ns(list(map(label, draft.arg("bp_end").values(markers))))
    start = draft.start_ns[markers]
    end = start + draft.duration_ns[markers]
    ended = (backward > 0) & (start <= backward) & (backward <= end)
    begun = ended & (forward > 0) & (start <= forward) & (forward <= backward)
    return np.where(begun, backward - forward, -1), np.where(ended, end - backward, -1)
