"""Keeps the agent out of what torch.compile sees, without importing it: that takes seconds."""

from __future__ import annotations

from typing import Any


class Dynamo:
    def __init__(self, torch: Any) -> None:
        self._frames = torch._C._dynamo.eval_frame
        self.is_compiling = getattr(torch.compiler, "is_compiling", None) or (
            torch._utils.is_compiling
        )
        # Given None it turns compilation off on this thread, and returns what turns it on again.
        self.set_eval_frame = self._frames.set_eval_frame

    def never_compile(self, function: Any) -> None:
        """After a graph break, run `function` as it is, and still compile what it calls."""
        frames = self._frames
        if hasattr(frames, "_FrameExecStrategy"):
            action = frames._FrameAction
            strategy = frames._FrameExecStrategy(action.SKIP, action.DEFAULT)
            frames.set_code_exec_strategy(function.__code__, strategy)
        else:
            frames.skip_code(function.__code__)
