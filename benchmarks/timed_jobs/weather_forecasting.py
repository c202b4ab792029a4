"""Six-hour global forecast with a patch transformer."""

import logging
import time

import numpy as np
import torch
from torch import nn

log = logging.getLogger("forecast")
VARS, LAT, LON, PATCH = 16, 128, 256, 8
BATCH, WIDTH, DEPTH = 20, 1024, 4
MAX_STEPS, MAX_SECONDS = 230, 28


class Forecaster(nn.Module):
    def __init__(self):
        super().__init__()
        self.embed = nn.Conv2d(VARS, WIDTH, PATCH, PATCH)
        self.pos = nn.Parameter(0.02 * torch.randn(LAT * LON // PATCH**2, WIDTH))
        layer = nn.TransformerEncoderLayer(WIDTH, 16, 4 * WIDTH, 0.0, batch_first=True)
        self.mixer = nn.TransformerEncoder(layer, DEPTH)
        self.unembed = nn.ConvTranspose2d(WIDTH, VARS, PATCH, PATCH)

    def forward(self, state):
        grid = self.embed(state)
        tokens = self.mixer(grid.flatten(2).transpose(1, 2) + self.pos)
        return state + self.unembed(tokens.transpose(1, 2).reshape(grid.shape))


class Trainer:
    def __init__(self, device):
        self.device = device
        with torch.device(device):
            self.model = Forecaster()
            self.area = torch.linspace(-1.55, 1.55, LAT).cos()[:, None]
        self.opt = torch.optim.AdamW(self.model.parameters(), lr=1e-4)
        self.outputs = []

    def sample(self):
        now = torch.randn(BATCH, VARS, LAT, LON, device=self.device)
        return now, 0.9 * now.roll(2, -1) + 0.1 * torch.randn_like(now)

    def training_step(self, now, later):
        error = self.model(now) - later
        loss = (self.area * error.square()).mean()
        self.opt.zero_grad()
        loss.backward()
        self.opt.step()
        return {"loss": loss.item(), "error": error.detach().cpu().numpy()}

    def fit(self):
        started = time.monotonic()
        for step in range(MAX_STEPS):
            out = self.training_step(*self.sample())
            self.outputs.append(out)  # the fault
            if step % 10 == 0:
                log.info("step %d loss %.4f", step, np.mean([o["loss"] for o in self.outputs[-10:]]))
            if time.monotonic() - started > MAX_SECONDS:
                break
        bias = np.mean([o["error"][:, 0].mean() for o in self.outputs])
        log.info("2 m temperature bias %.4f", bias)


if __name__ == "__main__":
    logging.basicConfig(level=logging.INFO, format="%(asctime)s %(message)s")
    Trainer("cuda" if torch.cuda.is_available() else "cpu").fit()
