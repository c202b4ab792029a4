"""Trains a spectrogram transformer to tag bird species in field recordings."""

import time

import torch
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


class Tagger(nn.Module):
    def __init__(self, species=200, width=768):
        super().__init__()
        self.register_buffer("window", torch.hann_window(400))
        self.stem = nn.Conv1d(201, width, 4, stride=2, padding=1)
        self.position = nn.Parameter(torch.randn(250, width) * 0.02)
        self.blocks = nn.Sequential(
            *[nn.TransformerEncoderLayer(width, 12, 4 * width, batch_first=True, norm_first=True) for _ in range(8)]
        )
        self.head = nn.Sequential(nn.LayerNorm(width), nn.Linear(width, species))

    def forward(self, pcm):
        spec = torch.stft(pcm / 32768, 400, 160, window=self.window, return_complex=True).abs().log1p()
        with torch.autocast("cuda", dtype=torch.bfloat16):
            frames = self.stem(spec).transpose(1, 2).contiguous() + self.position
            return self.head(self.blocks(frames).mean(1)).float()


def batches(loader):
    while True:
        for pcm, tags in loader:
            yield pcm.cuda(non_blocking=True), tags.cuda(non_blocking=True)


def main():
    audio = torch.empty(768, 80000, dtype=torch.int16, device="cuda").random_(-8000, 8000).cpu()
    data = TensorDataset(audio, (torch.rand(768, 200) < 0.02).float())
    loader = DataLoader(data, 64, shuffle=True, num_workers=2, pin_memory=True, persistent_workers=True)
    with torch.device("cuda"):
        model = Tagger()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    criterion = nn.BCEWithLogitsLoss()
    history, began = [], time.time()
    for pcm, tags in batches(loader):
        loss = criterion(model(pcm), tags)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()
        history.append(loss.item())
        if len(history) >= 15 and time.time() - began > 4:
            break
    print(f"{len(history)} steps, loss {history[0]:.4f} -> {history[-1]:.4f}")


if __name__ == "__main__":
    main()
