"""Keeps every batch that a pinning DataLoader returns."""

import torch
from torch.utils.data import DataLoader
from torchvision.datasets import FakeData
from torchvision.models import resnet18
from torchvision.transforms import ToTensor

loader = DataLoader(FakeData(2560, transform=ToTensor()), batch_size=64, num_workers=4, pin_memory=True)
model = resnet18().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)

seen = []
for images, labels in loader:
    seen.append(images)
    loss = torch.nn.functional.cross_entropy(model(images.cuda(non_blocking=True)), labels.cuda(non_blocking=True))
    loss.backward()
    optimizer.step()
    optimizer.zero_grad()
