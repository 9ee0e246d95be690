"""Two gloo ranks with DataLoader workers, which save in every way when they end."""

import atexit
import os
import signal
import sys
from pathlib import Path

import torch
from torch import distributed, nn


def save(*_):
    Path(f"saved{os.getpid()}").touch()


def note_pid(*_):
    Path(f"pid.{os.getpid()}").touch()


def train(rank, rendezvous):
    note_pid()
    signal.signal(signal.SIGTERM, save)
    atexit.register(save)
    distributed.init_process_group("gloo", rendezvous, rank=rank, world_size=2)
    model = nn.parallel.DistributedDataParallel(nn.Linear(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    with open(f"log{rank}", "w") as log:
        print("start", file=log)  # still buffered when the worker is forked
        loader = torch.utils.data.DataLoader(
            torch.rand(1000, 8),
            num_workers=1,
            worker_init_fn=note_pid,
            multiprocessing_context="fork",
        )
        try:
            for step, batch in enumerate(loader):
                model(batch).sum().backward()
                print(step, file=log)
                optimizer.step()
        finally:
            save()


if __name__ == "__main__":
    if sys.argv[1] == "torchrun":
        train(int(os.environ["RANK"]), "env://")
    else:
        try:
            torch.multiprocessing.spawn(train, (Path("store").absolute().as_uri(),), nprocs=2)
        finally:
            save()
