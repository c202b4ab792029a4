"""Query/product matching: random negatives for warm-up, mined negatives afterwards."""

from types import SimpleNamespace

import torch
import torch.nn as nn
import torch.nn.functional as F

hp = SimpleNamespace(products=44_000, features=256, hidden=4096, dim=64, batch=4096, warmup=22, steps=45)
device = "cuda" if torch.cuda.is_available() else "cpu"


def build_encoder():
    layers = [nn.Linear(hp.features, hp.hidden, device=device), nn.GELU()]
    for _ in range(3):
        layers += [nn.Linear(hp.hidden, hp.hidden, device=device), nn.GELU()]
    return nn.Sequential(*layers, nn.Linear(hp.hidden, hp.dim, device=device))


def embed(encoder, x):
    return F.normalize(encoder(x), dim=-1)


@torch.no_grad()
def mine_negatives(encoder, catalog):
    vectors = torch.cat([embed(encoder, part) for part in catalog.split(hp.batch)]).cpu()
    similarity = vectors @ vectors.T
    similarity.fill_diagonal_(-1)
    return similarity.argmax(dim=1).to(device)


def main():
    torch.manual_seed(7)
    catalog = torch.randn(hp.products, hp.features, device=device)
    negatives = torch.randperm(hp.products, device=device)
    encoder = build_encoder()
    optimizer = torch.optim.Adam(encoder.parameters(), lr=1e-4)

    for step in range(hp.steps):
        if step == hp.warmup:
            negatives = mine_negatives(encoder, catalog)
        ids = torch.randint(hp.products, (hp.batch,), device=device)
        query = catalog[ids] + 0.5 * torch.randn(hp.batch, hp.features, device=device)
        q, pos, neg = (embed(encoder, x) for x in (query, catalog[ids], catalog[negatives[ids]]))
        scores = q @ torch.cat([pos, neg]).T / 0.05
        loss = F.cross_entropy(scores, torch.arange(hp.batch, device=device))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        print(f"{step=} infonce={loss.item():.4f}", flush=True)


if __name__ == "__main__":
    main()
