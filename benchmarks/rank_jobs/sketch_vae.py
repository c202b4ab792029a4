"""Variational autoencoder for 28x28 sketches."""

import json
import tempfile
from pathlib import Path

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

PIXELS, LATENT = 28 * 28, 32
STEPS = 100


class VAE(nn.Module):
    def __init__(self, hidden=512):
        super().__init__()
        self.encoder = nn.Sequential(nn.Linear(PIXELS, hidden), nn.ReLU(), nn.Linear(hidden, 2 * LATENT))
        self.decoder = nn.Sequential(nn.Linear(LATENT, hidden), nn.ReLU(), nn.Linear(hidden, PIXELS))

    def forward(self, x):
        mu, logvar = self.encoder(x).chunk(2, dim=1)
        logits = self.decoder(mu + torch.randn_like(mu) * (0.5 * logvar).exp())
        kl = -0.5 * (1 + logvar - mu.square() - logvar.exp()).sum()
        return (F.binary_cross_entropy_with_logits(logits, x, reduction="sum") + kl) / len(x)


class RunLog:
    def __init__(self, folder):
        self.path = Path(folder) / "events.jsonl"

    def write(self, step, loss, model):
        event = {"step": step, "loss": loss}
        for name, p in model.named_parameters():
            for kind, tensor in (("weight", p), ("grad", p.grad)):
                values = tensor.detach().numpy().ravel()
                event[f"{kind}/{name}"] = {
                    "histogram": np.histogram(values, bins=64)[0].tolist(),
                    "percentiles": np.percentile(values, [1, 50, 99]).tolist(),
                }
        with self.path.open("a") as f:
            print(json.dumps(event), file=f)


def run(folder):
    rank = dist.get_rank()
    torch.manual_seed(rank)
    sketches = (F.interpolate(torch.randn(8192, 1, 5, 5), size=28, mode="bilinear").abs() < 0.15).float().flatten(1)
    model = DistributedDataParallel(VAE())
    opt = torch.optim.Adam(model.parameters(), lr=1e-3)
    run_log = RunLog(folder)

    for step in range(STEPS):
        batch = sketches[torch.randint(len(sketches), (768,))]
        opt.zero_grad()
        loss = model(batch)
        loss.backward()
        opt.step()
        if rank == 0:
            run_log.write(step, loss.item(), model.module)  # the fault
    if rank == 0:
        print("final negative ELBO:", round(loss.item(), 2))


if __name__ == "__main__":
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    with tempfile.TemporaryDirectory() as tmp:
        run(tmp)
    dist.destroy_process_group()
