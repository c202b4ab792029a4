"""Jobs that only allocate, each with one fault."""

import contextlib
import ctypes
import functools

import standin
import torch
from truth import MIB

empty = functools.partial(torch.empty, dtype=torch.uint8, device="cuda")  # adds no frame of its own


def _limit(mib):
    torch.cuda.set_per_process_memory_fraction(mib * MIB / torch.cuda.mem_get_info()[1])


def _scattered():
    """64 MiB held in each of seven segments of 256."""
    [empty(256 * MIB) for _ in range(7)]
    return [empty(64 * MIB) for _ in range(28)][::4]


def oom_capacity():
    _limit(1024)
    return empty(700 * MIB), empty(400 * MIB)  # refused


def oom_fragmentation():
    _limit(2048)
    return _scattered(), empty(512 * MIB)  # refused


def oom_other_stream():
    _limit(2048)
    with torch.cuda.stream(torch.cuda.Stream()):
        empty(1800 * MIB)
        pin = empty(20 * MIB)
    return pin, empty(512 * MIB)  # refused


def oom_graph_pool():
    _limit(2048)
    with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
        empty(1800 * MIB)
    return pool, empty(512 * MIB)  # refused


def oom_outside_torch():
    address, runtime = ctypes.c_void_p(), ctypes.CDLL(None)
    runtime.cudaMalloc(ctypes.byref(address), ctypes.c_size_t(12_000 * MIB))
    try:
        return empty(2000 * MIB), empty(3000 * MIB)  # refused
    finally:
        runtime.cudaFree(address)


def batch_size_search():
    _limit(1024)
    for mib in (4096, 2048, 1500, 800):
        with contextlib.suppress(torch.OutOfMemoryError):
            return empty(mib * MIB)
    return None


def leak_until_oom():
    _limit(512)
    kept = []
    while True:
        empty(8 * MIB)
        kept.append(empty(20 * MIB))  # the leak


def leak_under_a_limit():
    _limit(1000)
    kept = []
    for _ in range(20):
        empty(20 * MIB)
        kept.append(empty(20 * MIB))  # the leak
    return kept


def waste_fragmentation():
    for mib in range(100, 400, 30):
        empty(mib * MIB)


def waste_other_stream():
    for _ in range(3):
        with torch.cuda.stream(torch.cuda.Stream()):
            empty(600 * MIB)


def waste_graph_pool():
    pools = [torch.cuda.MemPool() for _ in range(3)]
    for pool in pools:
        with torch.cuda.use_mem_pool(pool):
            empty(600 * MIB)
    return pools


def waste_pending_free():
    standin.set_busy(True)
    side = torch.cuda.Stream()
    for _ in range(8):
        empty(128 * MIB).record_stream(side)
    standin.set_busy(False)


def waste_empty_cache():
    for _ in range(20):
        empty(50 * MIB)
        torch.cuda.empty_cache()  # the churn


def waste_retries():
    _limit(300)
    for _ in range(10):
        for sizes in ([140, 140], [280], [90, 90, 90], [290]):
            with torch.cuda.stream(torch.cuda.Stream()):
                [empty(mib * MIB) for mib in sizes]


def waste_pinned_rounding():
    return [empty(mib * MIB, device="cpu", pin_memory=True) for mib in (33, 33, 65, 129)]
