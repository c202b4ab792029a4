"""A very long recording: what it adds to the process, what a frame costs, and how fast its file opens.

python benchmarks/long_run.py [--events MILLIONS]
"""

import argparse
import random
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import gpuviz
from gpuviz.views.screen import Screen
from gpuviz.views.sync.link import Link

LIVE_BLOCKS = 200_000


def memory_mib(field: str) -> float:
    return (
        next(int(line.split()[1]) for line in Path("/proc/self/status").read_text().splitlines() if field in line)
        / 1024
    )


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


def interactions(session: gpuviz.Session) -> str:
    (screen, frame), choose, found = viewer(session), random.Random(0), []
    assert screen.scene
    first, last = screen.scene.start, screen.scene.end
    for name in ("cursor move", "zoom"):
        times = []
        for _ in range(30):
            moment, half = choose.randrange(first, last), int((last - first) * 10 ** choose.uniform(-6, -0.5))
            screen.focus.set(**{"window": (moment - half, moment + half)} if name == "zoom" else {"cursor": moment})
            times.append(frame())
        found.append(f"a {name} takes {statistics.median(times):.0f} ms ({max(times):.0f} at worst)")
    return ", ".join(found)


def open_file(path: str) -> None:
    began = time.perf_counter()
    viewer(session := gpuviz.open(path))
    seconds, events = (
        time.perf_counter() - began,
        session._run.traces[0].totals(session._run.traces[0].devices[0]).events,
    )
    print(f"{events:,} events: first picture in {seconds:.2f} s and {memory_mib('VmHWM'):.0f} MiB")
    print(f"  {interactions(session)}")


def main(millions: int) -> None:
    import torch

    device, sizes = torch.device("cuda" if torch.cuda.is_available() else "cpu"), [1 << n for n in range(8, 18)] * 10

    def steps(count: int) -> None:
        for _ in range(count):
            kept = [torch.empty(size, device=device) for size in sizes]
            while kept:
                kept.pop()

    steps(100)
    before, frames, rounds = memory_mib("VmRSS"), [], millions * 10**6 // (3 * len(sizes) * 250)
    with tempfile.TemporaryDirectory() as folder:
        files = [f"{folder}/{name}.gpuviz" for name in ("short", "long", "crowded")]
        with gpuviz.record(files[1]) as session:
            short, (_, frame) = gpuviz.record(files[0]), viewer(session)
            for done in range(rounds):
                steps(250)
                frames.append(frame())
                if done == rounds // 10:
                    short.stop()
            added = memory_mib("VmHWM") - before
        (recorded,), tenth = session.report()["devices"], max(rounds // 10, 1)
        early, late = statistics.median(frames[:tenth]), statistics.median(frames[-tenth:])
        print(f"{recorded['events']:,} events on {device}, {recorded['dropped']} dropped, with a live view")
        print(
            f"  {added:.0f} MiB added; a frame takes {early:.1f} ms in the first tenth, x{late / early:.2f} in the last"
        )
        crowd = [torch.empty(128, device=device) for _ in range(LIVE_BLOCKS * (device.type == "cuda"))]
        with gpuviz.record(files[2]):
            crowd = crowd or [torch.empty(128) for _ in range(LIVE_BLOCKS)]
            steps(20_000)  # more chunks than stay loaded, so that moves have to replay some
        for file, label in zip(files, ("", "", f"With {len(crowd):,} live blocks, "), strict=True):
            print(label, end="", flush=True)
            subprocess.run([sys.executable, __file__, "--open", file], check=True)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100)
    parser.add_argument("--open", help=argparse.SUPPRESS)
    options = parser.parse_args()
    open_file(options.open) if options.open else main(options.events)
