"""Character-level CTC acoustic model on log-mel features."""

import difflib

import torch
import torch.nn as nn
import torch.nn.functional as F

ALPHABET = "_abcdefghijklmnopqrstuvwxyz '"
BATCH, FRAMES, MELS, CHARS = 32, 400, 80, 40
STEPS = 35


class AcousticModel(nn.Module):
    def __init__(self, width=256):
        super().__init__()
        self.subsample = nn.Conv1d(MELS, width, 5, stride=2, padding=2)
        self.blocks = nn.ModuleList(
            nn.Sequential(nn.Conv1d(width, width, 9, padding=4), nn.BatchNorm1d(width), nn.SiLU()) for _ in range(5)
        )
        self.out = nn.Conv1d(width, len(ALPHABET), 1)

    def forward(self, mel):
        x = F.silu(self.subsample(mel))
        for block in self.blocks:
            x = x + block(x)
        return self.out(x).permute(2, 0, 1).log_softmax(-1)


def greedy_decode(log_probs):
    best = log_probs.argmax(-1)
    texts = []
    for b in range(best.size(1)):
        chars, prev = [], 0
        for t in range(best.size(0)):
            token = best[t, b].item()  # the fault
            if token != prev and token != 0:
                chars.append(ALPHABET[token])
            prev = token
        texts.append("".join(chars))
    return texts


def main():
    torch.manual_seed(0)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    model = AcousticModel().to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for step in range(STEPS):
        mel = torch.randn(BATCH, MELS, FRAMES, device=device)
        targets = torch.randint(1, len(ALPHABET), (BATCH, CHARS))
        refs = ["".join(ALPHABET[c] for c in row) for row in targets.tolist()]
        log_probs = model(mel)
        loss = F.ctc_loss(log_probs, targets.to(device), [len(log_probs)] * BATCH, [CHARS] * BATCH)
        optimizer.zero_grad()
        loss.backward()
        nn.utils.clip_grad_norm_(model.parameters(), 5.0)
        optimizer.step()
        hyps = greedy_decode(log_probs.detach())
        match = sum(difflib.SequenceMatcher(None, h, r).ratio() for h, r in zip(hyps, refs, strict=False)) / BATCH
        if step % 5 == 0:
            print(f"step {step:3d}  ctc {loss.item():.3f}  char match {match:.3f}")


if __name__ == "__main__":
    main()
