"""Logs statistics of every parameter, with one `.item()` each. With --fixed, it copies them to the host at once."""

import sys

import torch
from torchvision.models import resnet50

model = resnet50().cuda()
optimizer = torch.optim.SGD(model.parameters(), lr=0.01)
images, labels = torch.randn(32, 3, 224, 224, device="cuda"), torch.randint(1000, (32,), device="cuda")

for _ in range(120):
    torch.nn.functional.cross_entropy(model(images), labels).backward()
    if "--fixed" in sys.argv:
        log = torch.stack([x for p in model.parameters() for x in (p.norm(), p.grad.norm(), p.grad.max())]).tolist()
    else:
        log = [x.item() for p in model.parameters() for x in (p.norm(), p.grad.norm(), p.grad.max())]
    optimizer.step()
    optimizer.zero_grad()
