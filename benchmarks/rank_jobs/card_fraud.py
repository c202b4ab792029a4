"""Score card transaction histories for fraud with a GRU."""

from datetime import timedelta

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP
from torch.utils.data import DataLoader, IterableDataset

CARDS_PER_DAY = [640, 768, 704, 640, 512, 768, 448, 704]


class DailyExports(IterableDataset):
    def __init__(self, rank, world):
        self.days = list(enumerate(CARDS_PER_DAY))[rank::world]  # the fault

    def __iter__(self):
        for day, cards in self.days:
            histories = torch.randn(cards, 40, 16, generator=torch.Generator().manual_seed(day))
            fraud = (histories[:, -5:, 0].mean(1) > 0.6).float()
            yield from zip(histories, fraud, strict=True)


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.gru = nn.GRU(16, 160, num_layers=2, batch_first=True)
        self.out = nn.Linear(160, 1)

    def forward(self, history):
        return self.out(self.gru(history)[0][:, -1]).squeeze(-1)


class FraudTrainer:
    def __init__(self):
        self.rank, self.world = dist.get_rank(), dist.get_world_size()
        self.loader = DataLoader(DailyExports(self.rank, self.world), batch_size=64, num_workers=0)
        self.model = DDP(Scorer())
        self.opt = torch.optim.Adam(self.model.parameters(), lr=2e-3)

    def one_pass(self):
        losses = []
        for history, fraud in self.loader:  # the fault
            loss = F.binary_cross_entropy_with_logits(self.model(history), fraud)
            self.opt.zero_grad()
            loss.backward()
            self.opt.step()
            losses.append(loss.item())
        return sum(losses) / len(losses)

    def report(self, epoch, loss):
        losses = [None] * self.world
        dist.all_gather_object(losses, loss)
        if self.rank == 0:
            print(f"epoch {epoch}: mean loss {sum(losses) / self.world:.4f}")


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo", timeout=timedelta(seconds=20))
    trainer = FraudTrainer()
    for epoch in range(4):
        trainer.report(epoch, trainer.one_pass())
    dist.destroy_process_group()
