"""SASRec next-item recommendation with a full softmax over the catalogue, in fp16 mixed precision."""

import flags

# isort: split
import numpy as np
import torch
from torch import nn
from torch.nn.utils.rnn import pad_sequence
from torch.utils.data import DataLoader

args = flags.parse(batch=64, steps=8, length=200)
n_items = 26_744  # ML-20M; 0 is padding
device = "cuda"


def user_histories(n, seed):
    rng = np.random.default_rng(seed)
    histories = [rng.integers(1, n_items + 1, 5 + int(rng.exponential(70))) for _ in range(n)]
    return [torch.from_numpy(h[-(args.length + 1) :]) for h in histories]


def collate(histories):
    inputs = pad_sequence([h[:-1] for h in histories], batch_first=True)
    targets = pad_sequence([h[1:] for h in histories], batch_first=True)
    return inputs, targets


class SASRec(nn.Module):
    def __init__(self, dim=128, heads=2, depth=2, dropout=0.2):
        super().__init__()
        self.item_emb = nn.Embedding(n_items + 1, dim, padding_idx=0)
        self.pos_emb = nn.Embedding(args.length, dim)
        self.dropout = nn.Dropout(dropout)
        self.blocks = nn.ModuleList(
            nn.TransformerEncoderLayer(dim, heads, 4 * dim, dropout, batch_first=True, norm_first=True)
            for _ in range(depth)
        )
        self.norm = nn.LayerNorm(dim)
        nn.init.normal_(self.item_emb.weight, std=0.02)
        nn.init.normal_(self.pos_emb.weight, std=0.02)

    def forward(self, seq):
        n = seq.size(1)
        x = self.dropout(self.item_emb(seq) + self.pos_emb.weight[:n])
        causal = torch.ones(n, n, dtype=torch.bool, device=seq.device).triu(1)
        for block in self.blocks:
            x = block(x, src_mask=causal)
        return self.norm(x)


@torch.no_grad()
def hit_rate(model, loader, k=10):
    model.eval()
    hits = 0
    for seq, targets in loader:
        seq, targets = seq.to(device), targets.to(device)
        rows, last = torch.arange(len(seq), device=device), (seq != 0).sum(1) - 1
        scores = model(seq)[rows, last] @ model.item_emb.weight.T
        hits += (scores.topk(k).indices == targets[rows, last][:, None]).sum().item()
    return hits / len(loader.dataset)


train_loader = DataLoader(user_histories(flags.samples(), 0), batch_size=args.batch, collate_fn=collate)
test_loader = DataLoader(user_histories(256, 1), batch_size=args.batch, collate_fn=collate)
model = flags.prepared(SASRec().to(device))
optimizer = flags.optimizer(torch.optim.Adam, model.parameters(), lr=1e-3, betas=(0.9, 0.98))
criterion = nn.CrossEntropyLoss(ignore_index=0)
scaler = torch.amp.GradScaler("cuda")

model.train()
for i, (seq, targets) in enumerate(train_loader, 1):
    seq, targets = seq.to(device), targets.to(device)
    with torch.autocast("cuda", dtype=torch.float16):
        logits = model(seq) @ model.item_emb.weight.T
        loss = criterion(logits.flatten(0, 1), targets.flatten())
    scaler.scale(loss / args.accum).backward()
    if i % args.accum == 0:
        scaler.step(optimizer)
        scaler.update()
        optimizer.zero_grad()
        print(f"step {i // args.accum} loss {loss.item():.3f}")

print(f"HR@10 {hit_rate(model, test_loader):.4f}")
flags.finish()
