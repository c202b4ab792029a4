"""What an afternoon in a notebook leaves on the GPU."""

import copy

import torch
from transformers import GPT2Config, GPT2LMHeadModel

model = GPT2LMHeadModel(GPT2Config(use_cache=False)).cuda()
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(50257, (4, 1024), device="cuda")

snapshots = []
for _ in range(5):
    model(tokens, labels=tokens).loss.backward()
    optimizer.step()
    optimizer.zero_grad()
    snapshots.append(copy.deepcopy(model.state_dict()))

preview = model(tokens)
