"""Land-cover classification of six-band satellite tiles, sharded with FSDP2."""

from dataclasses import dataclass

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.utils.data import DataLoader, TensorDataset


@dataclass
class Config:
    epochs: int = 4
    batch_size: int = 48
    classes: int = 8
    lr: float = 1e-3


def tiles(count, classes, seed):
    spectra = torch.randn(classes, 6, 1, 1, generator=torch.Generator().manual_seed(0))
    g = torch.Generator().manual_seed(seed)
    labels = torch.randint(classes, (count,), generator=g)
    return TensorDataset(0.2 * spectra[labels] + torch.randn(count, 6, 32, 32, generator=g), labels)


def stage(c_in, c_out):
    return nn.Sequential(nn.Conv2d(c_in, c_out, 3, padding=1), nn.GroupNorm(4, c_out), nn.SiLU(), nn.AvgPool2d(2))


class Trainer:
    def __init__(self, cfg):
        self.cfg = cfg
        self.rank = dist.get_rank()
        mesh = init_device_mesh("cpu", (dist.get_world_size(),))
        stages = [stage(6, 48), stage(48, 96), stage(96, 192)]
        self.model = nn.Sequential(*stages, nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(192, cfg.classes))
        for module in [*stages, self.model]:
            fully_shard(module, mesh=mesh)
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=cfg.lr)
        self.train_loader = DataLoader(tiles(672, cfg.classes, 10 + self.rank), cfg.batch_size, shuffle=True)
        self.val_loader = DataLoader(tiles(144, cfg.classes, 20 + self.rank), cfg.batch_size)

    def train_epoch(self):
        self.model.train()
        for images, labels in self.train_loader:
            F.cross_entropy(self.model(images), labels).backward()
            self.optimizer.step()
            self.optimizer.zero_grad()

    @torch.no_grad()
    def evaluate(self):
        self.model.eval()
        totals = torch.zeros(3)
        for images, labels in self.val_loader:
            logits = self.model(images)
            totals[0] += F.cross_entropy(logits, labels, reduction="sum")
            totals[1] += (logits.argmax(1) == labels).sum()
            totals[2] += len(labels)
        dist.all_reduce(totals)
        return (totals[:2] / totals[2]).tolist()

    def fit(self):
        for epoch in range(self.cfg.epochs):
            self.train_epoch()
            loss, accuracy = self.evaluate()
            if self.rank == 0:
                print(f"[{epoch + 1}/{self.cfg.epochs}] val loss {loss:.3f}, accuracy {accuracy:.1%}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    Trainer(Config()).fit()
    dist.destroy_process_group()
