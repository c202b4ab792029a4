from collections import defaultdict
from dataclasses import dataclass

import pandas as pd
import torch
from torch import Tensor, nn


@dataclass
class Config:
    fields: int = 20
    buckets: int = 100_000
    campaigns: int = 50
    dim: int = 16
    batch_size: int = 4096
    steps: int = 36


class DeepFM(nn.Module):
    def __init__(self, c: Config) -> None:
        super().__init__()
        self.emb = nn.Embedding(c.buckets, c.dim)
        nn.init.normal_(self.emb.weight, std=0.02)
        self.deep = nn.Sequential(
            nn.Linear(c.fields * c.dim, 512), nn.ReLU(), nn.Linear(512, 256), nn.ReLU(), nn.Linear(256, 1)
        )

    def forward(self, ids: Tensor) -> Tensor:
        e = self.emb(ids)
        fm = 0.5 * (e.sum(1).square() - e.square().sum(1)).sum(1)
        return fm + self.deep(e.flatten(1)).squeeze(1)


class CalibrationReport:
    def __init__(self) -> None:
        self.totals = defaultdict(lambda: [0.0, 0.0])

    def update(self, campaign: Tensor, prob: Tensor, click: Tensor) -> None:
        for row in torch.stack([campaign.float(), prob, click], dim=1):
            key, expected, observed = row.cpu().numpy()  # the fault
            entry = self.totals[int(key)]
            entry[0] += expected
            entry[1] += observed

    def frame(self) -> pd.DataFrame:
        df = pd.DataFrame.from_dict(self.totals, orient="index", columns=["expected", "observed"])
        return df.assign(ratio=df.expected / df.observed.clip(lower=1))


def train(c: Config) -> None:
    device = "cuda" if torch.cuda.is_available() else "cpu"
    model = DeepFM(c).to(device)
    optim = torch.optim.Adagrad(model.parameters(), lr=0.01)
    report = CalibrationReport()
    for _ in range(c.steps):
        ids = torch.randint(c.buckets, (c.batch_size, c.fields), device=device)
        click = (torch.rand(c.batch_size, device=device) < 0.05).float()
        logit = model(ids)
        loss = nn.functional.binary_cross_entropy_with_logits(logit, click)
        optim.zero_grad(set_to_none=True)
        loss.backward()
        optim.step()
        report.update(ids[:, 0] % c.campaigns, logit.detach().sigmoid(), click)
    print(report.frame().sort_values("ratio").tail())


if __name__ == "__main__":
    train(Config())
