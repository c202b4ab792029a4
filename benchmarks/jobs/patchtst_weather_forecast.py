"""Long-horizon multivariate weather forecasting with a hand-written PatchTST."""

import flags

# isort: split
import numpy as np
import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, Dataset

args = flags.parse(batch=32, steps=8, attn="manual")
SEQ_LEN, PRED_LEN, N_VARS, PATCH, STRIDE = 512, 96, 21, 16, 8


class Windows(Dataset):
    def __init__(self, n, seed):
        rng = np.random.default_rng(seed)
        t = np.arange(n + SEQ_LEN + PRED_LEN)[:, None]
        series = np.sin(t / rng.uniform(5, 150, N_VARS)) + 0.1 * rng.standard_normal((len(t), N_VARS))
        self.data, self.n = series.astype(np.float32), n

    def __len__(self):
        return self.n

    def __getitem__(self, i):
        return self.data[i : i + SEQ_LEN], self.data[i + SEQ_LEN : i + SEQ_LEN + PRED_LEN]


class EncoderLayer(nn.Module):
    def __init__(self, d_model, n_heads=16, d_ff=256, dropout=0.2):
        super().__init__()
        self.n_heads = n_heads
        self.qkv = nn.Linear(d_model, 3 * d_model)
        self.proj = nn.Linear(d_model, d_model)
        self.ff = nn.Sequential(nn.Linear(d_model, d_ff), nn.GELU(), nn.Dropout(dropout), nn.Linear(d_ff, d_model))
        self.norm1, self.norm2 = nn.LayerNorm(d_model), nn.LayerNorm(d_model)
        self.drop = nn.Dropout(dropout)

    def forward(self, x):
        B, N, D = x.shape
        q, k, v = self.qkv(x).view(B, N, 3, self.n_heads, -1).permute(2, 0, 3, 1, 4)
        if args.attn == "sdpa":
            out = F.scaled_dot_product_attention(q, k, v)
        else:
            scores = q @ k.transpose(-2, -1) * q.shape[-1] ** -0.5
            out = scores.softmax(-1) @ v
        x = self.norm1(x + self.drop(self.proj(out.transpose(1, 2).reshape(B, N, D))))
        return self.norm2(x + self.drop(self.ff(x)))


class PatchTST(nn.Module):
    def __init__(self, d_model=128, n_layers=3):
        super().__init__()
        n_patches = (SEQ_LEN - PATCH) // STRIDE + 2
        self.embed = nn.Linear(PATCH, d_model)
        self.pos = nn.Parameter(0.02 * torch.randn(n_patches, d_model))
        self.layers = nn.ModuleList(EncoderLayer(d_model) for _ in range(n_layers))
        self.head = nn.Linear(n_patches * d_model, PRED_LEN)

    def forward(self, x):  # [B, L, C]
        mean, std = x.mean(1, keepdim=True), x.std(1, keepdim=True) + 1e-5
        z = F.pad(((x - mean) / std).transpose(1, 2), (0, STRIDE), mode="replicate")
        z = self.embed(z.unfold(-1, PATCH, STRIDE).flatten(0, 1)) + self.pos
        for layer in self.layers:
            z = layer(z)
        return self.head(z.flatten(1)).view(len(x), N_VARS, PRED_LEN).transpose(1, 2) * std + mean


def validate(model, loader):
    model.eval()
    losses = []
    with flags.evaluation():
        for x, y in loader:
            pred = model(x.cuda())
            losses.append(F.mse_loss(pred, y.cuda()).item())
    model.train()
    return np.mean(losses)


train_loader = DataLoader(Windows(flags.samples(), 0), batch_size=args.batch, shuffle=True)
val_loader = DataLoader(Windows(96, 1), batch_size=args.batch)
model = flags.prepared(PatchTST().cuda())
optimizer = flags.optimizer(torch.optim.Adam, model.parameters(), lr=1e-4)

for i, (batch_x, batch_y) in enumerate(train_loader, 1):
    loss = F.mse_loss(model(batch_x.cuda()), batch_y.cuda())
    (loss / args.accum).backward()
    if i % args.accum == 0:
        optimizer.step()
        optimizer.zero_grad()
        step = i // args.accum
        if step % 4 == 0:
            print(f"step {step} | train {loss.item():.4f} | vali {validate(model, val_loader):.4f}")

flags.finish()
