"""`gpuviz.fit` beside Lightning's Tuner, as each finds GPT-2's largest batch within 24 GiB.

python benchmarks/tuner.py
"""

import tempfile
import time

import gpt
import lightning
import torch
from lightning.pytorch.tuner import Tuner
from predictions import limited_to

import gpuviz

CAPACITY, LENGTH = 24 << 30, 512


class Training(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        with torch.device("cuda"):
            self.model = gpt.GPT()
        self.batch_size, self.tried = 2, set()

    def train_dataloader(self):
        return torch.utils.data.DataLoader(torch.randint(64, (10_000, LENGTH)), self.batch_size)

    def training_step(self, tokens):
        self.tried.add(len(tokens))
        with torch.autocast("cuda", torch.bfloat16):
            return self.model(tokens)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters())


def with_tuner(training):
    with tempfile.TemporaryDirectory() as folder:
        trainer = lightning.Trainer(default_root_dir=folder, logger=False, enable_progress_bar=False, max_epochs=1)
        return Tuner(trainer).scale_batch_size(training, mode="binsearch", margin=0), len(training.tried)


def with_fit(training):
    optimizer = training.configure_optimizers()

    def step(batch):
        gpt.train_step(training.model, optimizer, torch.randint(64, (batch, LENGTH), device="cuda"))

    found = gpuviz.fit(step, capacity=CAPACITY)
    return found["batch"], found["runs"]


if __name__ == "__main__":
    for search in (with_fit, with_tuner, with_fit):  # The first pays for loading kernels, so it is repeated.
        with limited_to(CAPACITY):
            began = time.perf_counter()
            batch, runs = search(Training())
        print(f"{search.__name__}: a batch of {batch}, in {runs} runs and {time.perf_counter() - began:.1f} s")
