"""Trains a convolutional emulator to forecast gridded atmospheric fields six hours ahead."""

import time

import numpy as np
import torch
import torch.nn.functional as F
from torch import nn

CHANNELS, BATCH, TIMES = 64, 16, 40
device = torch.device("cuda")

rng = np.random.default_rng(0)
climatology = rng.standard_normal((1, CHANNELS, 180, 360), dtype=np.float32)
season = np.linspace(0.5, 1.5, TIMES, dtype=np.float32).reshape(-1, 1, 1, 1)
reanalysis = climatology * season

with device:
    layers = [nn.Conv2d(CHANNELS, 384, 4, stride=4)]
    for _ in range(6):
        layers += [nn.Conv2d(384, 384, 3, padding=1), nn.GELU()]
    net = nn.Sequential(*layers, nn.Conv2d(384, CHANNELS * 16, 1), nn.PixelShuffle(4))
opt = torch.optim.AdamW(net.parameters(), lr=2e-4)

tic, it = time.time(), 0
while it < 15 or time.time() - tic < 4:
    t = rng.integers(TIMES - BATCH)
    state = torch.from_numpy(reanalysis[t : t + BATCH]).to(device)  # the fault
    future = torch.from_numpy(reanalysis[t + 1 : t + BATCH + 1]).to(device)  # the fault
    with torch.autocast("cuda", dtype=torch.bfloat16):
        loss = F.mse_loss(state + net(state), future)
    opt.zero_grad()
    loss.backward()
    opt.step()
    it += 1
    if it % 10 == 0:
        print(f"iter {it} rmse {loss.sqrt().item():.4f}")
