"""Jobs with planted faults, for torchrun: `gloo_jobs.py NAME [ARGUMENT]`. None of them knows of gpuviz."""

import contextlib
import ctypes
import datetime
import gc
import os
import pathlib
import signal
import sys
import time

import calling  # noqa: F401 (makes importing torch quicker)
import torch
import torch.distributed as dist

RANK = int(os.environ.get("RANK", 0))


def train(before_step, steps=12, model=None):
    model = torch.nn.parallel.DistributedDataParallel(model or torch.nn.Linear(64, 64))
    optimizer = torch.optim.SGD(model.parameters(), 0.1)
    for step in range(steps):
        before_step(step)
        model(torch.ones(4, 64)).sum().backward()
        optimizer.step()


def healthy():
    train(lambda step: time.sleep(0.005))


def slow_with_checkpoints():
    def load(step):
        time.sleep(0.15 * (RANK == 1) + 0.8 * (RANK == 0 and step in (4, 9)))

    train(load, steps=18)


def slow_in_backward():
    class Slow(torch.nn.Linear):
        def forward(self, x):
            (result := super().forward(x)).register_hook(lambda gradient: time.sleep(0.15 * (RANK == 1)))
            return result + 1

    train(lambda step: None, model=Slow(64, 64))


def mostly_communication():
    """It takes enough steps that the one which gpuviz's scan of the heap holds up is not the typical one."""
    large = torch.ones(1 << 24)
    train(lambda step: dist.all_reduce(large, async_op=True).wait(), 32)


def garbage():
    heap = [[[]] for _ in range(600_000 * (RANK == 1))]
    train(lambda step: heap and gc.collect())


def slow_behind_a_group():
    """Rank 2 holds up rank 1 in their pair, and rank 1 then holds up rank 0 through no fault of its own."""
    groups = [dist.new_group(ranks) for ranks in ([1, 2], [0, 1])]
    for _ in range(10):
        time.sleep(0.15 * (RANK == 2))
        for group in groups:
            if group != dist.GroupMember.NON_GROUP_MEMBER:
                dist.all_reduce(torch.ones(8), group=group)


def hold_the_gil():
    """Rank 2 holds it until the test writes to the pipe."""
    os.dup2(os.open("log", os.O_WRONLY | os.O_CREAT | os.O_APPEND), sys.stderr.fileno())
    pair = dist.new_group([1, 2])
    dist.barrier()
    if RANK == 2:
        pipe, byte = os.open("pipe", os.O_RDWR), ctypes.create_string_buffer(1)
        torch.ones(1000)  # the last sighting
        ctypes.PyDLL(None).read(pipe, byte, 1)
    if RANK:
        dist.all_reduce(torch.ones(8), group=pair)
    dist.all_reduce(torch.ones(8))


def wait_for_a_file():
    dist.barrier()
    while RANK == 0 and not pathlib.Path("go").exists():
        time.sleep(0.5)  # saving a checkpoint
    dist.all_reduce(torch.ones(8))


def die():
    def kill(step):
        if RANK == 1 and step == 5 and os.environ["TORCHELASTIC_RESTART_COUNT"] == "0":
            time.sleep(1.5)
            os.kill(os.getpid(), signal.SIGKILL)

    train(kill)


def wait_for(name):
    while not pathlib.Path(name).exists():
        time.sleep(0.1)


def disagree():
    """Each group has its own fault. No rank ends before the test has seen them all."""
    ones, names = torch.ones(8), ("size", "dtype", "operation", "path")
    groups = {name: dist.new_group(group_desc=name) for name in names}
    for group in groups.values():
        dist.all_reduce(ones, group=group)

    def log(value):
        dist.all_reduce(torch.tensor(value), group=groups["path"], async_op=True)

    for step in range(4):
        log(1.0)
        if RANK == 1 and step == 1:
            log(5.0)
        log(2.0)
    dist.all_reduce(ones.int() if RANK else ones, group=groups["dtype"], async_op=True)
    if RANK:
        dist.barrier(groups["operation"], async_op=True)
    else:
        dist.broadcast(ones, 0, groups["operation"], async_op=True)
    # A broadcast that is received into a larger tensor does no harm.
    dist.broadcast(torch.ones(8), 0, groups["size"])
    dist.broadcast(torch.ones(8 + RANK), 0, groups["size"], async_op=True)
    wait_for("go")
    os._exit(0)


def give_up():
    """Rank 1 raises and destroys its group. It is still cleaning up when rank 0 fails, and the launcher kills it."""
    dist.all_reduce(torch.ones(8))
    try:
        if RANK == 1:
            raise ValueError("bad sample")
        dist.all_reduce(torch.ones(8))
    except ValueError:
        dist.destroy_process_group()
        time.sleep(100)


def sleep_through_a_timeout():
    pair = dist.new_group(timeout=datetime.timedelta(seconds=8))
    for step in range(2):
        if RANK == 1 and step == 1:
            time.sleep(10)  # the long sleep
        with contextlib.suppress(RuntimeError):
            dist.all_reduce(torch.ones(8), group=pair)
    time.sleep(2)


def every_operation():
    from torch.distributed import _functional_collectives as functional
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import Shard, distribute_tensor

    x, other = torch.ones(6), 1 - RANK
    dist.broadcast(x, 1)
    dist.all_reduce(x.half(), async_op=True).wait()
    dist.all_gather([torch.empty(6), torch.empty(6)], x)
    dist.all_to_all_single(torch.empty(2 + 8 * RANK), x, [1 + 4 * RANK] * 2, [1, 5])
    for work in dist.batch_isend_irecv([dist.P2POp(dist.isend, x, other), dist.P2POp(dist.irecv, x.clone(), other)]):
        work.wait()
    with dist._coalescing_manager():
        dist.all_reduce(x), dist.all_reduce(x.clone())
    dist.barrier()
    reduce = torch.compile(lambda x: functional.all_reduce(x * 2, "sum", dist.group.WORLD) + 1, backend="aot_eager")
    reduce(x).sum().item()
    mesh = init_device_mesh("cpu", (2,))
    distribute_tensor(x, mesh, [Shard(0)], src_data_rank=None).full_tensor()
    fully_shard(torch.nn.Linear(4, 4), mesh=mesh)(torch.ones(4, 4)).sum().backward()


def worker(rank, store):
    dist.init_process_group("gloo", init_method=f"file://{store}", rank=rank, world_size=2)
    dist.all_reduce(torch.ones(100))


def forked_rank(rank, store, size, job):
    global RANK
    RANK = rank
    dist.init_process_group("gloo", store.as_uri(), datetime.timedelta(seconds=120), size, rank)
    globals()[job]()
    dist.destroy_process_group()


if __name__ == "__main__":
    store = pathlib.Path(f"store-{os.environ['TORCHELASTIC_RUN_ID']}-{os.environ['TORCHELASTIC_RESTART_COUNT']}")
    size, timeout = int(os.environ["WORLD_SIZE"]), datetime.timedelta(seconds=120)
    dist.init_process_group("gloo", store.absolute().as_uri(), timeout, size, RANK)
    globals()[sys.argv[1]](*sys.argv[2:])
    dist.destroy_process_group()
