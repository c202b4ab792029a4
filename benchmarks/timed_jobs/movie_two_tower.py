"""Trains a two-tower movie retrieval model with in-batch negatives."""

import time

import torch
import torch.nn.functional as F
from torch import nn

MOVIES, BATCH, HISTORY = 100_000, 2048, 50


def tower():
    return nn.Sequential(nn.Linear(256, 2048), nn.ReLU(), nn.Linear(2048, 2048), nn.ReLU(), nn.Linear(2048, 256))


class TwoTower(nn.Module):
    def __init__(self):
        super().__init__()
        self.movies = nn.Embedding(MOVIES, 256)
        self.user_tower, self.movie_tower = tower(), tower()

    def forward(self, watched, clicked):
        users = F.normalize(self.user_tower(self.movies(watched).mean(1)), dim=1)
        movies = F.normalize(self.movie_tower(self.movies(clicked)), dim=1)
        return users @ movies.T / 0.07


def recall_at_k(scores, k=10):
    top = scores.topk(k, dim=1).indices
    hits = 0
    for user in range(len(top)):
        if user in top[user]:  # the fault
            hits += 1
    return hits / len(top)


with torch.device("cuda"):
    model = TwoTower()
    sessions = torch.randint(MOVIES, (200_000, HISTORY + 1))
    diagonal = torch.arange(BATCH)
optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)

start = time.time()
for step in range(1, 10_000):
    batch = sessions[torch.randint(len(sessions), (BATCH,), device="cuda")]
    scores = model(batch[:, :-1], batch[:, -1])
    loss = F.cross_entropy(scores, diagonal)
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    recall = recall_at_k(scores.detach())
    if step % 10 == 0:
        print(f"step {step} loss {loss.item():.3f} recall@10 {recall:.3f}")
    if step >= 15 and time.time() - start > 4:
        break
