"""The flags through which benchmarks/advice.py applies a fix to a job, and PyTorch's own figures for the run.

A job is an ordinary script for one GPU. It imports this file and never gpuviz, needs no network, and is seeded here,
so that it does the same in every run:

    import flags
    import torch

    args = flags.parse(batch=64)
    model = flags.prepared(Net().cuda())
    optimizer = flags.optimizer(torch.optim.AdamW, model.parameters(), lr=1e-3)
    loader = torch.utils.data.DataLoader(dataset(flags.samples()), batch_size=args.batch)
    for index, (x, y) in enumerate(loader, 1):
        (loss(model(x.cuda()), y.cuda()) / args.accum).backward()
        if index % args.accum == 0:
            optimizer.step()
            optimizer.zero_grad()
    flags.finish()

Each flag stands for an edit that the job's author would make on reading a fix. A job must obey every one that its
author could make, or good advice is scored as a failure.

    --batch N               Use `args.batch` as the batch size, in evaluation too.
    --accum N               Run `args.accum` batches for each optimizer step.
    --steps N               Take `args.steps` optimizer steps, or serve that many requests.
    --setup LINES           Pass each model that trains, or the one that serves, through `prepared`.
    --loss LINES            Nothing: `prepared` applies them to a causal language model that is given `labels`.
    --optim fused|adamw8bit Make each optimizer with `optimizer`.
    --nograd 1              If the job evaluates with gradients on by mistake, do that inside `with evaluation():`.
    --eval_accumulation N   With the Trainer, pass `eval_accumulation_steps=args.eval_accumulation or None`.
    --attn sdpa             If the job computes attention's scores itself, declare this flag, and use SDPA under it.
    --dtype bf16            If the job serves a 32-bit model, declare this flag, and cast the model and its inputs.
    --length N              If its texts vary in length, declare this flag, and cut them to that many tokens.
    --cap BYTES             Nothing: `parse` limits the allocator.
    --truth FILE            Call `finish` last. The file is written at exit, after a crash too.

To try a job: PYTHONPATH=benchmarks/jobs python job.py
"""

import argparse
import atexit
import contextlib
import json
import random
import re
from collections.abc import Iterable
from pathlib import Path
from types import SimpleNamespace
from typing import Any

import torch

_DEFAULTS = {
    "batch": 8,
    "accum": 1,
    "steps": 6,
    "setup": "",
    "loss": "",
    "optim": "",
    "nograd": 0,
    "eval_accumulation": 0,
    "cap": 0,
    "truth": "",
}
_args = argparse.Namespace()
_finished = False


def parse(**defaults: int | float | str) -> argparse.Namespace:
    """Call this before using the GPU. The keywords are the job's own defaults, and a new name makes a new flag."""
    parser = argparse.ArgumentParser()
    for name, default in (_DEFAULTS | defaults).items():
        parser.add_argument(f"--{name}", type=type(default), default=default)
    parser.parse_args(namespace=_args)
    random.seed(0)
    torch.manual_seed(0)
    torch.set_num_threads(1)  # Many jobs run at once.
    if _args.cap:
        torch.cuda.set_per_process_memory_fraction(_args.cap / torch.cuda.get_device_properties(0).total_memory)
    atexit.register(_write_truth)
    return _args


def samples() -> int:
    """How long a dataset must be for one epoch to take --steps optimizer steps."""
    return _args.steps * _args.accum * _args.batch


def prepared(model: torch.nn.Module) -> Any:
    """The model with a fix's lines run on it, unless they say that they are for another class."""
    meant = re.findall(r"# model is the '(\w+)'", _args.setup)
    names = {"torch": torch, "model": model}
    if not meant or type(model).__name__ in meant:
        exec(_args.setup, names)
    if _args.loss and hasattr(model, "get_output_embeddings"):
        whole = model.forward

        def forward(input_ids: Any, attention_mask: Any = None, labels: Any = None, **others: Any) -> Any:
            if labels is None:
                return whole(input_ids, attention_mask, **others)
            given = names | {"input_ids": input_ids, "attention_mask": attention_mask, "labels": labels}
            exec(_args.loss, given)
            del given["hidden"], given["parts"]  # The function that the lines define keeps `given` in a cycle.
            return SimpleNamespace(loss=given.pop("loss"))

        model.forward = forward
    return names["model"]


def optimizer(
    kind: type[torch.optim.Optimizer], parameters: Iterable[torch.Tensor], **options: Any
) -> torch.optim.Optimizer:
    """`kind(parameters, **options)` for the parameters that train, or what --optim puts in its place."""
    trained = [parameter for parameter in parameters if parameter.requires_grad]
    if _args.optim == "adamw8bit":
        from bitsandbytes.optim import AdamW8bit

        return AdamW8bit(trained, **options)
    if _args.optim == "fused":
        options["fused"] = True
    return kind(trained, **options)


def evaluation() -> contextlib.AbstractContextManager[Any]:
    """Stands where the job's author forgot `torch.no_grad()`, and does nothing without --nograd."""
    return torch.no_grad() if _args.nograd else contextlib.nullcontext()


def finish() -> None:
    """Says that the job reached its end."""
    global _finished
    torch.cuda.synchronize()
    _finished = True


def _write_truth() -> None:
    stats = torch.cuda.memory_stats()
    truth = {
        "args": vars(_args),
        "finished": _finished,
        "ooms": stats.get("num_ooms"),
        "peak_allocated": stats.get("allocated_bytes.all.peak"),
        "peak_reserved": stats.get("reserved_bytes.all.peak"),
    }
    if _args.truth:
        Path(_args.truth).write_text(json.dumps(truth))
    else:
        print(json.dumps(truth))
