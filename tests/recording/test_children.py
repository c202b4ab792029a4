"""Groups inside one process, hooks, and workers that somebody else's code starts."""

import dataclasses
import pathlib
import threading

import pytest

import gpuviz
from gpuviz import hooks


def start_workers(method):
    import gloo_jobs
    import torch

    with gpuviz.record("run") as session:
        store = pathlib.Path("store").absolute()
        torch.multiprocessing.start_processes(gloo_jobs.worker, (store,), 2, start_method=method)
        list(torch.utils.data.DataLoader(range(4), num_workers=1))
        rows = session.collectives().to_pylist()
    return [(row["rank"], row["operation"], row["bytes"]) for row in rows], len(list(session.path.glob("*.gpuviz")))


@pytest.mark.parametrize("method", ["fork", "spawn"])
def test_workers_record_themselves(cpu, built_hooks, method):
    assert cpu.call(start_workers, method) == [[[0, "all_reduce", 400], [1, "all_reduce", 400]], 3]


def use_hooks():
    import torch
    import torch.distributed as dist

    dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
    events, groups, threads, go_on = [], [], set(), threading.Event()

    def listen(event):
        go_on.wait()
        threads.add(threading.current_thread())
        events.append(event)
        raise ValueError("mine")

    with (
        hooks.register_process_group_hook(groups.append),
        hooks.register_collective_start_hook(listen),
        hooks.register_collective_end_hook(listen),
    ):
        dist.all_reduce(torch.ones(3))
        dist.broadcast(torch.ones(5), 0, group=(later := dist.new_group([0])))
        with pytest.raises(RuntimeError):
            dist.all_gather([torch.ones(2)], torch.ones(3))
        dist.destroy_process_group(later)
        go_on.set()
    dist.barrier()
    assert len(threads) == 1 and threading.current_thread() not in threads
    assert all(event.members == (0,) and event.function == "use_hooks" for event in events)
    with pytest.raises(dataclasses.FrozenInstanceError):
        events[0].bytes = 0
    seen = sorted((event.ended_at is not None, event.operation, event.bytes, bool(event.error)) for event in events)
    return seen, [(event.action, event.group) for event in groups]


def test_hooks_need_no_recording_and_cannot_stall_a_collective(cpu, built_hooks):
    seen, groups = cpu.call(use_hooks)
    calls = [["all_gather", 12], ["all_reduce", 12], ["broadcast", 20]]
    assert seen == [[False, *call, False] for call in calls] + [[True, *c, c[0] == "all_gather"] for c in calls]
    assert groups == [["created", "0"], ["created", "1"], ["destroyed", "1"]]


def hook_without_distributed():
    import torch

    torch.distributed.is_available = lambda: False
    with hooks.register_collective_end_hook(print) as handle, gpuviz.record() as session:
        torch.ones(3)
    return handle.dropped, len(session.allocations()), len(session.collectives())


def test_hooks_where_torch_has_no_distributed(cpu):
    assert cpu.call(hook_without_distributed) == [0, 1, 0] and not cpu.notices
