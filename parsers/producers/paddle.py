"""PaddlePaddle's profiler."""

import re

import numpy as np

from tracegraph.core.model.recording import Lane
from tracegraph.core.semantics.frameworks import PADDLE
from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.edits import mark_steps, set_correlation
from tracegraph.parsers.chrome.columns import Signature
from tracegraph.parsers.chrome.dialect import Chrome, Placement, work_placement
from tracegraph.parsers.chrome.events import Events


class Paddle(Chrome):
    format = "paddle"
    framework = PADDLE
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
            return work_placement(event, event.pid, name, kind)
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
