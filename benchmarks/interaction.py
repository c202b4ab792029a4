"""How soon a long recording is first drawn, and what a cursor move or a zoom then costs. It needs no torch.

python benchmarks/interaction.py [--events MILLIONS] [--keep FOLDER]
"""

import argparse
import random
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
from generated import START

import gpuviz
from gpuviz.core import EVENT, Action
from gpuviz.core.array_types import Addresses, Events, OwnerNumbers, Sizes
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables.rows import FrameRow, ModuleRow, Origin, OwnerRow, StackRow
from gpuviz.session.tables.step_rows import Step
from gpuviz.views.screen import Screen
from gpuviz.views.sync.link import Link

MIB = 1 << 20
LINES, LAYERS, BLOCKS_IN_A_STEP, STEADY_BLOCKS, CROWD = 20, 12, 3000, 600, 200_000
ACTIONS = 100


def _events(action: Action, addresses: Addresses, sizes: Sizes | int, owners: OwnerNumbers | int = 0) -> Events:
    events = np.zeros(len(addresses), EVENT)
    events["action"], events["address"], events["owner"], events["origin"] = action, addresses, owners, 1
    events["requested"] = events["size"] = sizes
    return events


def _one_step(generator: np.random.Generator) -> Events:
    """Like a training step: every fourth block is kept until the backward pass, and the others are freed at once."""
    sizes = np.tile(generator.integers(1, 4096, in_a_layer := BLOCKS_IN_A_STEP // LAYERS) * 512, LAYERS)
    owners = (generator.integers(1, LINES + 1, in_a_layer) + LINES * np.arange(LAYERS)[:, None]).ravel()
    addresses = (1 << 40) + 2 * MIB * (np.arange(BLOCKS_IN_A_STEP) // 4)
    made, asked, freed = (_events(action, addresses, sizes, owners) for action in list(Action)[:3])
    forward = np.stack([made, asked, freed], 1).reshape(-1, 12)[:, :10]
    return np.concatenate([forward.ravel(), np.stack([asked[3::4], freed[3::4]], 1)[::-1].ravel()])


def generate(path: Path, count: int, steady: int) -> None:
    """Write `count` events with gpuviz's own writer, beside `steady` small blocks that are never freed."""
    identity = {"job": "j", "family": "f", "descendant": False, "attempt": 0, "rank": 0, "host": "h", "pid": 1}
    writer, generator = Writer(path, {"time": START, "mode": "native", **identity}), np.random.default_rng(0)
    writer.notes([Origin(1, 1, 0, 0, 0)])
    for n in range(1, LINES * LAYERS + 1):
        line, module = FrameRow(n, "/model.py", n % LINES + 1, "forward"), ModuleRow(n, f"h.{n // LINES}.mlp")
        writer.notes([line, StackRow(n, 0, n), module, OwnerRow(n, n, n, 1)])
    state = [
        _events(Action.SEGMENT_ALLOC, (1 << 40) + 60 * MIB * np.arange(BLOCKS_IN_A_STEP // 120), 60 * MIB),
        _events(Action.SEGMENT_ALLOC, (1 << 41) + 2 * MIB * np.arange(steady // 4096 + 1), 2 * MIB),
        _events(Action.ALLOC, (1 << 41) + 512 * np.arange(steady), 512, np.arange(steady) % LAYERS + 1),
    ]
    writer.checkpoint(0, np.concatenate(state), now := START)
    step = _one_step(generator)
    offsets = np.cumsum(np.resize(generator.integers(1, 12, 100), len(step))) * 1000
    for _ in range(-(-count // len(step))):
        events = step.view(np.uint8).copy().view(EVENT)
        events["time"] = now + offsets
        writer.stream(events)
        writer.notes([Step(now := int(events["time"][-1]) + 10**6, now - 10**6)])
    writer.close(now)


def memory_mib(field: str) -> float:
    lines = Path("/proc/self/status").read_text().splitlines()
    return next(int(line.split()[1]) for line in lines if field in line) / 1024


def viewer(session: gpuviz.Session) -> tuple[Screen, Callable[[], float]]:
    """A screen, and a function that draws and serialises one frame of it and returns the milliseconds."""
    link = Link(session._run, screen := Screen(session._run), lambda message, buffers: None)
    link._receive({"kind": "hello", "greeting": "", "library": False}, True)

    def frame() -> float:
        began = time.thread_time()
        link._draw()
        link._send_changes()
        return (time.thread_time() - began) * 1e3

    return screen, frame


def measure(path: str) -> None:
    began, cpu_began = time.perf_counter(), time.process_time()
    screen, frame = viewer(gpuviz.open(path))
    seconds, cpu, scene, choose = (
        time.perf_counter() - began,
        time.process_time() - cpu_began,
        screen.scene,
        random.Random(0),
    )
    assert scene and scene.totals and scene.layout
    print(
        f"{scene.totals.events:,} events, {len(scene.layout.blocks):,} blocks: "
        f"first picture in {seconds:.2f} s ({cpu:.2f} s of CPU) and {memory_mib('VmHWM'):.0f} MiB"
    )
    print(f"  the findings follow {frame() / 1000:.2f} s later")
    for name in ("cursor move", "zoom"):
        times = []
        for _ in range(ACTIONS):
            moment = choose.randrange(scene.start, scene.end)
            half = int((scene.end - scene.start) * 10 ** choose.uniform(-6, -0.5))
            screen.focus.set(**{"window": (moment - half, moment + half)} if name == "zoom" else {"cursor": moment})
            times.append(frame())
        median, high, worst = np.percentile(times, [50, 95, 100])
        print(f"  a {name} takes {median:.0f} ms, {high:.0f} at the 95th percentile and {worst:.0f} at worst")
    print(f"  {memory_mib('VmHWM'):.0f} MiB by then")


def measure_in_a_new_process(path: Path | str) -> None:
    subprocess.run([sys.executable, __file__, "--open", path], check=True)


def main(millions: int, folder: Path) -> None:
    for count, steady in ((10, STEADY_BLOCKS), (10, CROWD), (millions, STEADY_BLOCKS)):
        if not (path := folder / f"{count}-million-{steady}.gpuviz").exists():
            generate(path, count * 10**6, steady)
        measure_in_a_new_process(path)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=1000)
    parser.add_argument("--keep", type=Path, help="Keep the generated recordings here, and use them again.")
    parser.add_argument("--open", help=argparse.SUPPRESS)
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        measure(options.open) if options.open else main(options.events, options.keep or Path(scratch))
