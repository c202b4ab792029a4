# Tumour grading from slide patches
import time

import numpy as np
import torch
import torch.nn.functional as F
import torchvision
from torch.utils.data import DataLoader, Dataset, RandomSampler

BS, CROP, REGION = 80, 224, 1664
N_STEPS, VAL_EVERY, VAL_SLIDES, TIME_LIMIT = 170, 10, 16, 27
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"


class TrainPatches(Dataset):
    def __len__(self):
        return BS * N_STEPS

    def __getitem__(self, i):
        patch = np.random.default_rng(i).integers(0, 256, (3, CROP, CROP), dtype=np.uint8)
        return torch.from_numpy(patch), i % 4


class ValSlides(Dataset):
    def __init__(self):
        self.regions = {}

    def __len__(self):
        return 20000

    def read_region(self, i):
        return np.random.default_rng(10**6 + i).random((3, REGION, REGION), dtype=np.float32)

    def __getitem__(self, i):
        if i not in self.regions:
            self.regions[i] = self.read_region(i)  # the fault
        o = (REGION - CROP) // 2
        return torch.tensor(self.regions[i][:, o : o + CROP, o : o + CROP]), i % 4


def validate(model, loader):
    model.eval()
    hits = 0
    with torch.no_grad():
        for x, y in loader:
            hits += (model(x.to(DEVICE)).argmax(1) == y.to(DEVICE)).sum()
    model.train()
    return float(hits) / VAL_SLIDES


def run():
    val_set = ValSlides()
    train_dl = DataLoader(TrainPatches(), BS, shuffle=True, num_workers=3)
    val_dl = DataLoader(
        val_set, 4, sampler=RandomSampler(val_set, num_samples=VAL_SLIDES), num_workers=2, persistent_workers=True
    )
    model = torchvision.models.resnet50(num_classes=4).to(DEVICE)
    opt = torch.optim.SGD(model.parameters(), 1e-3, momentum=0.9)
    t0 = time.time()
    for step, (x, y) in enumerate(train_dl, 1):
        loss = F.cross_entropy(model(x.to(DEVICE) / 255), y.to(DEVICE))
        opt.zero_grad()
        loss.backward()
        opt.step()
        if step % VAL_EVERY == 0:
            print(f"step {step} loss {loss.item():.3f} val acc {validate(model, val_dl):.2f}", flush=True)
        if time.time() - t0 > TIME_LIMIT:
            break


if __name__ == "__main__":
    run()
