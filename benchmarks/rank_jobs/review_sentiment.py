"""Train a small transformer encoder to classify product reviews."""

import contextlib
import logging

import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel

log = logging.getLogger("sentiment")
VOCAB, SEQ_LEN = 12_000, 32


class ReviewClassifier(nn.Module):
    def __init__(self, dim=256):
        super().__init__()
        self.tokens = nn.Embedding(VOCAB, dim)
        self.positions = nn.Parameter(torch.zeros(SEQ_LEN, dim))
        layer = nn.TransformerEncoderLayer(dim, 4, 4 * dim, dropout=0.0, batch_first=True)
        self.encoder = nn.TransformerEncoder(layer, 2)
        self.head = nn.Linear(dim, 2)

    def forward(self, ids):
        return self.head(self.encoder(self.tokens(ids) + self.positions).mean(1))


def reviews(batch_size, seed):
    g = torch.Generator().manual_seed(seed)
    while True:
        labels = torch.randint(2, (batch_size,), generator=g)
        ids = torch.randint(2, VOCAB, (batch_size, SEQ_LEN), generator=g)
        ids[:, ::8] = labels[:, None]
        yield ids, labels


class Trainer:
    def __init__(self, model, batches, grad_accum_steps=6, max_steps=36):
        self.model = DistributedDataParallel(model)
        self.batches = batches
        self.grad_accum_steps = grad_accum_steps
        self.max_steps = max_steps
        self.optimizer = torch.optim.AdamW(self.model.parameters(), lr=1e-4, fused=True)
        self.scheduler = torch.optim.lr_scheduler.CosineAnnealingLR(self.optimizer, max_steps)

    def backward(self, loss, sync):
        with contextlib.nullcontext() if sync else self.model.no_sync():  # the fault
            (loss / self.grad_accum_steps).backward()

    def training_step(self):
        for micro in range(1, self.grad_accum_steps + 1):
            ids, labels = next(self.batches)
            loss = F.cross_entropy(self.model(ids), labels)  # the fault
            self.backward(loss, sync=micro == self.grad_accum_steps)
        self.optimizer.step()
        self.scheduler.step()
        self.optimizer.zero_grad()
        return loss.item()

    def train(self):
        for step in range(self.max_steps):
            loss = self.training_step()
            if step % 10 == 0:
                log.info("step=%d loss=%.4f", step, loss)


if __name__ == "__main__":
    torch.set_num_threads(1)
    torch.manual_seed(42)
    dist.init_process_group("gloo")
    logging.basicConfig(level=logging.INFO if dist.get_rank() == 0 else logging.WARNING)
    Trainer(ReviewClassifier(), reviews(4, seed=dist.get_rank())).train()
    dist.destroy_process_group()
