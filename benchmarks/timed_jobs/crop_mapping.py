import functools
import random

import numpy as np
import torch
from torch import nn

BANDS = 10
CLASSES = 12
SCENE_PX = 768
CHIP_PX = 128
N_SCENES = 90
CHIPS_PER_SCENE = 12
ITERATIONS = 70


@functools.lru_cache(maxsize=40)
def open_scene(scene_id):
    """Surface reflectance for one Sentinel-2 scene."""
    counts = np.random.default_rng(scene_id).integers(0, 10000, (BANDS, SCENE_PX, SCENE_PX), dtype=np.uint16)
    return np.multiply(counts, 1e-4, dtype=np.float32)


def chips():
    while True:
        out = []
        for scene_id in random.sample(range(N_SCENES), 3):
            scene = open_scene(scene_id)
            for _ in range(CHIPS_PER_SCENE):
                r, c = np.random.randint(SCENE_PX - CHIP_PX, size=2)
                out.append(scene[:, r : r + CHIP_PX, c : c + CHIP_PX])
        yield torch.from_numpy(np.stack(out))


def crop_labels(x):
    ndvi = (x[:, 6] - x[:, 2]) / (x[:, 6] + x[:, 2] + 1e-6)
    return ((ndvi + 1) / 2 * CLASSES).long().clamp(0, CLASSES - 1)


def conv(cin, cout, dilation=1):
    return nn.Sequential(
        nn.Conv2d(cin, cout, 3, padding=dilation, dilation=dilation, bias=False),
        nn.BatchNorm2d(cout),
        nn.ReLU(inplace=True),
    )


if __name__ == "__main__":
    random.seed(3)
    device = "cuda" if torch.cuda.is_available() else "cpu"
    net = nn.Sequential(conv(BANDS, 128), *[conv(128, 128, d) for d in (1, 2, 4, 1)], nn.Conv2d(128, CLASSES, 1))
    net.to(device)
    opt = torch.optim.AdamW(net.parameters(), 2e-3)
    sched = torch.optim.lr_scheduler.CosineAnnealingLR(opt, ITERATIONS)
    for it, x in zip(range(ITERATIONS), chips(), strict=False):
        x = x.to(device)
        loss = nn.functional.cross_entropy(net(x), crop_labels(x))
        opt.zero_grad()
        loss.backward()
        opt.step()
        sched.step()
        if it % 10 == 0:
            print(f"iter {it} loss {loss.item():.3f}")
