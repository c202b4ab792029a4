"""The jobs that overhead.py times. ResNet-50 is GPU-bound. The others are launch-bound, the worst case for a profiler.

A step's time varies by about a tenth however long it is, so the launch-bound steps are short, to fit in more of them.
"""

import contextlib
import gc
import os
import time
import traceback
from collections.abc import Callable, Iterator
from multiprocessing.connection import Client
from pathlib import Path
from types import SimpleNamespace

import gpt
import torch

DEPTH = 40  # Python frames above each allocation of the `allocation` workload.
ALLOCATIONS_PER_STEP = 2000
COLLECT_GARBAGE = "collect garbage"  # The benchmark sends this in place of a workload's name.
DEVICE = "cuda" if torch.cuda.is_available() else "cpu"  # On a CPU the models are tiny, and only check the script.


def _llama(layers: int) -> torch.nn.Module:
    """That many layers of Llama 3.2 1B, with random weights."""
    from transformers import AutoModelForCausalLM, LlamaConfig

    width, vocabulary = (2048, 128256) if DEVICE == "cuda" else (64, 1000)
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
    model, prompt = _llama(4).eval(), torch.ones(1, 16, dtype=torch.long, device=DEVICE)
    return lambda: model.generate(prompt, max_new_tokens=5, min_new_tokens=5, do_sample=False, pad_token_id=0)


def lora() -> Callable[[], object]:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(_llama(2), LoraConfig(r=16, target_modules="all-linear", task_type="CAUSAL_LM"))
    model.gradient_checkpointing_enable()
    optimizer = torch.optim.AdamW([each for each in model.train().parameters() if each.requires_grad], fused=True)
    tokens = torch.randint(1000, (1, 256), device=DEVICE)

    def step() -> None:
        model(input_ids=tokens, labels=tokens, use_cache=False).loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def resnet() -> Callable[[], object]:
    from torchvision.models import resnet50

    batch, side = (256, 224) if DEVICE == "cuda" else (2, 32)
    model = resnet50().to(DEVICE, memory_format=torch.channels_last)
    optimizer = torch.optim.SGD(model.parameters(), lr=0.01, momentum=0.9)
    images = torch.randn(batch, 3, side, side, device=DEVICE).to(memory_format=torch.channels_last)
    labels = torch.randint(1000, (batch,), device=DEVICE)

    def step() -> None:
        with torch.autocast("cuda", torch.bfloat16, enabled=images.is_cuda):
            loss = torch.nn.functional.cross_entropy(model(images), labels)
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()

    return step


def allocation() -> Callable[[], object]:
    device = torch.device(DEVICE)

    def step(depth: int = DEPTH) -> None:
        if depth > 1:
            return step(depth - 1)
        for _ in range(ALLOCATIONS_PER_STEP):
            torch.empty(256, device=device)
        return None

    return lambda: step(DEPTH - len(traceback.extract_stack()))


def time_steps(step: Callable[[], object], seconds: float) -> float:
    """Run at least one step, and go on for that long. Returns the mean time of a step."""
    steps, began = 0, time.perf_counter()
    while not steps or time.perf_counter() - began < seconds:
        step()
        steps += 1
    if DEVICE == "cuda":
        torch.cuda.synchronize()
    return (time.perf_counter() - began) / steps


@contextlib.contextmanager
def _on_fixed_cores() -> Iterator[None]:
    """A shared machine's cores differ in speed from second to second, so every kernel's job uses the same two."""
    allowed = os.sched_getaffinity(0)
    for task in Path("/proc/self/task").iterdir():
        with contextlib.suppress(FileNotFoundError, ProcessLookupError):  # A listed thread may have ended since.
            if (task / "comm").read_text().startswith("pt_autograd"):
                os.sched_setaffinity(int(task.name), {sorted(allowed)[len(allowed) // 2]})
    os.sched_setaffinity(0, {max(allowed)})
    yield
    os.sched_setaffinity(0, allowed)  # A profiler's threads would inherit the restriction.


def serve(steps: dict[str, Callable[[], object]], address: str) -> None:
    """Time one step whenever the benchmark asks. It all happens in one cell, since a new cell has new stacks."""
    with Client(address) as benchmark:
        while name := benchmark.recv():
            if name == COLLECT_GARBAGE:
                benchmark.send(gc.collect())
                continue
            with _on_fixed_cores():
                seconds = time_steps(steps[name], 0)
            benchmark.send(seconds)


def check_shapes_in_own_time(kernels: int) -> None:
    """gpuviz checks some operators in each second. A kernel that waits for its turn must not save those up."""
    from gpuviz.capture.native import shape_budget

    vars(shape_budget)["time"] = SimpleNamespace(monotonic=lambda: time.monotonic() / kernels)


def prepare(names: list[str]) -> dict[str, Callable[[], object]]:
    """Build each workload, and run its first step, which is slow."""
    steps = {name: globals()[name]() for name in names}
    for step in steps.values():
        step()
    return steps


def describe_machine() -> str:
    return f"{torch.cuda.get_device_name() if DEVICE == 'cuda' else 'No GPU'}, torch {torch.__version__}"
