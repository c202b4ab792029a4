"""What recording costs the job, beside PyTorch's own recorder. Modes take turns within one process.

python benchmarks/overhead.py [--hugging-face] [--rounds N]
"""

import argparse
import contextlib
import statistics
import tempfile
import time
import traceback
from collections.abc import Callable, Iterator
from pathlib import Path

import gpt
import torch

import gpuviz

DEPTH, TENSORS = 40, 20_000


class Comparison:
    def __init__(self, folder: Path) -> None:
        self.file = folder / "benchmark.gpuviz"
        self.events = self.dropped = self.bytes = 0

    @contextlib.contextmanager
    def recording(self) -> Iterator[None]:
        with gpuviz.record(self.file, overwrite=True) as session:
            yield
        (device,) = session.report()["devices"]
        self.events += device["events"]
        self.dropped += device["dropped"]
        self.bytes += self.file.stat().st_size

    @contextlib.contextmanager
    def history(self) -> Iterator[None]:
        torch.cuda.memory._record_memory_history(stacks="python", max_entries=10**6)
        yield
        torch.cuda.memory._record_memory_history(None)

    def run(self, measure: Callable[[], float], rounds: int) -> dict[str, list[float]]:
        modes = {"off": contextlib.nullcontext, "gpuviz": self.recording, "history": self.history}
        seconds: dict[str, list[float]] = {name: [] for name in modes}
        for turn in range(rounds):
            for name in list(modes)[:: 1 if turn % 2 else -1]:
                with modes[name]():
                    seconds[name].append(measure())
        return seconds

    def __str__(self) -> str:
        return f"{self.events:,} events, {self.dropped} dropped, {self.bytes / self.events:.2f} bytes an event"


def allocate_and_free(depth: int = DEPTH) -> float:
    """Seconds for one, on the calling thread's clock."""
    if len(traceback.extract_stack()) < depth:
        return allocate_and_free(depth)
    device, batches = torch.device("cuda"), []
    for _ in range(20):
        began = time.perf_counter()
        for _ in range(TENSORS // 20):
            torch.empty(256, device=device)
        batches.append(time.perf_counter() - began)
    return statistics.median(batches) / (TENSORS // 20)


def allocations(folder: Path, rounds: int) -> None:
    allocate_and_free()
    pristine = statistics.median(allocate_and_free() for _ in range(rounds))
    seconds = Comparison(folder).run(allocate_and_free, rounds)
    off = statistics.median(seconds["off"])
    added = {
        name: statistics.median(a - b for a, b in zip(seconds[name], seconds["off"], strict=True)) for name in seconds
    }
    print(f"Allocate and free, {DEPTH} frames deep: {off * 1e6:.2f} µs ({pristine * 1e6:.2f} µs before any recording)")
    print(f"  gpuviz +{added['gpuviz'] * 1e6:.3f} µs, 1/{added['history'] / added['gpuviz']:.0f} of history's")
    print(f'  _record_memory_history(stacks="python") +{added["history"] * 1e6:.2f} µs')

    tight, began = Comparison(folder), time.perf_counter()
    with tight.recording():
        while time.perf_counter() - began < 5:
            allocate_and_free(0)
    print(f"Tight torch.empty loop for 5 s: {tight}")


def hugging_face_gpt2() -> torch.nn.Module:
    from transformers import GPT2Config, GPT2LMHeadModel

    class Loss(GPT2LMHeadModel):
        def forward(self, tokens: torch.Tensor) -> torch.Tensor:
            return super().forward(tokens, labels=tokens).loss

    return Loss(GPT2Config())


def training(folder: Path, rounds: int, model: torch.nn.Module, name: str) -> None:
    optimizer = torch.optim.AdamW(model.cuda().parameters())
    tokens = torch.randint(50257, (1, 128), device="cuda")

    def measure() -> float:
        """The mean over a whole second, so that the controller's own work is in it."""
        for _ in range(3):
            gpt.train_step(model, optimizer, tokens)
        time.sleep(0.55)  # a recording names each stack once, at its first drain
        torch.cuda.synchronize()
        steps, began = 0, time.perf_counter()
        while time.perf_counter() - began < 1:
            gpt.train_step(model, optimizer, tokens)
            steps += 1
        torch.cuda.synchronize()
        return (time.perf_counter() - began) / steps

    measure()
    comparison = Comparison(folder)
    seconds = comparison.run(measure, rounds)
    print(f"GPT-2 124M ({name}), 1 x 128 tokens: {statistics.median(seconds['off']) * 1e3:.1f} ms a step; {comparison}")
    for mode in ("gpuviz", "history"):
        low, median, high = statistics.quantiles(a / b for a, b in zip(seconds[mode], seconds["off"], strict=True))
        print(f"  {mode} x{median:.3f} (quartiles {low:.3f} to {high:.3f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=15)
    parser.add_argument("--hugging-face", action="store_true", help="train the GPT-2 of `transformers`")
    parser.add_argument("--no-training", action="store_true")
    options = parser.parse_args()
    print(f"{torch.cuda.get_device_name()}, torch {torch.__version__}")
    with tempfile.TemporaryDirectory() as folder:
        allocations(Path(folder), options.rounds * 3)
        if not options.no_training:
            model, name = (hugging_face_gpt2(), "transformers") if options.hugging_face else (gpt.GPT(), "gpt.py")
            training(Path(folder), options.rounds, model, name)


if __name__ == "__main__":
    main()
