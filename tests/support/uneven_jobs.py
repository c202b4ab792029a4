"""Gloo jobs with uneven work, a skipped module or a slow part, most of them also with gpuviz's advice followed."""

import contextlib
import datetime
import os
import pathlib
import time

import torch
import torch.distributed as dist
from torch import nn


class Tokens(nn.Linear):
    delay = 0.0

    def forward(self, x):
        y = super().forward(x)
        time.sleep(len(x) / 20_000 + self.delay)  # This stands for work that grows with the tokens.
        return y.relu()


def train(batches, model=None, between=lambda: None):
    model = nn.parallel.DistributedDataParallel(model or Tokens(8, 8))
    optimizer = torch.optim.SGD(model.parameters(), 0.01)
    for batch in batches:
        between()
        model(batch).sum().backward()
        optimizer.step()


def tokens_in_turn(rank, advised):
    train(torch.ones(1600 if advised else 3000 if step % 2 == rank else 200, 8) for step in range(12))


def more_tokens(rank, advised):
    train(torch.ones(1600 if advised else 3000 if rank else 200, 8) for _ in range(10))


def busy_expert(rank, advised):
    shares = [1600, 1600] if advised else [200, 3000]
    for _ in range(10):
        received = torch.empty(2 * shares[rank], 8)
        dist.all_to_all_single(received, torch.ones(3200, 8), [shares[rank]] * 2, shares)  # dispatch
        time.sleep(len(received) / 40_000)
        dist.all_to_all_single(torch.empty(3200, 8), received, shares, [shares[rank]] * 2)


def slow_forward(rank, advised):
    (model := Tokens(8, 8)).delay = 0.15 * (rank and not advised)
    train((torch.ones(4, 8) for _ in range(10)), model)


class Samples(torch.utils.data.Dataset):
    def __init__(self, delay):
        self.delay = delay

    def __len__(self):
        return 16

    def __getitem__(self, index):
        time.sleep(self.delay)
        return torch.ones(1000, 8)


def slow_loader(rank, advised):
    train(torch.utils.data.DataLoader(Samples(0.15 * rank), None, num_workers=4 * advised))


def slow_logging(rank, advised):
    train(torch.utils.data.DataLoader(Samples(0), None), between=lambda: time.sleep(0.15 * (rank and not advised)))


class Multimodal(nn.Module):
    def __init__(self):
        super().__init__()
        self.vision = nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8))
        self.layers = nn.ModuleList(nn.Linear(8, 8) for _ in range(3))

    def forward(self, x, image, advised):
        if image is not None:
            x = x + self.vision(image)  # the tower
        elif advised:
            x = x + 0 * self.vision(torch.zeros(1, 8))
        for layer in self.layers:
            x = layer(x)
        return x


def skipped_tower(rank, advised):
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.fsdp import fully_shard

    mesh, model = init_device_mesh("cpu", (2,)), Multimodal()
    for part in (*model.vision, *model.layers, model):
        fully_shard(part, mesh=mesh)
    with contextlib.nullcontext() if advised else contextlib.suppress(RuntimeError):
        for step in range(4):
            if step == 2 and not advised:
                dist.distributed_c10d._set_pg_timeout(datetime.timedelta(seconds=3))
            model(torch.ones(4, 8), None if (step, rank) == (2, 1) else torch.ones(4, 8), advised).sum().backward()


def mesh_groups(rank, advised):
    from torch.distributed.device_mesh import init_device_mesh

    mesh = init_device_mesh("cpu", (1, 2), mesh_dim_names=("dp", "tp"))
    for group in (mesh.get_group("dp"), dist.new_group(group_desc="embedding"), None):
        dist.all_reduce(torch.ones(8), group=group)


def _rank(rank, store, job, advised):
    dist.init_process_group("gloo", store.as_uri(), datetime.timedelta(seconds=120), 2, rank)
    globals()[job](rank, advised)


def record(job, advised):
    import gpuviz

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    with gpuviz.record(f"run-{advised}"):
        arguments = pathlib.Path(f"store-{advised}").absolute(), job, advised
        torch.multiprocessing.start_processes(_rank, arguments, 2, start_method="fork")
