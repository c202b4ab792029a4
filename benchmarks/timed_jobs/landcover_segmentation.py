"""Trains a dilated convolutional network to segment land cover in multispectral tiles."""

import time

import torch
import torch.nn.functional as F
from torch import nn

BANDS, CLASSES, BATCH, SIZE = 8, 10, 16, 256


def conv(cin, cout, stride=1, dilation=1):
    return nn.Sequential(
        nn.Conv2d(cin, cout, 3, stride, dilation, dilation, bias=False), nn.BatchNorm2d(cout), nn.ReLU(inplace=True)
    )


with torch.device("cuda"):
    body = [conv(256, 256, dilation=d) for d in (1, 2, 4, 1, 2, 4)]
    model = nn.Sequential(conv(BANDS, 256, stride=2), *body, nn.Conv2d(256, CLASSES * 4, 1), nn.PixelShuffle(2))
    tiles = torch.randn(128, BANDS, SIZE, SIZE)
    masks = (tiles[:, 0].sigmoid() * CLASSES).long().clamp(max=CLASSES - 1)
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3)

outputs = []
start = time.time()
for step in range(1, 151):
    idx = torch.randint(len(tiles), (BATCH,), device="cuda")
    logits = model(tiles[idx])
    loss = F.cross_entropy(logits, masks[idx])
    optimizer.zero_grad()
    loss.backward()
    optimizer.step()
    outputs.append({"loss": loss.item(), "probs": logits.detach().softmax(1).cpu()})  # the fault
    if step >= 15 and time.time() - start > 6:
        break

mean_loss = sum(o["loss"] for o in outputs) / len(outputs)
print(f"{step} steps, mean loss {mean_loss:.3f}, final confidence {outputs[-1]['probs'].amax(1).mean():.3f}")
