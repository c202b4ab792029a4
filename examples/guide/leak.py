"""Keeps each step's last prediction, and with it all of that step's logits."""

import torch
from transformers import GPT2Config, GPT2LMHeadModel

model = GPT2LMHeadModel(GPT2Config(use_cache=False)).cuda()
optimizer = torch.optim.AdamW(model.parameters())

predictions = []
for _ in range(30):
    tokens = torch.randint(50257, (2, 512), device="cuda")
    output = model(tokens, labels=tokens)
    predictions.append(output.logits[:, -1].detach())
    output.loss.backward()
    optimizer.step()
    optimizer.zero_grad()
