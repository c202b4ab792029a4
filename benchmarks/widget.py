"""What a live widget costs the job: a real ipykernel trains, and a scripted client acknowledges each frame.

python benchmarks/widget.py [--rounds N] [--seconds S]
"""

import argparse
import ast
import queue
import statistics
import time
from pathlib import Path
from typing import Any

from jupyter_client.manager import start_new_kernel

SET_UP = """
import importlib.util, time, torch, gpt, gpuviz
device = "cuda" if torch.cuda.is_available() else "cpu"
model = (gpt.GPT() if device == "cuda" else gpt.GPT(64, 8, 1, 12)).to(device)
optimizer = torch.optim.AdamW(model.parameters())
tokens = torch.randint(64, (1, 128 if device == "cuda" else 8), device=device)

def train(seconds):
    steps, began = 0, time.perf_counter()
    while time.perf_counter() - began < seconds:
        loss = gpt.train_step(model, optimizer, tokens)
        steps += 1
    loss.item()
    return (time.perf_counter() - began) / steps

train(2)
name = torch.cuda.get_device_name() if device == "cuda" else "CPU"
f"{name}, torch {torch.__version__}", device, bool(importlib.util.find_spec("stormlog"))
"""
# What starts each mode, and what ends it.
MODES = {
    "off": ("", ""),
    "gpuviz": ("session = gpuviz.record()", "session.stop()"),
    "gpuviz with the widget": (
        "session = gpuviz.record(); widget = gpuviz.show(session); widget.key",
        "widget.close(); session.stop()",
    ),
    "PyTorch's recorder": (
        'torch.cuda.memory._record_memory_history(stacks="python", max_entries=10**6)',
        "torch.cuda.memory._record_memory_history(None)",
    ),
    "Stormlog": (
        "from stormlog.tracker import MemoryTracker; tracker = MemoryTracker(); tracker.start_tracking()",
        "tracker.stop_tracking()",
    ),
}


class FrontEnd:
    def __init__(self) -> None:
        self._kernel, self._client = start_new_kernel(cwd=str(Path(__file__).parent))
        self.widget: str | None = None
        self.frames = 0

    def close(self) -> None:
        self._client.stop_channels()
        self._kernel.shutdown_kernel()

    def tell_widget(self, data: dict[str, Any]) -> None:
        message = self._client.session.msg("gpuviz_message", {"widget": self.widget, "data": data})
        self._client.control_channel.send(message)

    def run(self, code: str) -> Any:
        request, result = self._client.execute(code), None
        while True:
            try:
                message = self._client.get_iopub_msg(timeout=120)
            except queue.Empty:
                raise SystemExit("the kernel does not answer") from None
            content, ours = message["content"], message["parent_header"].get("msg_id") == request
            frame = content.get("data", {}).get("content", {}) if message["msg_type"] == "comm_msg" else {}
            if frame.get("kind") == "patch":
                self.frames += 1
                self.tell_widget({"kind": "ack", "frame": frame["frame"]})
            elif ours and message["msg_type"] == "error":
                raise SystemExit("\n".join(content["traceback"]))
            elif ours and message["msg_type"] == "execute_result":
                result = content["data"]["text/plain"]
            elif ours and content.get("execution_state") == "idle":
                return ast.literal_eval(result) if result and result[0] in "('0123456789" else None


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=9)
    parser.add_argument("--seconds", type=float, default=2)
    options, front = parser.parse_args(), FrontEnd()
    machine, device, has_stormlog = front.run(SET_UP)
    names = [name for name in MODES if device == "cuda" or name.startswith(("off", "gpuviz"))]
    names = [name for name in names if name != "Stormlog" or has_stormlog]
    ratios: dict[str, list[float]] = {name: [] for name in names[1:]}
    rates, before = [], front.run(f"train({options.seconds})")
    for turn in range(options.rounds):
        for name in names[1:] if turn % 3 == 0 else names[1:3]:  # the others need fewer rounds to tell
            start, stop = MODES[name]
            if (key := front.run(start)) and "widget" in name:
                front.widget = key
                front.tell_widget({"kind": "hello", "view": "view", "greeting": key, "library": False})
            front.frames = 0
            front.run("train(1.2)" if "gpuviz" in name else "train(0.1)")  # each stack is named once, at the start
            while "widget" in name and front.frames < 4:  # and the screen is built once
                front.run("train(0.5)")
            front.frames, began = 0, time.monotonic()
            step = front.run(f"train({options.seconds})")
            rates += [front.frames / (time.monotonic() - began)] * ("widget" in name)
            front.run(stop)
            after = front.run(f"train({options.seconds / 2})")
            ratios[name].append(2 * step / (before + after))  # against the runs on either side, since speed drifts
            before = after
    front.close()
    print(f"{machine}: {before * 1e3:.1f} ms a step; the widget sent {statistics.mean(rates):.1f} frames a second")
    for name, found in ratios.items():
        print(f"  {name}: x{statistics.median(found):.3f} (from {min(found):.3f} to {max(found):.3f})")


if __name__ == "__main__":
    main()
