"""A very long recording: what it adds to the process, what a frame costs, and how fast its file opens.

python benchmarks/long_run.py [--events MILLIONS]
"""

import argparse
import statistics
import tempfile

from interaction import measure_in_a_new_process, memory_mib, viewer

import gpuviz

LIVE_BLOCKS = 200_000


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
        for file in files:
            measure_in_a_new_process(file)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--events", type=int, default=100)
    main(parser.parse_args().events)
