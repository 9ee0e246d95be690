"""Producers that differ from a plain Chrome trace in only a rule or two."""

import re

import numpy as np

from tracegraph.core.model import Kind, Lane, Role
from tracegraph.parsers.columns import Signature, label
from tracegraph.parsers.dialects.chrome import (
    Chrome,
    Placement,
    mapping,
    mark_steps,
    set_correlation,
)
from tracegraph.parsers.dialects.kineto import PROFILER_STEP
from tracegraph.parsers.draft import Draft
from tracegraph.parsers.events import Events


def _work(event: Signature, device: str, name: str, kind: Kind = Kind.COMPUTE) -> Placement:
    return Placement(Role.WORK, Lane(device, event.tid, f"stream {event.tid}", device), name, kind)


class Paddle(Chrome):
    format = "paddle"
    args = Chrome.args | {"correlation_id", "place", "increase_bytes"}
    args |= {"current_allocated", "current_reserved"}

    @classmethod
    def matches(cls, events: Events) -> bool:
        version = events.metadata.get("schemaVersion")
        return "ProfileStep" in events.categories or (isinstance(version, str) and "." in version)

    def place(self, event: Signature) -> Placement:
        name = re.sub(r"\[[0-9.]+ ?[mun]?s\]$", "", event.name)
        if event.category in ("Kernel", "Memcpy", "Memset"):
            kind = Kind.COMPUTE if event.category == "Kernel" else Kind.MEMORY
            return _work(event, event.pid, name, kind)
        role = Role.RUNTIME if event.category == "CudaRuntime" else Role.OP
        if event.category in ("Forward", "Backward", "Optimization", "Dataloader"):
            role = Role.ANNOTATION
        # One thread is drawn as two lanes, "N(Python)" and "N(C++)".
        return Placement(role, Lane(event.pid, re.sub(r"\(.*\)$", "", event.tid)), name)

    def refine(self, draft: Draft) -> None:
        linked = (draft.role == Role.RUNTIME) | (draft.role == Role.WORK)
        set_correlation(draft, "correlation_id", np.flatnonzero(linked))
        mark_steps(draft, r"ProfileStep#([0-9]{1,18})")
        memory = np.flatnonzero(self.events.where(lambda s: s.category in ("Allocate", "Free")))
        draft.role[memory] = Role.MEMORY
        for ours, theirs in (
            ("allocator", "place"),
            ("bytes", "increase_bytes"),
            ("total_allocated", "current_allocated"),
            ("total_reserved", "current_reserved"),
        ):
            draft.set_arg(ours, memory, draft.arg(theirs))


class OnnxRuntime(Chrome):
    format = "onnxruntime"
    args = Chrome.args | {"stream"}

    @classmethod
    def matches(cls, events: Events) -> bool:
        return "Session" in events.categories or {"Node", "Kernel"} <= events.categories

    def place(self, event: Signature) -> Placement:
        if event.category != "Kernel":
            return super().place(event)
        copy = event.name.lower().startswith(("memcpy", "memset"))
        return _work(event, "0", event.name, Kind.MEMORY if copy else Kind.COMPUTE)

    def refine(self, draft: Draft) -> None:
        draft.move_to_lanes(
            np.flatnonzero(draft.role == Role.WORK),
            ["stream"],
            lambda lane, stream: Lane("0", label(stream), f"stream {label(stream)}", "0"),
        )
        mark_steps(draft, "model_run")


class LegacyAutograd(Chrome):
    format = "torch-autograd"

    @classmethod
    def matches(cls, events: Events) -> bool:
        return any(s.pid.lower() in ("cpu functions", "cuda functions") for s in events.signatures)

    def place(self, event: Signature) -> Placement:
        if event.pid.lower() == "cuda functions":
            return _work(event, event.tid or "0", event.name)
        return super().place(event)

    def refine(self, draft: Draft) -> None:
        draft.diagnostics.add("operator_ranges", int(np.count_nonzero(draft.role == Role.WORK)))
        mark_steps(draft, PROFILER_STEP)


class Proton(Chrome):
    format = "proton"

    @classmethod
    def matches(cls, events: Events) -> bool:
        slices = [s for s in events.signatures if s.phase == "X"]
        return (
            "schemaVersion" not in events.metadata
            and bool(slices)
            and all((s.category == "kernel" and not s.pid) or "CTA" in s.pid for s in slices)
        )

    def place(self, event: Signature) -> Placement:
        # With a core and block for a pid, the slices are scopes inside one kernel.
        return super().place(event) if event.pid else _work(event, "0", event.name)


class VizTracer(Chrome):
    format = "viztracer"

    @classmethod
    def matches(cls, events: Events) -> bool:
        return "viztracer_metadata" in events.metadata

    def refine(self, draft: Draft) -> None:
        if mapping(self.events.metadata["viztracer_metadata"]).get("overflow") is True:
            draft.diagnostics.add("failed_capture", detail="raise VizTracer's --tracer_entries")


class Clang(Chrome):
    format = "clang"

    @classmethod
    def matches(cls, events: Events) -> bool:
        return "beginningOfTime" in events.metadata

    def place(self, event: Signature) -> Placement:
        summary = event.name.startswith("Total ")
        return Placement(
            Role.BOOKKEEPING if summary else Role.OP, self.host_lane(event), event.name
        )
