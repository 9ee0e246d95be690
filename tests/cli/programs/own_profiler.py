"""Eight steps under a GradScaler, which skips the seventh, and then a profiler of its own."""

import torch

model = torch.nn.Linear(8, 8)
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
scaler = torch.amp.GradScaler("cpu")
for step in range(8):
    loss = model(torch.rand(4, 8)).mean() * (float("inf") if step == 6 else 1)
    scaler.scale(loss).backward()
    scaler.step(optimizer)
    scaler.update()
    optimizer.zero_grad()
with torch.profiler.profile() as profiler:
    model(torch.rand(4, 8))
print("its own profiler saw", sum(e.name == "aten::addmm" for e in profiler.events()), "matmul")
