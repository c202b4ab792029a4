"""Day-ahead electricity load forecasting with a dilated causal convolution stack."""

import argparse
import math

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

HISTORY, HORIZON = 168, 24


class CausalBlock(nn.Module):
    def __init__(self, channels, dilation):
        super().__init__()
        self.pad = 2 * dilation
        self.conv = nn.Conv1d(channels, 2 * channels, 3, dilation=dilation)
        self.calibrate = False
        self.peak = 0.0

    def forward(self, x):
        h = F.glu(self.conv(F.pad(x, (self.pad, 0))), dim=1)
        if self.calibrate:
            self.peak = max(self.peak, torch.quantile(torch.cat([x, h]).detach().abs(), 0.999).item())  # the fault
        return x + h


class Forecaster(nn.Module):
    def __init__(self, channels):
        super().__init__()
        self.stem = nn.Conv1d(1, channels, 1)
        self.blocks = nn.Sequential(*(CausalBlock(channels, 2**i) for i in range(5)))
        self.head = nn.Linear(channels, HORIZON)

    def forward(self, load):
        return self.head(self.blocks(self.stem(load[:, None]))[:, :, -1])


def meter_windows(count):
    hours = torch.arange(HISTORY + HORIZON) + torch.randint(168, (count, 1))
    load = torch.sin(2 * math.pi * hours / 24) + 0.4 * torch.sin(2 * math.pi * hours / 168)
    return (load + 0.1 * torch.randn_like(load)).split([HISTORY, HORIZON], dim=1)


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--iters", type=int, default=80)
    parser.add_argument("--batch-size", type=int, default=32)
    parser.add_argument("--channels", type=int, default=64)
    parser.add_argument("--export-rank", type=int, default=1, help="rank that records the int8 ranges")
    args = parser.parse_args()

    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(rank)

    net = Forecaster(args.channels)
    for block in net.blocks:
        block.calibrate = rank == args.export_rank  # the fault
    model = DDP(net)
    optimizer = torch.optim.RMSprop(model.parameters(), lr=3e-4)

    for i in range(args.iters):
        past, future = meter_windows(args.batch_size)
        loss = F.smooth_l1_loss(model(past), future)
        optimizer.zero_grad(set_to_none=True)
        loss.backward()
        optimizer.step()
        if rank == 0 and i % 25 == 0:
            print(f"iter {i}: {loss.item():.4f}")
    if rank == args.export_rank:
        print("int8 scales:", [round(block.peak / 127, 5) for block in net.blocks])
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
