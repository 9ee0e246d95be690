"""Eight steps on a thread, which then ends, or as a daemon sleeps while the process exits."""

import sys
import threading

import torch

is_daemon = sys.argv[1] == "daemon"
trained = threading.Event()


def train():
    model = torch.nn.Linear(8, 8)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    for _ in range(8):
        model(torch.rand(4, 8)).sum().backward()
        optimizer.step()
    trained.set()
    if is_daemon:
        threading.Event().wait()


threading.Thread(target=train, daemon=is_daemon).start()
trained.wait()
