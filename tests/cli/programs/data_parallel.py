"""An endless DistributedDataParallel loop on gloo."""

import torch
from torch import distributed, nn

distributed.init_process_group("gloo")
model = nn.parallel.DistributedDataParallel(nn.Linear(64, 64))
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
while True:
    model(torch.rand(8, 64)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
