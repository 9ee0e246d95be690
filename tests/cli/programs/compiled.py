"""A compiled model, or a compiled training step, that prints what the compiler was given."""

import sys

import torch
from torch import nn

graph_sizes = []


def backend(graph, _):
    graph_sizes.append(len(graph.graph.nodes))
    return graph.forward


class Model(nn.Module):
    def __init__(self):
        super().__init__()
        self.first, self.second = nn.Linear(8, 8), nn.Linear(8, 1)

    def forward(self, batch):
        return self.second(self.first(batch).relu())


def train_step(batch):
    model(batch).sum().backward()
    optimizer.step()
    optimizer.zero_grad()


model = Model()
if sys.argv[1] == "train":
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
    step = torch.compile(train_step, backend=backend)
else:
    step = torch.compile(model, backend=backend, fullgraph=True)
for _ in range(12):
    step(torch.rand(4, 8))
print("graphs", graph_sizes)
