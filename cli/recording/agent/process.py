"""Facts about the process that the agent is in: its rank, its devices and its signals."""

from __future__ import annotations

import contextlib
import os
import signal
import sys
import threading
from collections.abc import Iterable, Iterator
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


def accelerators(torch: Any, parameters: Iterable[Any]) -> list[Any]:
    """The devices that hold `parameters`. Waiting for any other would create a context on it."""
    devices = {parameter.device for parameter in parameters}
    devices = {d for d in devices if d.type not in ("cpu", "meta")}
    if not devices and torch.cuda.is_initialized():  # the optimizer is offloaded to the host
        devices = {torch.device("cuda", torch.cuda.current_device())}
    return list(devices)


def synchronize(torch: Any, devices: Iterable[Any]) -> None:
    for device in devices:
        backend = getattr(torch, device.type, None)
        if device.type == "mps":  # there is one, and its function takes no argument
            torch.mps.synchronize()
        elif backend is not None and hasattr(backend, "synchronize"):
            backend.synchronize(device)


@contextlib.contextmanager
def signals_deferred() -> Iterator[None]:
    """Deliver Ctrl-C and SIGTERM after the block, so that they do not cost the trace."""
    received: list[int] = []
    handlers = {}
    if threading.current_thread() is threading.main_thread():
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
