"""Trains a ResNet-34 to sort product photos into catalogue categories."""

import io
import time

import numpy as np
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision import models, transforms


class Catalogue(Dataset):
    def __init__(self, transform):
        self.transform = transform
        self.jpegs = []
        rng = np.random.default_rng(0)
        for _ in range(16):
            photo = Image.fromarray(rng.integers(0, 256, (48, 64, 3), dtype=np.uint8)).resize((512, 384))
            buffer = io.BytesIO()
            photo.save(buffer, "JPEG", quality=85)
            self.jpegs.append(buffer.getvalue())

    def __len__(self):
        return 20_000

    def __getitem__(self, index):
        label = index % len(self.jpegs)
        return self.transform(Image.open(io.BytesIO(self.jpegs[label])).convert("RGB")), label


def main():
    augment = transforms.Compose(
        [transforms.RandomResizedCrop(224), transforms.RandomHorizontalFlip(), transforms.PILToTensor()]
    )
    loader = DataLoader(Catalogue(augment), batch_size=32, shuffle=True, pin_memory=True)  # the fault
    with torch.device("cuda"):
        model = models.resnet34(num_classes=16)
    criterion = torch.nn.CrossEntropyLoss()
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    since = time.time()
    for i, (photos, labels) in enumerate(loader, 1):  # the fault
        photos, labels = photos.cuda(non_blocking=True) / 255, labels.cuda(non_blocking=True)
        optimizer.zero_grad()
        loss = criterion(model(photos), labels)
        loss.backward()
        optimizer.step()
        if i % 10 == 0:
            print(f"[{i}] loss {loss.item():.3f}")
        if i >= 15 and time.time() - since > 4:
            break


if __name__ == "__main__":
    main()
