"""`gpuviz.fit(step)` puts back all that the function changed."""

import contextlib
import copy
import multiprocessing
import os
import random
import select
import socket
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import psutil
import pytest
from folders import contents

import gpuviz


class Job:
    """A job with every kind of state. Two that are made alike take the same steps."""

    def __init__(self, device, warm):
        import torch

        torch.manual_seed(0), random.seed(0), np.random.seed(0)
        layers = torch.nn.Linear(8, 32), torch.nn.BatchNorm1d(32), torch.nn.Dropout(), torch.nn.Linear(32, 1)
        self.model, self.device = torch.nn.Sequential(*layers).to(device), device
        self.table = torch.nn.Embedding(10, 1, sparse=True, device=device)
        self.by_hand = torch.ones(1, device=device, requires_grad=True)
        self.optimizer = torch.optim.AdamW(self.model.parameters())
        self.scheduler = torch.optim.lr_scheduler.StepLR(self.optimizer, 2)
        self.scaler = torch.amp.GradScaler(device, init_scale=2, growth_interval=2)
        self.average = [each.detach().clone() for each in self.model.parameters()]
        self.generators = torch.Generator(device).manual_seed(1), np.random.default_rng(1), random.Random(1)
        for _ in range(warm):
            self.step(4)
        self.model.eval()

    def step(self, batch):
        import torch

        self.model.train()
        self.optimizer.zero_grad()
        noise = random.random() + np.random.rand() + self.generators[1].random() + self.generators[2].random()
        x = torch.randn(batch, 8, device=self.device, generator=self.generators[0]) + noise
        loss = (self.model(x) * self.by_hand).square().mean()
        self.scaler.scale(loss + self.table(torch.tensor([1], device=self.device)).sum()).backward()
        self.scaler.step(self.optimizer), self.scaler.update(), self.scheduler.step()
        self.by_hand.data = self.by_hand.data - 1e-3 * self.by_hand.grad
        for average, weight in zip(self.average, self.model.parameters(), strict=True):
            average.lerp_(weight.detach(), 0.1)

    def state(self):
        gradients = [each.grad for each in (*self.model.parameters(), self.by_hand, self.table.weight)]
        tensors = [self.model.state_dict(), self.optimizer.state_dict()["state"], self.average, self.by_hand, gradients]
        plain = self.model.training, self.scheduler.state_dict(), self.scaler.state_dict()
        return copy.deepcopy(tensors), copy.deepcopy([*plain, self.optimizer.state_dict()["param_groups"]])


def fit_and_go_on(device, warm, error):
    import torch

    def states(job):
        now = job.state()
        job.step(4), job.step(4)
        return now, job.state()

    def step(batch):
        job.step(batch)
        if error and batch > 2:
            raise {"error": ValueError, "interrupt": KeyboardInterrupt}[error]

    expected, job = states(Job(device, warm)), Job(device, warm)
    with pytest.raises((ValueError, KeyboardInterrupt)) if error else contextlib.nullcontext():
        assert gpuviz.fit(step, capacity="1GiB", most=16)["batch"] == 16
    for (tensors, plain), (expected_tensors, expected_plain) in zip(states(job), expected, strict=True):
        torch.testing.assert_close(tensors, expected_tensors, rtol=0, atol=0)
        assert plain == expected_plain
    return True


@pytest.mark.parametrize(("warm", "error"), [(0, None), (3, None), (3, "error"), (3, "interrupt")])
def test_training_goes_on_as_if_fit_had_never_run(computing, warm, error):
    assert computing.call(fit_and_go_on, computing.device, warm, error)


def fit_a_step_that_saves():
    import torch

    (folder := Path("job")).mkdir()
    for name in ("torch", "safe", "pool", "thread", "shell", "deleted", "unrelated"):
        (folder / name).write_text("trained")
    before, pool, children = contents(folder, with_identity=True), ThreadPoolExecutor(1), psutil.Process().children()
    pool.submit(int).result()
    started, environment = threading.Event(), dict(os.environ)
    bystander = threading.Thread(target=lambda: started.wait() and Path("by another thread").write_text("real"))
    bystander.start()

    def save_later(name):
        time.sleep(0.3)
        (folder / name).write_text("untrained")

    def step(batch):
        import safetensors.torch  # It is first loaded during the trial.

        started.set(), bystander.join()
        torch.save(x := torch.ones(batch), folder / "torch")
        safetensors.torch.save_file({"x": x}, folder / "safe")
        assert len(torch.load(folder / "torch")) == len(safetensors.torch.load_file(folder / "safe")["x"]) == batch
        pool.submit(save_later, "pool")
        threading.Thread(target=save_later, args=["thread"]).start()
        subprocess.run("echo untrained > job/shell; mkdir -p job/checkpoint", shell=True, check=True)
        subprocess.Popen(["sleep", "600"])
        (folder / "deleted").unlink(missing_ok=True)

    gpuviz.fit(step, capacity="1MiB", most=2)
    pool.shutdown()
    assert contents(folder, with_identity=True) == before and Path("by another thread").read_text() == "real"
    left = [each for each in psutil.Process().children() if each.status() != psutil.STATUS_ZOMBIE]
    assert left == children and dict(os.environ) == environment
    torch.save(torch.ones(5), folder / "torch")
    return subprocess.check_output("head -c 2 job/torch", shell=True, text=True)


def test_files_are_as_they_were_and_later_writes_are_real(cpu):
    assert cpu.call(fit_a_step_that_saves) == "PK"


def fit_with_a_loader(method):
    import torch

    loader = torch.utils.data.DataLoader(
        range(4), num_workers=1, persistent_workers=True, multiprocessing_context=method
    )
    gpuviz.fit(lambda batch: [torch.ones(batch) for _ in loader], capacity="1MiB", most=2)
    return len(multiprocessing.active_children()), [int(each) for each in loader]


@pytest.mark.parametrize("method", ["fork", pytest.param("forkserver", marks=pytest.mark.slow)])
def test_a_loaders_workers_end_and_the_loader_still_works(cpu, method):
    assert cpu.call(fit_with_a_loader, method) == [0, [0, 1, 2, 3]]


def sizes_tried(samples, most):
    import torch

    tried = []

    def step(batch):
        tried.append(batch)
        return torch.ones(batch if batch <= samples else 1, 16)

    return gpuviz.fit(step, capacity="1GiB", most=most), tried[::3]


def test_sizes_grow_by_a_bounded_factor_up_to_the_most(cpu):
    result, tried = cpu.call(sizes_tried, 10**9, 100_000)
    assert tried == [2, 4, 256, 4096, 65536, 100_000] and result["batch"] == 100_000


def test_a_run_whose_memory_fell_is_no_proof(cpu):
    result, tried = cpu.call(sizes_tried, 500, None)
    assert 450 <= result["batch"] <= 500 and max(tried) == 4096 and "no more memory" in result["notes"][0]


@pytest.mark.parametrize("most", [0, -1, 2.5, "8", True])
def test_most_must_be_a_whole_number(most):
    with pytest.raises(gpuviz.GpuvizError, match="most must be"):
        gpuviz.fit(print, most=most)


def fit_a_step_that_publishes(endpoint):
    import huggingface_hub
    import torch

    hub = huggingface_hub.HfApi(endpoint=endpoint, token="none")

    def step(batch):
        hub.upload_folder(repo_id="me/model", folder_path=".", run_as_future=True).result()
        hub.upload_file(repo_id="me/model", path_in_repo="weights", path_or_fileobj=b"untrained")
        return torch.ones(batch)

    return gpuviz.fit(step, capacity="1MiB", most=2)["batch"]


@pytest.mark.slow
def test_nothing_is_uploaded_to_the_hub(cpu):
    with socket.create_server(("127.0.0.1", 0)) as server:
        assert cpu.call(fit_a_step_that_publishes, f"http://127.0.0.1:{server.getsockname()[1]}") == 2
        assert not select.select([server], [], [], 0)[0]


def record_and_fit():
    import torch

    gpuviz.record("job.gpuviz").stop()
    gpuviz.fit(torch.ones, capacity="1MiB", most=2)
    return gpuviz.open("last").path.name


def test_last_is_still_the_users_own_recording(cpu):
    assert cpu.call(record_and_fit) == "job.gpuviz"
