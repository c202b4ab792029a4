"""Trains a small GPT-2 language model on tokenised short stories."""

import time

import torch
from transformers import GPT2Config, GPT2LMHeadModel

VOCAB, CONTEXT, BATCH = 8192, 512, 16
config = GPT2Config(
    vocab_size=VOCAB,
    n_positions=CONTEXT,
    activation_function="gelu_pytorch_tanh",
    bos_token_id=0,
    eos_token_id=0,
    use_cache=False,
)
with torch.device("cuda"):
    model = GPT2LMHeadModel(config)
    corpus = {"train": torch.randint(VOCAB, (2_000_000,)), "val": torch.randint(VOCAB, (100_000,))}
    offsets = torch.arange(CONTEXT)
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4, betas=(0.9, 0.95), fused=True)


def batch_loss(split):
    tokens = corpus[split]
    ids = tokens[torch.randint(len(tokens) - CONTEXT, (BATCH, 1), device="cuda") + offsets]
    with torch.autocast("cuda", dtype=torch.bfloat16):
        return model(input_ids=ids, labels=ids).loss


@torch.no_grad()
def evaluate():
    model.eval()
    losses = torch.stack([batch_loss("val") for _ in range(4)])
    model.train()
    return losses.mean().item()


start, step = time.time(), 0
while step < 15 or time.time() - start < 4:
    for _ in range(2):
        loss = batch_loss("train")
        (loss / 2).backward()
    torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    print(f"step {step}: loss {loss.item():.3f}")
    if step % 15 == 0:
        print(f"step {step}: val loss {evaluate():.3f}")
