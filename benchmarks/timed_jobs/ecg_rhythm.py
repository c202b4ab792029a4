"""Trains a 1-D convolutional network to classify heart rhythms from 12-lead ECGs."""

import time

import torch
import torch.nn.functional as F
from torch import nn
from torch.utils.data import DataLoader, TensorDataset


def build_model():
    layers, cin = [], 12
    for cout, stride in [(256, 2), (256, 1), (256, 1), (512, 2), (512, 1), (512, 1), (512, 2), (512, 1)]:
        layers += [nn.Conv1d(cin, cout, 9, stride, 4, bias=False), nn.BatchNorm1d(cout), nn.ReLU(inplace=True)]
        cin = cout
    return nn.Sequential(*layers, nn.AdaptiveAvgPool1d(1), nn.Flatten(), nn.Linear(cin, 5))


def train_one_epoch(model, loader, optimizer):
    total = 0.0
    for signal, rhythm in loader:  # the fault
        loss = F.cross_entropy(model(signal.cuda(non_blocking=True)), rhythm.cuda(non_blocking=True))
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()
        total += loss.item()
    return total / len(loader)


def main():
    records = TensorDataset(torch.randn(256, 12, 2500), torch.randint(5, (256,)))
    loader = DataLoader(records, batch_size=64, shuffle=True, num_workers=8, pin_memory=True)  # the fault
    with torch.device("cuda"):
        model = build_model()
    optimizer = torch.optim.Adam(model.parameters(), lr=3e-4)
    start = time.time()
    for epoch in range(1, 301):
        print(f"epoch {epoch}: loss {train_one_epoch(model, loader, optimizer):.4f}")
        if epoch * len(loader) >= 15 and time.time() - start > 4:
            break


if __name__ == "__main__":
    main()
