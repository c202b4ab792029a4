"""Classify weld seam photos and list the hardest ones for relabelling."""

from collections import namedtuple

import torch
from torch.utils import data
from torchvision import models

DEFECTS = ("ok", "porosity", "crack", "undercut", "spatter")
Candidate = namedtuple("Candidate", "loss serial image")


class WeldPhotos(data.Dataset):
    def __init__(self, count, side):
        self.count, self.side = count, side

    def __len__(self):
        return self.count

    def __getitem__(self, serial):
        gen = torch.Generator().manual_seed(serial)
        label = serial % len(DEFECTS)
        image = torch.rand(3, self.side, self.side, generator=gen)
        image[:, self.side // 2 - 4 : self.side // 2 + 4] += 0.1 * label
        return {"image": image, "label": label, "serial": serial}


def train_one_epoch(model, loader, optimizer, device):
    criterion = torch.nn.CrossEntropyLoss(reduction="none", label_smoothing=0.05)
    review = []
    for i, batch in enumerate(loader):
        per_image = criterion(model(batch["image"].to(device)), batch["label"].to(device))
        optimizer.zero_grad()
        per_image.mean().backward()
        optimizer.step()

        losses = per_image.detach().cpu()
        k = int(losses.argmax())
        review.append(Candidate(float(losses[k]), int(batch["serial"][k]), batch["image"][k]))  # the fault
        if i % 10 == 0:
            print(f"[{i}/{len(loader)}] loss={losses.mean():.3f}", flush=True)
    return review


def main(batch_size=56, batches=62, side=224):
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    loader = data.DataLoader(WeldPhotos(batch_size * batches, side), batch_size, shuffle=True, num_workers=3)
    model = models.resnet101(weights=None, num_classes=len(DEFECTS)).to(device)
    optimizer = torch.optim.SGD(model.parameters(), lr=1e-3, momentum=0.9, nesterov=True)
    review = train_one_epoch(model, loader, optimizer, device)
    for c in sorted(review, key=lambda c: -c.loss)[:5]:
        print(f"weld {c.serial}: loss {c.loss:.2f}, brightness {c.image.mean():.2f}")


if __name__ == "__main__":
    main()
