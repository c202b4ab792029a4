"""Segment lesions in CT slices pooled from two hospitals."""

import bz2

import numpy as np
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, Dataset

SITES = [{"name": "northside", "codec": "raw"}, {"name": "st_anne", "codec": "bz2"}]
SIZE = 384
EPOCHS = 9


class Slices(Dataset):
    def __init__(self, site, seed, count=64):
        rng = np.random.default_rng(seed)
        self.codec = site["codec"]
        self.records = []
        yy, xx = np.mgrid[:SIZE, :SIZE]
        for _ in range(count):
            cy, cx = rng.integers(48, SIZE - 48, 2)
            mask = (yy - cy) ** 2 + (xx - cx) ** 2 < rng.integers(15, 40) ** 2
            blob = (rng.normal(0, 200, mask.shape) + 400 * mask).astype(np.int16).tobytes()
            self.records.append((bz2.compress(blob) if self.codec == "bz2" else blob, mask))

    def __len__(self):
        return len(self.records)

    def __getitem__(self, index):
        blob, mask = self.records[index]
        if self.codec == "bz2":
            blob = bz2.decompress(blob)  # the fault
        image = np.frombuffer(blob, np.int16).reshape(SIZE, SIZE)
        return image[None, ::6, ::6].astype(np.float32) / 400, mask[None, ::6, ::6].astype(np.float32)


def double_conv(a, b):
    return nn.Sequential(nn.Conv2d(a, b, 3, padding=1), nn.ReLU(), nn.Conv2d(b, b, 3, padding=1), nn.ReLU())


class TinyUNet(nn.Module):
    def __init__(self, c=16):
        super().__init__()
        self.down = double_conv(1, c)
        self.middle = nn.Sequential(nn.MaxPool2d(2), double_conv(c, 2 * c), nn.ConvTranspose2d(2 * c, c, 2, 2))
        self.up = nn.Sequential(double_conv(2 * c, c), nn.Conv2d(c, 1, 1))

    def forward(self, x):
        skip = self.down(x)
        return self.up(torch.cat([skip, self.middle(skip)], 1))


def main():
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    rank = dist.get_rank()

    loader = DataLoader(Slices(SITES[rank % len(SITES)], seed=rank), batch_size=8, shuffle=True, num_workers=0)
    model = DDP(TinyUNet())
    optimizer = torch.optim.Adam(model.parameters(), lr=1e-3)
    criterion = nn.BCEWithLogitsLoss()

    for epoch in range(EPOCHS):
        running = 0.0
        for image, mask in loader:
            optimizer.zero_grad()
            loss = criterion(model(image), mask)
            loss.backward()
            optimizer.step()
            running += loss.item()
        if rank == 0:
            print(f"Epoch {epoch + 1}: loss {running / len(loader):.4f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
