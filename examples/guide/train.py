"""Trains GPT-2 on random tokens, within the memory of a 24 GiB GPU."""

import argparse

import torch
from torch.utils.data import DataLoader
from transformers import GPT2Config, GPT2LMHeadModel

parser = argparse.ArgumentParser()
parser.add_argument("--batch-size", type=int, default=8)
parser.add_argument("--accumulate", type=int, default=1)
options = parser.parse_args()
torch.cuda.set_per_process_memory_fraction(min(24 * 2**30 / torch.cuda.mem_get_info()[1], 1.0))

loader = DataLoader(torch.randint(50257, (192, 1024)), batch_size=options.batch_size)
model = GPT2LMHeadModel(GPT2Config(use_cache=False)).cuda()
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)

for number, tokens in enumerate(loader, start=1):
    tokens = tokens.cuda()
    with torch.autocast("cuda", torch.bfloat16):
        loss = model(tokens, labels=tokens).loss / options.accumulate
    loss.backward()
    if number % options.accumulate == 0:
        optimizer.step()
        optimizer.zero_grad()
