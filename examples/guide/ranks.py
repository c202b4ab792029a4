"""A DDP job in which rank 2 loads its data slowly. With --hang, rank 1 stops responding after six steps."""

import os
import sys
import time

import torch
import torch.distributed as dist
from torch import nn
from torch.utils.data import DataLoader

rank = int(os.environ["RANK"])
device = torch.device("cuda", rank % torch.cuda.device_count()) if torch.cuda.is_available() else torch.device("cpu")
if device.type == "cuda":
    torch.cuda.set_device(device)
    if torch.cuda.device_count() < int(os.environ["WORLD_SIZE"]):
        # NCCL lets ranks share a GPU if it takes them for different hosts.
        os.environ.update(NCCL_HOSTID=f"rank{rank}", NCCL_SOCKET_IFNAME="lo", NCCL_IB_DISABLE="1")
dist.init_process_group("nccl" if device.type == "cuda" else "gloo")


def collate(samples: list[torch.Tensor]) -> torch.Tensor:
    time.sleep(0.25 if rank == 2 else 0)
    return torch.stack(samples)


model = nn.parallel.DistributedDataParallel(
    nn.Sequential(nn.Linear(512, 2048), nn.GELU(), nn.Linear(2048, 512)).to(device)
)
optimizer = torch.optim.AdamW(model.parameters())

for step, batch in enumerate(DataLoader(torch.randn(4096, 512), batch_size=256, collate_fn=collate)):
    model(batch.to(device)).square().mean().backward()
    optimizer.step()
    optimizer.zero_grad()
    if "--hang" in sys.argv and step == 5 and rank == 1:
        time.sleep(600)
dist.destroy_process_group()
