"""Two gloo ranks, under launchers that each tell a rank its place in their own way: `launched_jobs.py NAME ...`."""

import os
import pathlib
import sys
import time

import calling  # noqa: F401 (makes importing torch quicker)
import torch
import torch.distributed as dist


def meet(rank, port):
    dist.init_process_group("gloo", f"tcp://127.0.0.1:{port}", rank=int(rank), world_size=2)


def reduce():
    dist.all_reduce(torch.ones(100))
    dist.destroy_process_group()


def by_variable(name, port):
    meet(os.environ[name], port)
    reduce()


def records_itself(rank, port, path):
    """Rank 0 begins to record before the ranks meet, and rank 1 after."""
    import gpuviz

    if not rank:
        gpuviz.record(path)
    meet(rank, port)
    if rank:
        gpuviz.record(path)
    dist.all_reduce(torch.ones(100))


def rank_1_fails():
    dist.init_process_group("gloo")
    dist.all_reduce(torch.ones(100))
    if dist.get_rank():
        raise RuntimeError("rank 1 fails")


def rank_1_fails_once():
    """Rank 0 does not fail with it, so its torchrun counts no restart."""
    first_time = not (ran := pathlib.Path(f"ran-{os.environ['RANK']}")).exists()
    ran.touch()
    store = pathlib.Path(f"store-{first_time}").absolute()
    dist.init_process_group("gloo", store.as_uri(), rank=int(os.environ["RANK"]), world_size=2)
    dist.all_reduce(torch.ones(100))
    if first_time:
        time.sleep(1 if dist.get_rank() else 200)
        sys.exit(1)


def lightning(how):
    import lightning

    import gpuviz
    from gpuviz.integrations.lightning import GpuvizCallback

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer, self.kept = torch.nn.Linear(16, 16), []

        def training_step(self, batch):
            self.kept.append(torch.ones(self.global_rank << 18))
            return self.layer(batch).square().mean()

        def configure_optimizers(self):
            return torch.optim.SGD(self.parameters(), 0.1)

    if how == "record":
        gpuviz.record()
    callbacks = [GpuvizCallback()] if how == "callback" else []
    trainer = lightning.Trainer(max_epochs=1, accelerator="cpu", devices=2, callbacks=callbacks)
    trainer.fit(Model(), torch.utils.data.DataLoader(torch.randn(160, 16), batch_size=8))


if __name__ == "__main__":
    globals()[sys.argv[1]](*sys.argv[2:])
