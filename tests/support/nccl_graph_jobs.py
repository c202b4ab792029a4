"""Jobs with CUDA graphs, direct NCCL calls and symmetric memory, for two ranks on a real GPU or on the stand-in."""

import ctypes
import json
import os
import pathlib
import sys
import time

import nccl
import standin
import torch
import torch.distributed as dist
from nccl import RANK
from nccl_plugin import KINDS, Direct, against_profiler, all_reducer, as_one_graph, captured
from processes import wait_until

import gpuviz

HANG_AFTER = 1


def as_the_profiler_sees():
    with gpuviz.record("run", nccl=True) as session:
        nccl.start()
        found = {kind: against_profiler(session, kind) for kind in KINDS}
    pathlib.Path(f"profiled-{RANK}.json").write_text(json.dumps(found))


def hangs_since(session, moment):
    """With so little patience, NCCL's first connection counts as a hang too, until the files show its end."""
    found = session.report(hang_after=HANG_AFTER)["findings"]
    hangs = (each for each in found if each["kind"] == "hang")
    return [each for each in hangs if each["time"] - each["waited_ns"] > moment - HANG_AFTER * 10**9 // 2]


def meet(store, place):
    """Real ranks wait for each other in NCCL, and the stand-in's do not. A lag would pass for a clock's offset."""
    if standin.is_in_use():
        store.set(f"{place} {RANK}", "")
        store.wait([f"{place} {1 - RANK}"])


def hang(kind):
    """Rank 1 stays away from the fourth round until the recording says so, or for 20 s at most."""
    nccl.start()
    store = dist.distributed_c10d._get_default_store()
    meet(store, "started")
    call = all_reducer(kind, 1 << 16)
    work = as_one_graph(call) if "replayed" in kind else call
    for _ in range(3):
        work()
    torch.cuda.synchronize()
    left_at = time.time_ns()
    meet(store, "left")
    if RANK == 0 and standin.is_in_use():  # Its ranks do not wait for each other.
        ctypes.CDLL(None).standin_set_collective_time(30_000_000)
        (as_one_graph(call) if "replayed" in kind else call)()
        store.wait(["seen"])
        os._exit(0)  # torch would wait for the stream at exit.
    if RANK == 1:
        try:
            session = gpuviz.open("run", follow=True)
            found = wait_until(lambda: hangs_since(session, left_at), 20)
            pathlib.Path("findings.json").write_text(json.dumps(found))
            session.export("hung.gpuviz")
        finally:
            store.set("seen", "")
            work()
    else:
        work()
    torch.cuda.synchronize()


def hang_after_a_late_start(kind):
    time.sleep(RANK * HANG_AFTER)
    hang(kind)


def every_kind():
    """Eager calls and replays take turns on each communicator. The graph has a forked stream and a coalesced call."""
    nccl.start()
    direct, other = Direct(), 1 - RANK
    x, y, whole = (torch.zeros(size, device="cuda") for size in (1024, 1024, 2048))

    def work():
        dist.all_reduce(x)
        dist.all_gather_into_tensor(whole, x, async_op=True).wait()
        for pending in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, other), dist.P2POp(dist.irecv, y, other)]):
            pending.wait()
        direct.all_gather(whole, x)
        direct.exchange(x, y, other)

    work()
    torch.cuda.synchronize()
    graph = captured(work)
    for _ in range(3):
        graph.replay()
        work()
    torch.cuda.synchronize()
    graph.reset()
    direct.destroy()


def compiled():
    """torch.compile captures the graph in the second call, and replays it from then on."""
    from torch.distributed._functional_collectives import all_reduce

    nccl.start()
    step = torch.compile(lambda x: all_reduce(x * 2, "sum", dist.group.WORLD) + 1, mode="reduce-overhead")
    x = torch.ones(1024, device="cuda")
    for _ in range(6):
        assert step(x).sum().item() == 5 * 1024
    torch.compiler.reset()


def symmetric():
    import torch.distributed._symmetric_memory as symm_mem

    if torch.cuda.device_count() == 1:
        os.environ.update(TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES="1", TORCH_SYMM_MEM_DISABLE_MULTICAST="1")
    nccl.start()
    name = dist.group.WORLD.group_name
    x = symm_mem.empty(1024, device="cuda").fill_(1)
    symm_mem.rendezvous(x, name)
    assert torch.ops.symm_mem.one_shot_all_reduce(x, "sum", name).sum().item() == 2048
    graph = captured(lambda: torch.ops.symm_mem.two_shot_all_reduce_(x, "sum", name))
    graph.replay(), graph.replay()
    assert x.sum().item() == 4096


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
    if not standin.is_in_use():
        dist.destroy_process_group()
