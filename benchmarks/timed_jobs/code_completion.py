"""Pre-train a small GPT-2 on tokenised source files."""

import math
import tempfile
from pathlib import Path

import torch
from transformers import GPT2Config, GPT2LMHeadModel

MODEL_ARGS = {"vocab_size": 8192, "n_positions": 512, "n_embd": 768, "n_layer": 6, "n_head": 12}
TRAIN_ARGS = {"batch_size": 16, "max_steps": 48, "eval_steps": 14, "learning_rate": 3e-4}


def get_batch(tokens, device):
    rows = torch.randint(len(tokens), (TRAIN_ARGS["batch_size"],))
    ids = tokens[rows].to(device)
    return {"input_ids": ids, "labels": ids, "use_cache": False}


@torch.no_grad()
def evaluate(model, tokens, device):
    model.eval()
    losses = torch.stack([model(**get_batch(tokens, device)).loss for _ in range(3)])
    model.train()
    return math.exp(losses.mean().item())


def save_checkpoint(model, step, output_dir):
    weights = {name: t.cpu() for name, t in model.state_dict().items()}
    path = Path(output_dir, "last.pt")
    torch.save({"step": step, "model": weights}, path.with_suffix(".tmp"))
    path.with_suffix(".tmp").replace(path)


def main(output_dir):
    torch.manual_seed(42)
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    corpus = torch.randint(MODEL_ARGS["vocab_size"], (4096, MODEL_ARGS["n_positions"]))
    train_tokens, eval_tokens = corpus[:-256], corpus[-256:]
    with device:
        model = GPT2LMHeadModel(GPT2Config(bos_token_id=0, eos_token_id=0, **MODEL_ARGS))
    optimizer = torch.optim.AdamW(model.parameters(), lr=TRAIN_ARGS["learning_rate"], weight_decay=0.1)

    for global_step in range(1, TRAIN_ARGS["max_steps"] + 1):
        loss = model(**get_batch(train_tokens, device)).loss
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        optimizer.zero_grad()
        if global_step % TRAIN_ARGS["eval_steps"] == 0:
            perplexity = evaluate(model, eval_tokens, device)
            save_checkpoint(model, global_step, output_dir)
            print({"step": global_step, "loss": round(loss.item(), 3), "eval_ppl": round(perplexity, 1)})


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as run_dir:
        main(run_dir)
