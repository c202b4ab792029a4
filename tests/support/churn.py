"""Random work for the allocator, on several devices, streams and threads."""

import contextlib
import random
import threading

import standin
from truth import MIB, empty


def churn(seed, steps, kept, streams):
    import torch

    choose = random.Random(seed)
    for _ in range(steps):
        device, roll = choose.randrange(len(streams)), choose.random()
        if roll < 0.5 and len(kept) < 60:
            size = choose.choice(
                [choose.randrange(1, 4096), int(2 ** choose.uniform(9, 26)), choose.randrange(1, 24) * MIB]
            )
            with torch.cuda.stream(choose.choice(streams[device])), contextlib.suppress(torch.OutOfMemoryError):
                kept.append(empty(size, f"cuda:{device}"))
        elif roll < 0.9 and kept:
            kept.pop(choose.randrange(len(kept)))
        elif roll < 0.99 and kept:
            tensor = choose.choice(kept)
            tensor.record_stream(choose.choice(streams[tensor.device.index]))
        elif roll > 0.998:
            torch.cuda.empty_cache()
        elif torch.cuda.get_device_name() == "Stand-in GPU":
            standin.set_busy(choose.random() < 0.5)


def make_streams():
    import torch

    devices = range(torch.cuda.device_count())
    return [[torch.cuda.default_stream(d), torch.cuda.Stream(d), torch.cuda.Stream(d)] for d in devices]


def in_threads(work, count):
    threads = [threading.Thread(target=work, args=(index,)) for index in range(count)]
    for thread in threads:
        thread.start()
    return threads
