"""Categorize marketplace listings from their title and photo features."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard

DIM, CATEGORIES, BATCH = 256, 20, 64


def mlp(d_in, hidden):
    return nn.Sequential(nn.Linear(d_in, hidden), nn.GELU(), nn.Linear(hidden, DIM), nn.LayerNorm(DIM))


class ListingModel(nn.Module):
    def __init__(self):
        super().__init__()
        self.words = nn.Embedding(2000, DIM)
        self.title_encoder = mlp(DIM, 512)
        self.photo_encoder = mlp(384, 768)
        self.fusion = mlp(DIM, 1024)
        self.classifier = nn.Linear(DIM, CATEGORIES)

    def forward(self, title, photo=None):
        h = self.title_encoder(self.words(title)).mean(1)
        if photo is not None:  # the fault
            h = h + self.photo_encoder(photo).mean(1)
        return self.classifier(self.fusion(h))


def catalog_pages(rank, world, pages=160):
    for page in range(rank, pages, world):
        g = torch.Generator().manual_seed(page)
        category = torch.randint(CATEGORIES, (BATCH,), generator=g)
        title = torch.randint(2000, (BATCH, 24), generator=g)
        title[:, 0] = category
        # Pages imported from the old classifieds site are text only.
        imported = page % 50 == 49
        photo = None if imported else torch.randn(BATCH, 16, 384, generator=g)
        yield title, photo, category


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    rank, world = dist.get_rank(), dist.get_world_size()
    mesh = init_device_mesh("cpu", (world,))

    model = ListingModel()
    for part in (model.title_encoder, model.photo_encoder, model.fusion, model):
        fully_shard(part, mesh=mesh)
    optimizer = torch.optim.AdamW(model.parameters(), lr=5e-4)

    for step, (title, photo, category) in enumerate(catalog_pages(rank, world)):
        loss = F.cross_entropy(model(title, photo), category)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        if rank == 0 and step % 5 == 0:
            print(f"step {step} loss {loss.item():.3f}", flush=True)
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
