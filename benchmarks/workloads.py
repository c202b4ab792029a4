"""The jobs that overhead.py times. Each is launch-bound, so every microsecond on the host counts."""

import copy
import functools
import statistics
import time
import traceback
from collections.abc import Callable

import gpt
import torch

DEPTH = 40
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # On a CPU the models are tiny, and only check the script.


@functools.cache
def _llama() -> torch.nn.Module:
    """The shape of Llama 3.2 1B, with random weights."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    width, layers, vocabulary = (2048, 16, 128256) if DEVICE == "cuda" else (64, 2, 1000)
    shape = {
        "hidden_size": width,
        "intermediate_size": 4 * width,
        "num_hidden_layers": layers,
        "vocab_size": vocabulary,
    }
    config = LlamaConfig(**shape, num_attention_heads=32, num_key_value_heads=8, tie_word_embeddings=True)
    with torch.device(DEVICE):
        return AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)


def gpt2() -> Callable[[], object]:
    with torch.device(DEVICE):
        model = gpt.GPT() if DEVICE == "cuda" else gpt.GPT(64, 8, 1, 12)
    optimizer, tokens = torch.optim.AdamW(model.parameters()), torch.randint(64, (1, 128), device=DEVICE)
    return lambda: gpt.train_step(model, optimizer, tokens)


def generate() -> Callable[[], object]:
    model, prompt = _llama().eval(), torch.ones(1, 16, dtype=torch.long, device=DEVICE)
    return lambda: model.generate(prompt, max_new_tokens=10, min_new_tokens=10, do_sample=False, pad_token_id=0)


def lora() -> Callable[[], object]:
    from peft import LoraConfig, get_peft_model

    shared_weights = {id(weight): weight for weight in _llama().parameters()}  # Every kernel must fit on one GPU.
    base = copy.deepcopy(_llama(), shared_weights)
    model = get_peft_model(base, LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([each for each in model.train().parameters() if each.requires_grad], fused=True)
    tokens = torch.randint(1000, (1, 256), device=DEVICE)

    def step() -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def time_steps(step: Callable[[], object], seconds: float) -> float:
    """The mean time of a step. A median would leave out the pauses that a profiler's own thread causes."""
    steps, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        step()
        steps += 1
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps


def time_allocation(depth: int = DEPTH) -> float:
    """The time to allocate and free one tensor, that many Python frames deep."""
    if len(traceback.extract_stack()) < depth:
        return time_allocation(depth)
    device, batches = torch.device(DEVICE), []
    for _ in range(15):
        began = time.perf_counter()
        for _ in range(500):
            torch.empty(256, device=device)
        batches.append(time.perf_counter() - began)
    return statistics.median(batches) / 500


class Workloads:
    def __init__(self, names: list[str]) -> None:
        self._steps = {name: globals()[name]() for name in names}

    def time(self, seconds: float) -> dict[str, float]:
        return {"allocation": time_allocation()} | {
            name: time_steps(step, seconds) for name, step in self._steps.items()
        }
