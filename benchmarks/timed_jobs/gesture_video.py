"""Trains a 3-D ResNet to recognise hand gestures in short video clips."""

import time

import torch
import torch.nn.functional as F
from torch.utils.data import DataLoader, Dataset
from torchvision.models.video import r3d_18


class Clips(Dataset):
    def __init__(self):
        self.videos = torch.randint(0, 256, (24, 3, 36, 128, 128), dtype=torch.uint8)

    def __len__(self):
        return 3150

    def __getitem__(self, i):
        gesture, first = i % len(self.videos), i % 5
        return self.videos[gesture, :, first : first + 32], gesture


class ErrorLog:
    def __init__(self):
        self.entries = []

    def record(self, loss, clips, labels):
        self.entries.append((loss, clips, labels))  # the fault

    def hardest(self):
        return max(self.entries, key=lambda entry: entry[0])


def main():
    loader = DataLoader(Clips(), batch_size=21, shuffle=True, num_workers=3, pin_memory=True)
    with torch.device("cuda"):
        model = r3d_18(num_classes=24).to(memory_format=torch.channels_last_3d)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    errors, start = ErrorLog(), time.time()
    for step, (clips, labels) in enumerate(loader, 1):
        x = clips.cuda(non_blocking=True).contiguous(memory_format=torch.channels_last_3d) / 255
        y = labels.cuda(non_blocking=True)
        with torch.autocast("cuda", dtype=torch.bfloat16):
            loss = F.cross_entropy(model(x), y)
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        errors.record(loss.item(), clips, labels)  # the fault
        if step >= 15 and time.time() - start > 6:
            break
    worst, clips, labels = errors.hardest()
    print(f"hardest batch: loss {worst:.3f}, {len(clips)} clips, gestures {labels.tolist()}")


if __name__ == "__main__":
    main()
