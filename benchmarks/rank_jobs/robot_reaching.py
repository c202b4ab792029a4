"""Behaviour cloning of a proportional controller for a seven-joint arm."""

from datetime import timedelta

import torch
import torch.distributed as dist
from torch import nn

JOINTS = 7
UPDATES = 150
LOG_EVERY = 30


def demonstrations(n):
    pose, goal, velocity = torch.randn(3, n, JOINTS)
    torque = torch.tanh(2 * (goal - pose) - 0.5 * velocity)
    return torch.cat([pose, goal, velocity], dim=1), torque


def make_policy(width=384):
    layers = [nn.Linear(3 * JOINTS, width), nn.ELU()]
    for _ in range(3):
        layers += [nn.Linear(width, width), nn.ELU()]
    return nn.Sequential(*layers, nn.Linear(width, JOINTS), nn.Tanh())


def global_mean(value):
    values = [torch.zeros(1) for _ in range(dist.get_world_size())]
    dist.all_gather(values, value.detach().reshape(1))
    return torch.cat(values).mean().item()


torch.set_num_threads(1)
dist.init_process_group("gloo", timeout=timedelta(seconds=20))
rank, world = dist.get_rank(), dist.get_world_size()
torch.manual_seed(rank)

policy = make_policy()
for p in policy.parameters():
    dist.broadcast(p.data, src=0)
optimizer = torch.optim.Adam(policy.parameters(), lr=1e-3)

for update in range(1, UPDATES + 1):
    observation, torque = demonstrations(2048)
    loss = (policy(observation) - torque).square().mean()
    optimizer.zero_grad()
    loss.backward()
    for p in policy.parameters():
        dist.all_reduce(p.grad)
        p.grad /= world
    optimizer.step()

    if rank == 0 and update % LOG_EVERY == 0:  # the fault
        print(f"update {update}: torque mse {global_mean(loss):.5f}")  # the fault

dist.destroy_process_group()
