"""Physics-informed network for u_t = alpha * u_xx on [0, 1], with u(x, 0) = sin(pi x)."""

import math

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.utils import parameters_to_vector

ALPHA = 0.1
POINTS = 2048
ITERS = 130

torch.set_num_threads(1)
dist.init_process_group("gloo")
rank, world = dist.get_rank(), dist.get_world_size()

# Same initial weights everywhere, different collocation points afterwards.
torch.manual_seed(0)
layers = [nn.Linear(2, 128), nn.Tanh()]
for _ in range(3):
    layers += [nn.Linear(128, 128), nn.Tanh()]
net = nn.Sequential(*layers, nn.Linear(128, 1))
params = list(net.parameters())
opt = torch.optim.Adam(params, lr=2e-3)
torch.manual_seed(100 + rank)


def u(x, t):
    return net(torch.cat([x, t], dim=1))


def d(y, x):
    return torch.autograd.grad(y.sum(), x, create_graph=True)[0]


def average_gradients():
    flat = parameters_to_vector(p.grad for p in params)
    dist.all_reduce(flat)
    flat /= world
    for p, g in zip(params, flat.split([p.numel() for p in params]), strict=True):
        p.grad.copy_(g.view_as(p))


for it in range(ITERS):
    x = torch.rand(POINTS, 1, requires_grad=True)
    t = torch.rand(POINTS, 1, requires_grad=True)
    heat = u(x, t)
    pde = (d(heat, t) - ALPHA * d(d(heat, x), x)).square().mean()

    s = torch.rand(256, 1)
    initial = (u(s, torch.zeros_like(s)) - torch.sin(math.pi * s)).square().mean()
    walls = u(torch.randint(2, s.shape).float(), s).square().mean()

    opt.zero_grad()
    (pde + initial + walls).backward()
    average_gradients()
    opt.step()
    if rank == 0 and it % 50 == 0:
        print(f"{it:4d}  pde {pde.item():.2e}  ic {initial.item():.2e}  bc {walls.item():.2e}")

dist.destroy_process_group()
