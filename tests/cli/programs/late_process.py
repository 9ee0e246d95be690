"""Two processes of mp.spawn with no process group. The second begins when the first has a trace."""

import time
from pathlib import Path

import torch


def evaluate(index):
    if index:
        while not Path("traces/record.json.gz").exists():
            time.sleep(0.05)
        time.sleep(1)
    model = torch.nn.Linear(8, 8)
    while True:
        model(torch.rand(8))


if __name__ == "__main__":
    torch.multiprocessing.start_processes(evaluate, nprocs=2, start_method="fork")
