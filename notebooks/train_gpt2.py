"""The job in gpt2-h100.gpuviz: GPT-2 124M on batches of changing length, ending in one that does not fit.

PYTHONPATH=benchmarks gpuviz run -o gpt2.gpuviz notebooks/train_gpt2.py
"""

import torch
from gpt import GPT, train_step

import gpuviz

torch.manual_seed(0)
torch.cuda.set_per_process_memory_fraction(24 * 2**30 / torch.cuda.get_device_properties(0).total_memory)
with gpuviz.mark("set-up"):
    model = GPT().cuda()
    optimizer = torch.optim.AdamW(model.parameters())


def train(lengths: list[int], batch: int) -> None:
    for length in lengths:
        tokens = torch.randint(50257, (batch, length)).pin_memory()
        loss = train_step(model, optimizer, tokens.cuda(non_blocking=True))
        print(f"{batch} x {length}: loss {loss.item():.2f}")


with gpuviz.mark("warm-up"):
    train([256, 256], batch=16)
with gpuviz.mark("training"):
    train(torch.randint(256, 1024, (30,)).tolist(), batch=16)
with gpuviz.mark("larger batch"):
    try:
        train([1024], batch=32)
    except torch.OutOfMemoryError:
        print("32 x 1024 does not fit")
    train([1024] * 4, batch=8)
