"""What XLA's lines and stats mean, in an xplane and in its JSON export alike."""

import re
from collections.abc import Collection, Iterable
from typing import Any, NamedTuple

import numpy as np

from tracegraph.core.base.arrays import Ints, as_of_join, factorize, groups, take
from tracegraph.core.model.args import ArgColumn, as_int
from tracegraph.core.model.recording import Lane
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.edits import derive_arg, element_type, set_correlation, stream_lane
from tracegraph.parsers.build.times import NO_TIME
from tracegraph.parsers.build.values import label
from tracegraph.parsers.producers.xla import allocators
from tracegraph.parsers.producers.xla.loops import open_loops

# Where work states its name scope, the most trusted last: TensorFlow's, JAX's on a GPU, the rest.
_SCOPE_ARGS = ("level_0", "name", "tf_op")
# The stats that the rules read.
ARGS = allocators.ARGS.union(
    _SCOPE_ARGS,
    ("correlation_id", "step_num", "run_id", "device_ordinal", "shape"),
    ("kernel_details", "memcpy_details", "memset_details", "hlo_category"),
)

DEVICE = re.compile(r"(?P<host>[^/]*)/device:(?P<type>[A-Z_]+):(?P<index>\d+)(?P<core>[^(]*).*")
_STREAM = re.compile(r"Stream #(\d+)")
# A TPU has no streams. Its work is the first of these lanes that it has.
_FINEST_LANES = ("XLA Ops", "TensorFlow Ops")
_COLLECTIVES = {
    "all-reduce": "allreduce",
    "all-gather": "allgather",
    "reduce-scatter": "reduce_scatter",
    "all-to-all": "all_to_all",
    "collective-permute": "collective_permute",
}
_COPY_CATEGORIES = ("copy-start", "copy-done")


class Device(NamedTuple):
    name: str
    type: str
    work_line: str | None  # of a TPU

    @classmethod
    def of(cls, plane: str, lines: Collection[str]) -> "Device | None":
        """From the names of a plane and of its lines that have events. None for the host."""
        match = DEVICE.fullmatch(plane)
        if not match or match["type"] == "CPU":
            return None
        type_, index = match["type"], match["index"]
        parts = match["host"], index if type_ in ("GPU", "TPU") else f"{type_}:{index}"
        finest = next((line for line in _FINEST_LANES if line in lines and type_ == "TPU"), None)
        return cls(" ".join(" ".join((*parts, match["core"])).split()), type_, finest)

    def place(self, line: str) -> tuple[Role, Lane]:
        if stream := _STREAM.match(line):
            return Role.WORK, stream_lane(self.name, stream[1])
        role = Role.WORK if line == self.work_line else Role.DEVICE_ANNOTATION
        return role, Lane(self.name, line, line, self.name)


def is_python_frame(name: str) -> bool:
    return name.startswith("$")


def vendor_of(devices: Iterable[Device], kernel_details: ArgColumn) -> str | None:
    if any(device.type == "TPU" for device in devices):
        return "TPU"
    # Of the GPU tracers, only CUPTI's counts a kernel's registers.
    cupti = any(re.search(r"regs:[1-9]", text) for text in kernel_details.table or ())
    return "NVIDIA GPU" if cupti else None


def refine(draft: Draft) -> None:
    """Find the launches, copies, collectives, name scopes, allocations and steps."""
    allocators.mark_events(draft)
    ops, work = (np.flatnonzero(draft.role == role) for role in (Role.OP, Role.WORK))
    calls = ops[draft.arg("correlation_id").has(ops)]
    draft.role[calls] = Role.RUNTIME
    set_correlation(draft, "correlation_id", np.concatenate([calls, work]))
    _link_programs(draft, ops, work)
    _describe_work(draft, work)
    ops = np.flatnonzero(draft.role == Role.OP)
    derive_arg(draft, "input_dims", "shape", ops, lambda text: _shapes(text)[0])
    derive_arg(draft, "input_type", "shape", ops, lambda text: _shapes(text)[1])
    markers = ops[draft.arg("step_num").has(ops)]
    draft.role[markers] = Role.ANNOTATION
    draft.set_arg("step", markers, np.maximum(draft.arg("step_num").ints(markers), -1).tolist())
    if not markers.size:
        _mark_device_steps(draft)
    if draft.header.vendor == "TPU":
        draft.complete = open_loops


def _name_scope(text: Any) -> str | None:
    """ "jit(f)/mlp/dot_general:" and "dense/MatMul:MatMul" end in the op's type, if it has one."""
    scope = re.sub(r"(?<!:):\w*$", "", label(text).partition("#")[0])
    return scope if "/" in scope else None


def _shapes(text: Any) -> tuple[list[list[int]] | None, list[str] | None]:
    """TensorFlow writes an op's inputs as "(half[4,16];int32[])"."""
    if not (isinstance(text, str) and text.startswith("(") and "[" in text):
        return None, None
    inputs = [part.partition("[") for part in text.strip("()").split(";")]
    dims = [[int(size) for size in re.findall(r"[0-9]{1,18}", part[2])] for part in inputs]
    return dims, [element_type(part[0]) for part in inputs]


def _size(details: Any) -> int | None:
    match = re.search(r"\b(?:size|num_bytes):(\d+)", label(details))
    return as_int(match[1]) if match else None


def _collective(category: Any) -> str | None:
    return _COLLECTIVES.get(re.sub(r"-(start|done)$", "", label(category)))


def _describe_work(draft: Draft, work: Ints) -> None:
    for details in ("memcpy_details", "memset_details"):
        draft.kind[work[draft.arg(details).has(work)]] = Kind.MEMORY
        derive_arg(draft, "bytes", details, work, _size)
    category = draft.arg("hlo_category")
    hlo = work[category.has(work)]
    for code, at in groups(category.codes(hlo)):
        if category.decode(code) in _COPY_CATEGORIES:
            draft.kind[hlo[at]] = Kind.MEMORY
    derive_arg(draft, "collective_name", "hlo_category", work, _collective)
    for name in _SCOPE_ARGS:
        derive_arg(draft, "name_scope", name, work, _name_scope)
    # Numbers are exported as text.
    for name in ("model_flops", "raw_bytes_accessed"):
        derive_arg(draft, name, name, work, as_int)


def _link_programs(draft: Draft, ops: Ints, work: Ints) -> None:
    """A TPU is sent whole programs. An op's launch is the host's first event for its run."""
    run, work = draft.arg("run_id"), work[draft.correlation[work] < 0]
    programs = run.rows[draft.role[run.rows] == Role.DEVICE_ANNOTATION]
    calls = ops[run.has(ops) & (draft.start_ns[ops] != NO_TIME)]
    if not (programs.size and calls.size):
        return
    device = np.array([as_int(lane.device) or 0 for lane in draft.lanes.values])[draft.lane_id]
    device[calls] = draft.arg("device_ordinal").ints(calls)
    calls = calls[np.argsort(draft.start_ns[calls], kind="stable")]
    rows = np.concatenate([calls, programs])
    group, first = factorize(run.codes(rows), device[rows])
    first = first[group[len(calls) :]]
    launch = np.where(first < len(calls), rows[first], -1)
    process = np.unique([lane.process for lane in draft.lanes.values], return_inverse=True)[1]
    owner, start = process[draft.lane_id], draft.start_ns
    around = as_of_join(owner[programs], start[programs], owner[work], start[work])
    inside = start[work] <= take(start[programs] + draft.duration_ns[programs], around)
    launch = np.where(inside, take(launch, around), -1)
    work, launch = work[launch >= 0], launch[launch >= 0]
    draft.role[launch] = Role.RUNTIME
    draft.correlation[work] = draft.correlation[launch] = launch + draft.correlation.max() + 1


def _mark_device_steps(draft: Draft) -> None:
    """Every device draws a step on its own `Steps` lane. Together they are one iteration."""
    on_steps = draft.where_lane(lambda lane: lane.thread.split(" - ")[0] == "Steps")
    timed = (draft.start_ns != NO_TIME) & (draft.duration_ns >= 0)
    rows = np.flatnonzero(on_steps & timed & (draft.role == Role.DEVICE_ANNOTATION))
    names = draft.names.values
    matches = (re.search(r"([0-9]{1,18})$", names[name]) for name in draft.name_id[rows])
    number = np.array([int(match[1]) if match else -1 for match in matches], np.int64)
    if (number >= 0).all() and len(factorize(draft.lane_id[rows], number)[1]) == len(rows):
        order = np.argsort(draft.start_ns[rows], kind="stable")
        rows, number = rows[order], number[order]
        step, first = factorize(number)
        end = draft.start_ns[rows[first]]
        np.maximum.at(end, step, draft.start_ns[rows] + draft.duration_ns[rows])
        draft.duration_ns[rows[first]] = end - draft.start_ns[rows[first]]
        first = first[np.argsort(rows[first])]
        rows, number = rows[first], number[first]
    draft.set_arg("step", rows, number.tolist())
