"""Jobs that use host memory well or badly. `python host_jobs.py NAME` runs one."""

import contextlib
import os
import sys
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset

MIB = 1 << 20
kept = []


class Batches(Dataset):
    """From Python 3.14 a worker gets its dataset by pickle, so `on_each` can be a lambda only where it is forked."""

    def __init__(self, count, mib=8, on_each=None):
        self.count, self.mib, self.on_each = count, mib, on_each

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        if self.on_each:
            self.on_each(index)
        return torch.zeros(max(int(self.mib * MIB) // 64, 1), 16)


def train(data, keep=lambda batch: None, *, device="cpu", pause=0.04, epochs=1, **options):
    model = torch.nn.Linear(16, 1, device=device)
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = DataLoader(data, batch_size=None, **options)
    for _ in range(epochs):
        for batch in loader:  # the loader's line
            model(batch[:4].to(device)).sum().backward()
            optimizer.step()
            keep(batch)
            time.sleep(pause)


LOADER_LINE = 1 + [line.endswith("loader's line") for line in Path(__file__).read_text().splitlines()].index(True)


def pinned_leak():
    train(
        Batches(30, 4), lambda batch: kept.append(batch[0]), device="cuda", pause=0.01, num_workers=2, pin_memory=True
    )


def pinned_healthy():
    train(Batches(20, 9), device="cuda", pause=0.02, epochs=2, num_workers=2, prefetch_factor=4, pin_memory=True)


def shared_leak(count=50):
    train(Batches(count), lambda batch: kept.append(batch[0]), num_workers=1)


def shared_leak_while_others_free(count=50):
    """A file that this job never maps shrinks as fast as the leak grows, so the use of /dev/shm stays level."""
    with tempfile.TemporaryFile(dir="/dev/shm") as other:
        os.posix_fallocate(other.fileno(), 0, count * 8 * MIB)

        def keep(batch):
            kept.append(batch[0])
            other.truncate((count - len(kept)) * 8 * MIB)

        train(Batches(count), keep, num_workers=1)


def heap_leak(count=60):
    train(Batches(count, 0), lambda batch: kept.append(np.ones(MIB)), pause=0.05)


def worker_leak(count=60):
    """A forked worker starts at its parent's size, so it becomes the largest process, which the kernel kills."""
    data = Batches(count, 0, lambda index: kept.append(np.ones(MIB)))
    train(data, pause=0.08, num_workers=1, multiprocessing_context="fork")


def copy_on_write(epochs=1):
    rows = [bytes([index % 256]) * 2000 for index in range(120_000)]
    data = Batches(60, 0, lambda index: sum(map(len, rows[index * 2000 : (index + 1) * 2000])))
    train(data, pause=0.1, epochs=epochs, num_workers=1, multiprocessing_context="fork")


def restarted_workers():
    copy_on_write(epochs=2)


def filling_cache():
    train(Batches(60, 0), lambda batch: len(kept) < 40 and kept.append(np.ones(MIB)), pause=0.05)


def fragmented_heap():
    model = torch.nn.Sequential(torch.nn.Linear(256, 2048), torch.nn.GELU(), torch.nn.Linear(2048, 8))
    optimizer = torch.optim.Adam(model.parameters())
    for rows in np.random.default_rng(0).integers(500, 2500, 130).tolist():
        model(torch.ones(rows, 256)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()


def endless_heap_leak():
    heap_leak(250)


def endless_worker_leak():
    worker_leak(250)


def endless_shared_leak():
    shared_leak(100)


def large_batches():
    list(DataLoader(Batches(40, 25), batch_size=4, num_workers=2))


def large_load():
    torch.ones(1)
    time.sleep(1)
    kept.extend(np.ones(8 * MIB) for _ in range(30))


@contextlib.contextmanager
def cgroup(name, limit):
    """A memory cgroup under this process's own. It yields None where the machine allows none."""
    lines = (line.split(":", 2) for line in Path("/proc/self/cgroup").read_text().splitlines())
    controllers, own = max(((kinds, path) for _, kinds, path in lines if kinds in ("memory", "")), default=("", "/"))
    folder = Path("/sys/fs/cgroup", controllers, own.lstrip("/"), name)
    try:
        try:
            folder.mkdir()
            with (folder / ("memory.limit_in_bytes" if controllers else "memory.max")).open("r+") as file:
                file.write(str(limit))
        except OSError:
            yield None
        else:
            yield folder
    finally:
        for _ in range(50):  # A killed job's workers take a moment to end.
            with contextlib.suppress(OSError):
                folder.rmdir()
            if not folder.exists():
                break
            time.sleep(0.2)


if __name__ == "__main__":
    globals()[sys.argv[1]]()
