"""Where tasks run: in this process, in local worker processes, or on a Dask cluster."""

import operator
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

from tracegraph.core.base.errors import TracegraphError
from tracegraph.core.base.extras import require

T = TypeVar("T")

CONNECT_SECONDS = 5
WORKER_WAIT_SECONDS = 60

# Each task's position and result, as they finish.
Finished = Generator[tuple[int, T], None, None]


def in_process(tasks: Sequence[Callable[[], T]]) -> Finished[T]:
    for index, task in enumerate(tasks):
        yield index, task()


def local_workers(jobs: int, tasks: Sequence[Callable[[], T]]) -> Finished[T]:
    from concurrent.futures import as_completed

    from tracegraph.parsers.run.pool import WorkerPool, can_start_workers

    if not can_start_workers():
        yield from in_process(tasks)
        return
    with WorkerPool(min(jobs, len(tasks))) as pool:
        futures = {pool.submit(task): index for index, task in enumerate(tasks)}
        for future in as_completed(futures):
            yield futures.pop(future), future.result()


def dask_cluster(address: str, tasks: Sequence[Callable[[], T]]) -> Finished[T]:
    """Dask runs a task again elsewhere if its worker dies."""
    distributed = require("distributed", "cluster", "--scheduler")
    try:
        client = distributed.Client(address, timeout=CONNECT_SECONDS, set_as_default=False)
    except (OSError, ValueError):
        raise TracegraphError(
            f"no Dask scheduler answers at {address}. Check the address that "
            "`dask scheduler` printed, or drop --scheduler to run here."
        ) from None
    with client:
        try:
            client.wait_for_workers(1, timeout=WORKER_WAIT_SECONDS)
            futures = client.map(operator.call, list(tasks), pure=False)
            position = {future.key: index for index, future in enumerate(futures)}
            for future in distributed.as_completed(futures, loop=client.loop):
                yield position[future.key], future.result()
        except Exception as error:  # Dask passes on whatever went wrong on a worker
            raise TracegraphError(
                f"the Dask cluster at {address} failed: {type(error).__name__}: {error}. "
                "It needs workers with this version of tracegraph and these files."
            ) from error
