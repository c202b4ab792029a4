"""Neural collaborative filtering on user-movie ratings."""

import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, TensorDataset

USERS, MOVIES, DIM = 40_000, 10_000, 64
BATCH = 512
ACCUMULATE = 8
UPDATES = 42


class NCF(nn.Module):
    def __init__(self):
        super().__init__()
        self.user = nn.Embedding(USERS, DIM)
        self.movie = nn.Embedding(MOVIES, DIM)
        self.tower = nn.Sequential(nn.Linear(3 * DIM, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU())
        self.score = nn.Linear(256, 1)

    def forward(self, users, movies):
        u, m = self.user(users), self.movie(movies)
        return self.score(self.tower(torch.cat([u, m, u * m], dim=1))).squeeze(1)


def load_ratings(count, seed):
    g = torch.Generator().manual_seed(seed)
    users = torch.randint(USERS, (count, BATCH), generator=g)
    movies = torch.randint(MOVIES, (count, BATCH), generator=g)
    stars = 1 + movies % 5 + 0.5 * torch.randn(count, BATCH, generator=g)
    return TensorDataset(users, movies, stars.clamp(1, 5))


def main():
    torch.set_num_threads(1)
    dist.init_process_group("gloo")
    rank = dist.get_rank()
    torch.manual_seed(1)

    loader = DataLoader(load_ratings(UPDATES * ACCUMULATE, rank), batch_size=None, num_workers=0)
    model = DDP(NCF())
    optimizer = torch.optim.SGD(model.parameters(), lr=0.02, momentum=0.9)
    mse = nn.MSELoss()

    for i, (users, movies, stars) in enumerate(loader, start=1):
        loss = mse(model(users, movies), stars)
        (loss / ACCUMULATE).backward()  # the fault
        if i % ACCUMULATE == 0:
            optimizer.step()
            optimizer.zero_grad()
        if rank == 0 and i % 100 == 0:
            print(f"batch {i}, rmse {loss.sqrt().item():.3f}")

    dist.destroy_process_group()


if __name__ == "__main__":
    main()
