"""torch.autograd.profiler, from before Kineto."""

import numpy as np

from tracegraph.core.semantics.frameworks import PYTORCH
from tracegraph.core.semantics.markers import PROFILER_STEP
from tracegraph.core.semantics.roles import Role
from tracegraph.parsers.build.draft import Draft
from tracegraph.parsers.build.edits import mark_steps
from tracegraph.parsers.chrome.columns import Signature
from tracegraph.parsers.chrome.dialect import Chrome, Placement, work_placement
from tracegraph.parsers.chrome.events import Events


class LegacyAutograd(Chrome):
    format = "torch-autograd"
    framework = PYTORCH
    work_nests = True

    @classmethod
    def matches(cls, events: Events) -> bool:
        return any(s.pid.lower() in ("cpu functions", "cuda functions") for s in events.signatures)

    def place(self, event: Signature) -> Placement:
        if event.pid.lower() == "cuda functions":
            return work_placement(event, event.tid or "0", event.name)
        return super().place(event)

    def refine(self, draft: Draft) -> None:
        draft.diagnostics.add("operator_ranges", int(np.count_nonzero(draft.role == Role.WORK)))
        mark_steps(draft, PROFILER_STEP)
