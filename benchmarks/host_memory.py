"""Checks the host sampler's cost and accuracy, and the findings about pinned batches. It needs a GPU for those.

    python benchmarks/host_memory.py --out FOLDER [--gib 50]

Each check is a process of its own, and they run at once. Their recordings are saved in FOLDER.
"""

import argparse
import collections
import json
import mmap
import os
import re
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

MIB, GIB, WORKERS = 1 << 20, 1 << 30, 8


def touched(size):
    """Memory in small pages, which are the dearest for the kernel to count."""
    import numpy as np

    memory = mmap.mmap(-1, size, mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS)
    memory.madvise(mmap.MADV_NOHUGEPAGE)
    pages = np.frombuffer(memory, np.uint8)[:: mmap.PAGESIZE]
    with ThreadPoolExecutor(16) as pool:
        list(pool.map(lambda part: part.fill(1), np.array_split(pages, 64)))
    return pages


def fork_workers(pages, copied):
    """Each worker writes to `copied` bytes of its parent's memory, and so gets its own copy of them."""
    pids, (done, tell) = [], os.pipe()
    for number in range(WORKERS):
        if not (pid := os.fork()):
            pages[number * len(pages) // WORKERS :][: copied // mmap.PAGESIZE] = 2
            os.write(tell, b".")
            time.sleep(120)
            os._exit(0)
        pids.append(pid)
    for _ in pids:
        os.read(done, 1)
    return pids


def end(pids):
    for pid in pids:
        os.kill(pid, signal.SIGKILL)
    for pid in pids:
        os.waitpid(pid, 0)


def in_proc(pid):
    file, sums = Path(f"/proc/{pid}/smaps_rollup"), collections.Counter()
    text = (file if file.exists() else file.with_name("smaps")).read_text()
    for name, size in re.findall(r"^(\w+): +(\d+) kB", text, re.MULTILINE):
        sums[name] += int(size) * 1024
    return sums


def against_proc(session, pids):
    """Each figure as gpuviz has it, and as /proc has it."""
    session.host()  # The first call imports libraries, which takes memory.
    time.sleep(1)  # Children are measured on request at most once a second.
    row = session.host().to_pylist()[-1]
    with ThreadPoolExecutor(WORKERS) as pool:
        own, *children = pool.map(in_proc, ["self", *pids])
    # PSS would divide a library's pages among other jobs too. The total counts them once.
    files = own["Rss"] - own["Anonymous"] if own["Pss_File"] else 0
    total = files + sum(each["Pss"] - each["Pss_File"] for each in (own, *children))
    truth = {"resident": own["Rss"], "children": sum(each["Pss"] for each in children), "total": total}
    return {name: [row[name], size] for name, size in truth.items()}


def errors(pairs):
    return {f"{name}_error": ours and f"{ours / truth - 1:+.1%}" for name, (ours, truth) in pairs.items()}


def sampler_load(seconds):
    """The sampler's share of a core, and the longest that this thread took to map, touch and unmap a page."""
    thread = next(each for each in threading.enumerate() if each.name == "gpuviz-host")
    clock, longest = time.pthread_getcpuclockid(thread.ident), 0
    began, used = time.monotonic(), time.clock_gettime(clock)
    while (now := time.monotonic()) < began + seconds:
        with mmap.mmap(-1, mmap.PAGESIZE) as page:
            page[0] = 1
        longest = max(longest, time.monotonic() - now)
        time.sleep(0.001)
    share = (time.clock_gettime(clock) - used) / (time.monotonic() - began)
    return {"share_of_a_core": f"{share:.2%}", "longest_page_fault_ms": round(longest * 1000, 1)}


def large(session, options):
    pages = touched(size := int(options.gib * GIB))
    alone = sampler_load(options.seconds / 3)
    pids = fork_workers(pages, size // 100)
    try:
        forked = sampler_load(options.seconds)
        return {"gib": options.gib, "alone": alone, "with_8_workers": forked | errors(against_proc(session, pids))}
    finally:
        end(pids)


def accuracy(session, options):
    pids = fork_workers(pages := touched(256 * MIB), len(pages) * mmap.PAGESIZE // WORKERS)
    try:
        time.sleep(options.seconds)
        return errors(against_proc(session, pids))
    finally:
        end(pids)


def train_on_pinned_batches(keep):
    import torch

    class Images(torch.utils.data.Dataset):
        def __len__(self):
            return 60

        def __getitem__(self, index):
            return torch.zeros(14, 3, 224, 224), torch.zeros(14, dtype=torch.long)

    model = torch.nn.Linear(224, 4, device="cuda")
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    loader = torch.utils.data.DataLoader(Images(), batch_size=None, num_workers=4, pin_memory=True)
    line = sys._getframe().f_lineno + 1
    for images, _ in loader:
        model(images.to("cuda", non_blocking=True)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
        keep(images[0, 0, 0])
        time.sleep(0.05)
    return {"loader_line": line}


kept = []
CHECKS = {
    "large": large,
    "accuracy": accuracy,
    "pinned_leak": lambda *_: train_on_pinned_batches(kept.append),
    "pinned_healthy": lambda *_: train_on_pinned_batches(lambda view: None),
}


def check(options):
    import torch  # noqa: F401 (sampling begins once it is imported)

    import gpuviz

    with gpuviz.record(options.out / f"{options.one}.gpuviz", overwrite=True) as session:
        result = CHECKS[options.one](session, options)
    # The jobs sleep in place of GPU work, so hints about their steps are left out.
    found = (each for each in session.report()["findings"] if each["kind"] != "slow_step")
    findings = [f"{each['kind']} ({each['cause']}): {each['message']}" for each in found]
    print(options.one, json.dumps(result | {"findings": findings}, indent=2))


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--gib", type=float, default=50, help="the size of the large process")
    parser.add_argument("--seconds", type=float, default=9, help="for how long the sampler's load is measured")
    parser.add_argument("--one", choices=CHECKS)
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    if options.one:
        return check(options)
    jobs = [subprocess.Popen([sys.executable, *sys.argv, "--one", name]) for name in CHECKS]
    sys.exit(max([job.wait() != 0 for job in jobs]))


if __name__ == "__main__":
    main()
