"""An endless loop with gradient accumulation, a scheduler, and a module in DataLoader workers."""

import sys

import torch
from torch import nn


class Samples(torch.utils.data.Dataset):
    def __init__(self):
        self.embed = nn.Linear(4, 32)

    def __len__(self):
        return 10**6

    @torch.no_grad()
    def __getitem__(self, index):
        return self.embed(torch.rand(4))


if __name__ == "__main__":
    model = nn.Sequential(nn.Linear(32, 64), nn.ReLU(), nn.Linear(64, 1))
    optimizer = torch.optim.AdamW(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 3)
    loader = torch.utils.data.DataLoader(
        Samples(), batch_size=16, num_workers=1, multiprocessing_context=sys.argv[1]
    )
    for number, batch in enumerate(loader, 1):
        model(batch).square().mean().backward()
        if number % 2 == 0:
            optimizer.step()
            scheduler.step()
            optimizer.zero_grad()
            print("updated", number // 2)
