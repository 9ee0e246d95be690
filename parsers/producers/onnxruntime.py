"""ONNX Runtime's profile."""

import numpy as np

from tracegraph.core.semantics.roles import Kind, Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.edits import mark_steps, stream_lane
from tracegraph.parsers.build.values import label
from tracegraph.parsers.chrome.columns import Signature
from tracegraph.parsers.chrome.dialect import Chrome, Placement, work_placement
from tracegraph.parsers.chrome.events import Events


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
        return work_placement(event, "0", event.name, Kind.MEMORY if copy else Kind.COMPUTE)

    def refine(self, draft: Draft) -> None:
        work = np.flatnonzero(draft.role == Role.WORK)
        draft.move_to_lanes(work, ["stream"], lambda _, stream: stream_lane("0", label(stream)))
        mark_steps(draft, "model_run")
