"""Per-residue secondary-structure prediction (helix, strand, coil)."""

import argparse

import numpy as np
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch.nn.parallel import DistributedDataParallel as DDP

AMINO_ACIDS = 20


class ResidueTagger(nn.Module):
    def __init__(self, dim):
        super().__init__()
        self.embed = nn.Embedding(AMINO_ACIDS, dim)
        self.local = nn.Conv1d(dim, dim, 7, padding=3, groups=dim)
        block = nn.TransformerEncoderLayer(dim, 4, 3 * dim, dropout=0.0, batch_first=True)
        self.blocks = nn.TransformerEncoder(block, 3)
        self.out = nn.Linear(dim, 3)

    def forward(self, residues):
        h = self.local(self.embed(residues).transpose(1, 2)).transpose(1, 2)
        return self.out(self.blocks(h))


def family_batches(families, batch_size):
    """One batch of aligned chains per family; each family has its own length."""
    rng = np.random.default_rng(11)
    batches = []
    for _ in range(families):
        multi_domain = rng.random() < 0.45
        length = rng.integers(280, 360) if multi_domain else rng.integers(50, 90)
        residues = torch.from_numpy(rng.integers(AMINO_ACIDS, size=(batch_size, length)))
        batches.append((residues, (residues + residues.roll(1, 1)) // 14))
    return batches


def main(args):
    torch.set_num_threads(1)
    torch.manual_seed(0)
    dist.init_process_group("gloo")
    rank, world = dist.get_rank(), dist.get_world_size()

    batches = family_batches(args.steps * world, args.batch_size)
    mine = batches[rank::world]  # the fault
    model = DDP(ResidueTagger(args.dim))
    optim = torch.optim.AdamW(model.parameters(), lr=args.lr)

    for step, (residues, states) in enumerate(mine):
        logits = model(residues)
        loss = F.cross_entropy(logits.flatten(0, 1), states.flatten())
        optim.zero_grad()
        loss.backward()
        optim.step()
        if rank == 0 and step % 20 == 0:
            print(f"step {step} Q3 {(logits.argmax(-1) == states).float().mean():.3f}")
    dist.destroy_process_group()


if __name__ == "__main__":
    ap = argparse.ArgumentParser(description=__doc__)
    ap.add_argument("--steps", type=int, default=56)
    ap.add_argument("--batch-size", type=int, default=8)
    ap.add_argument("--dim", type=int, default=128)
    ap.add_argument("--lr", type=float, default=1e-3)
    main(ap.parse_args())
