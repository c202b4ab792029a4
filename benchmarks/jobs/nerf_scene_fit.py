"""Fit a NeRF to posed images of one scene, rendering a held-out view every few steps."""

import math

import flags

# isort: split
import torch
import torch.nn.functional as F
from torch import nn

H = W = 100
FOCAL, NEAR, FAR, N_SAMPLES = 138.0, 2.0, 6.0, 128


def encode(x, n_freqs):
    scaled = (x[..., None] * 2.0 ** torch.arange(n_freqs, device=x.device)).flatten(-2)
    return torch.cat([x, scaled.sin(), scaled.cos()], -1)


class NeRF(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        sizes = [63, width, width, width, width, width + 63, width, width]
        self.layers = nn.ModuleList(nn.Linear(n, width) for n in sizes)
        self.sigma = nn.Linear(width, 1)
        self.feature = nn.Linear(width, width)
        self.rgb = nn.Sequential(nn.Linear(width + 27, width // 2), nn.ReLU(), nn.Linear(width // 2, 3))

    def forward(self, points, dirs):
        h = embedded = encode(points, 10)
        for i, layer in enumerate(self.layers):
            h = F.relu(layer(h))
            if i == 4:
                h = torch.cat([embedded, h], -1)
        rgb = self.rgb(torch.cat([self.feature(h), encode(dirs, 4)], -1))
        return rgb.sigmoid(), F.softplus(self.sigma(h)).squeeze(-1)


def camera_rays(theta):
    j, i = torch.meshgrid(torch.arange(H), torch.arange(W), indexing="ij")
    dirs = torch.stack([(i - W / 2) / FOCAL, (H / 2 - j) / FOCAL, -torch.ones(H, W)], -1).reshape(-1, 3)
    c, s = math.cos(theta), math.sin(theta)
    rotation = torch.tensor([[c, 0, s], [0, 1, 0], [-s, 0, c]])
    return torch.cat([(4 * rotation[:, 2]).expand_as(dirs), F.normalize(dirs @ rotation.T, dim=-1)], -1)


def render(model, rays, jitter=None):
    origins, dirs = rays[:, None, :3], rays[:, None, 3:]
    z = torch.linspace(NEAR, FAR, N_SAMPLES, device=rays.device).expand(len(rays), -1)
    if jitter is not None:
        z = z + jitter * (FAR - NEAR) / N_SAMPLES
    points = origins + dirs * z[..., None]
    rgb, sigma = model(points, dirs.expand_as(points))
    density = sigma * F.pad(z.diff(dim=-1), (0, 1), value=(FAR - NEAR) / N_SAMPLES)
    weights = (1 - torch.exp(-density)) * torch.exp(density - density.cumsum(-1))
    return (weights[..., None] * rgb).sum(1) + 1 - weights.sum(1, keepdim=True)  # white background


def train():
    args = flags.parse(batch=2048, steps=10)
    rays = torch.cat([camera_rays(2 * math.pi * k / 40) for k in range(40)]).cuda()
    colors = (rays[:, 3:] * 5).sin() * 0.5 + 0.5
    test_rays = camera_rays(0.1).cuda()
    test_colors = (test_rays[:, 3:] * 5).sin() * 0.5 + 0.5

    model = flags.prepared(NeRF().cuda())
    optimizer = flags.optimizer(torch.optim.Adam, model.parameters(), lr=5e-4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.1 ** (1 / 250_000))

    for step in range(1, args.steps + 1):
        chosen = torch.randint(len(rays), (args.accum, args.batch), device="cuda")
        jitter = torch.rand(args.accum, args.batch, N_SAMPLES, device="cuda")
        optimizer.zero_grad()
        for k in range(args.accum):
            loss = F.mse_loss(render(model, rays[chosen[k]], jitter[k]), colors[chosen[k]])
            (loss / args.accum).backward()
        optimizer.step()
        scheduler.step()

        if step % 5 == 0:
            with torch.no_grad():
                image = torch.cat([render(model, chunk) for chunk in test_rays.split(args.batch)])
                psnr = -10 * torch.log10(F.mse_loss(image, test_colors))
            print(f"[{step}] loss {loss.item():.4f} test PSNR {psnr.item():.2f}")
    flags.finish()


if __name__ == "__main__":
    train()
