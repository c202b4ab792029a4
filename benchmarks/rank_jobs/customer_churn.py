"""Predict subscription churn from account features with a residual MLP."""

import argparse
from contextlib import nullcontext

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP


class Residual(nn.Module):
    def __init__(self, width):
        super().__init__()
        self.net = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, width), nn.GELU(), nn.Linear(width, width))

    def forward(self, x):
        return x + self.net(x)


def make_accounts(rows, features, seed):
    weights = torch.randn(features, generator=torch.Generator().manual_seed(0))
    x = torch.randn(rows, features, generator=torch.Generator().manual_seed(seed))
    return x, (x @ weights + x[:, 0] * x[:, 1] > 4).float()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--steps", type=int, default=80)
    parser.add_argument("--accum", type=int, default=4)
    parser.add_argument("--micro-batch", type=int, default=768)
    parser.add_argument("--width", type=int, default=256)
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)

    x, y = make_accounts(20_000, 48, seed=rank + 1)
    blocks = [Residual(args.width) for _ in range(3)]
    model = DDP(nn.Sequential(nn.Linear(48, args.width), *blocks, nn.Linear(args.width, 1)))
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)
    criterion = nn.BCEWithLogitsLoss()

    for step in range(args.steps):
        total = 0.0
        for micro in range(args.accum):
            rows = torch.randint(len(x), (args.micro_batch,))
            with nullcontext() if micro == args.accum - 1 else model.no_sync():
                loss = criterion(model(x[rows]).squeeze(1), y[rows]) / args.accum
                loss.backward()
            total += loss.item()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 20 == 0:
            print(f"step {step}: loss {total:.4f}")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
