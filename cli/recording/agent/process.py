"""Facts about the process that the agent is in: its rank, its state and its signals."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterator
from typing import Any

from .protocol import Status


def _number_in_environment(name: str) -> int | None:
    text = os.environ.get(name, "")
    return int(text) if text.isdecimal() else None


def fill_in_rank(torch: Any, status: Status) -> None:
    """What was found earlier is kept: a program destroys its process group before it exits."""
    distributed = torch.distributed
    if distributed.is_available() and distributed.is_initialized():
        status.rank, status.world_size = distributed.get_rank(), distributed.get_world_size()
        status.in_process_group = True
    elif status.rank is None:
        status.rank = _number_in_environment("RANK")
        status.world_size = _number_in_environment("WORLD_SIZE")
    status.local_world_size = _number_in_environment("LOCAL_WORLD_SIZE")


def is_loader_worker() -> bool:
    data = sys.modules.get("torch.utils.data")
    return data is not None and data.get_worker_info() is not None


def is_in_backward(torch: Any) -> bool:
    return bool(torch._C._current_graph_task_id() != -1)


def is_capturing_cuda_graph(torch: Any) -> bool:
    return bool(torch.cuda.is_initialized() and torch.cuda.is_current_stream_capturing())


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Deliver Ctrl-C and SIGTERM after the block, so that they do not cost the trace."""
    received: list[int] = []
    handlers = {}
    if threading.get_ident() == threading.main_thread().ident:
        for name in (signal.SIGINT, signal.SIGTERM):
            if signal.getsignal(name) is not None:  # one set from C could not be put back
                handlers[name] = signal.signal(name, lambda number, _: received.append(number))
    try:
        yield
    finally:
        for name, handler in handlers.items():
            signal.signal(name, handler)
        for number in dict.fromkeys(received):
            signal.raise_signal(number)
