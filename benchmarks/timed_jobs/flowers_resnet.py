"""Trains a ResNet-50 to classify 102 flower species."""

import time

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision.models import resnet50


class Flowers(Dataset):
    def __init__(self, size=3072):
        self.images = torch.randint(0, 256, (128, 3, 240, 240), dtype=torch.uint8)
        self.labels = torch.randint(0, 102, (size,))

    def __len__(self):
        return len(self.labels)

    def __getitem__(self, i):
        top, left = torch.randint(0, 17, (2,)).tolist()
        return self.images[i % len(self.images), :, top : top + 224, left : left + 224], self.labels[i]


def main():
    loader = DataLoader(
        Flowers(), batch_size=128, shuffle=True, num_workers=4, pin_memory=True, persistent_workers=True
    )
    with torch.device("cuda"):
        model = resnet50(num_classes=102).to(memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9, weight_decay=1e-4)
    start, step = time.time(), 0
    for epoch in range(90):
        for images, labels in loader:
            images = images.cuda(non_blocking=True).contiguous(memory_format=torch.channels_last) / 127.5 - 1
            labels = labels.cuda(non_blocking=True)
            with torch.autocast("cuda", dtype=torch.bfloat16):
                loss = F.cross_entropy(model(images), labels, label_smoothing=0.1)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            if step % 10 == 0:
                print(f"epoch {epoch} step {step} loss {loss.item():.3f}")
            if step >= 15 and time.time() - start > 4:
                return


if __name__ == "__main__":
    main()
