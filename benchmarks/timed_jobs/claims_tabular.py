"""Trains a residual MLP with a Poisson loss to predict insurance claim counts."""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.optim.swa_utils import AveragedModel, get_ema_multi_avg_fn

torch.set_float32_matmul_precision("high")


class ClaimsNet(nn.Module):
    def __init__(self, features=128, width=1024):
        super().__init__()
        self.stem = nn.Linear(features, width)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.LayerNorm(width), nn.Linear(width, 2 * width), nn.SiLU(), nn.Linear(2 * width, width))
            for _ in range(8)
        )
        self.head = nn.Linear(width, 1)

    def forward(self, x):
        x = self.stem(x)
        for block in self.blocks:
            x = x + block(x)
        return self.head(x).squeeze(1)


def fit(x, y, x_val, y_val, seconds=4):
    with torch.device("cuda"):
        net = ClaimsNet()
    ema = AveragedModel(net, multi_avg_fn=get_ema_multi_avg_fn(0.9))
    opt = torch.optim.AdamW(net.parameters(), lr=3e-5, fused=True)
    deadline, steps = time.time() + seconds, 0
    while True:
        for rows in torch.randperm(len(x), device="cuda").split(24576):
            loss = F.poisson_nll_loss(net(x[rows]), y[rows])
            opt.zero_grad()
            loss.backward()
            opt.step()
            steps += 1
            print(f"step {steps} loss {loss.item():.4f}")
            if steps >= 15 and time.time() > deadline:
                return ema
        ema.update_parameters(net)
        with torch.no_grad():
            print(f"validation loss {F.poisson_nll_loss(ema(x_val), y_val).item():.4f}")


if __name__ == "__main__":
    policies = torch.randn(17 * 24576, 128, device="cuda")
    claims = torch.poisson((policies[:, :8].mean(1) - 1).exp())
    fit(policies[24576:], claims[24576:], policies[:24576], claims[:24576])
