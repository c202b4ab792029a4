"""Roles follow from what a job does and from recorded facts, and never from its own names."""

import collections
import contextlib
import importlib
import json
import random
from pathlib import Path

import pytest
from truth import MIB

import gpuviz
from gpuviz.analysis.attribution import roles
from gpuviz.session.tables.rows import DeviceRow


def sizes_at(session, time):
    sizes = collections.Counter()
    for row in session.allocations(start=time, end=time).to_pylist():
        sizes[row["role"]] += row["requested"]
    return sizes


def second_derivatives(batch):
    import torch

    layers = [layer for _ in range(3) for layer in (torch.nn.Linear(64, 64), torch.nn.Tanh())]
    with gpuviz.record() as session:
        model = torch.nn.Sequential(*layers)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            optimizer.zero_grad()
            x = torch.rand(batch, 64, requires_grad=True)
            (slope,) = torch.autograd.grad(model(x).sum(), x, create_graph=True)
            slope.square().mean().backward()
            optimizer.step()
    rows = [row for row in session.allocations().to_pylist() if row["role"] == "gradients"]
    levels = [sizes_at(session, row["allocated_at"])["gradients"] for row in rows]
    return max(levels), sum(each.grad.nbytes for each in model.parameters())


@pytest.mark.parametrize("batch", [64, 4096])  # At 64, an activation has the size of a weight.
def test_what_create_graph_saves_is_no_gradient(cpu, batch):
    most, gradients = cpu.call(second_derivatives, batch)
    assert most == gradients


def run_out_in(phase, kind):
    import torch

    def allow(size):
        torch.cuda.empty_cache()
        torch.cuda.set_per_process_memory_fraction((torch.cuda.memory_reserved() + size) / torch.cuda.mem_get_info()[1])

    if kind == "snapshot":
        torch.cuda.memory._record_memory_history(stacks="python")
    recording = gpuviz.record("run") if kind == "recording" else contextlib.nullcontext()
    with contextlib.suppress(torch.OutOfMemoryError), recording:
        model = torch.nn.Sequential(*(torch.nn.Linear(2560, 2560, bias=False, device="cuda") for _ in range(4)))
        optimizer = torch.optim.Adam(model.parameters(), foreach=True)
        for step in range(2):
            optimizer.zero_grad()
            loss = model(torch.empty(16_384, 2560, device="cuda")).sin().sin().sum()
            if step and phase == "backward":
                allow(200 * MIB)
            loss.backward()
            if step and phase == "optimizer":
                torch.cuda.empty_cache()
                filling = [torch.empty(25 * MIB, dtype=torch.uint8, device="cuda") for _ in range(40)]  # noqa: F841
                allow(60 * MIB)
            optimizer.step()
    if kind == "snapshot":
        torch.cuda.memory._dump_snapshot("run")
    session = gpuviz.open("run")
    (oom,) = (finding for finding in session.report()["findings"] if finding["kind"] == "oom")
    return sizes_at(session, oom["time"])


@pytest.mark.parametrize("kind", ["recording", "snapshot"])
@pytest.mark.parametrize(("phase", "gradients"), [("backward", 0), ("optimizer", 100 * MIB)])
def test_temporaries_that_an_oom_left_live_are_temporaries(fake_gpus, kind, phase, gradients):
    sizes = fake_gpus.call(run_out_in, phase, kind)
    assert (sizes.get("gradients", 0), sizes["optimizer state"]) == (gradients, 200 * MIB)
    assert sizes["temporaries"] >= 25 * MIB


def keep_a_workspace_of(size):
    import torch

    class Product(torch.nn.Module):
        workspace = None

        def forward(self):
            sizes = [size, 512] if self.workspace is None else [512]
            made = [torch.empty(each, dtype=torch.uint8, device="cuda") for each in sizes]
            self.workspace = made[0] if self.workspace is None else self.workspace

    with gpuviz.record("run", shapes=False):
        product = Product()
        for _ in range(3):
            product()
    found = []
    for properties in ({}, {"workspaces": [size, MIB]}):
        session = gpuviz.open("run")
        (trace,) = session._run.traces
        trace.notes.apply([DeviceRow(0, properties)])
        rows = session.allocations().to_pylist()
        found += [roles.workspace_sizes(trace, 0)[0], [row["requested"] for row in rows if row["role"] == "workspace"]]
    return found


def test_workspaces_have_the_sizes_of_this_device(fake_gpus):
    assert fake_gpus.call(keep_a_workspace_of, 76 * MIB) == [32 * MIB, [], 76 * MIB, [76 * MIB]]


JOB = """
import torch, gpuviz

def {make}():
    return torch.zeros(4, 1000)

class {Layer}(torch.nn.Module):
    def forward(self, x):
        self.{keys} = torch.cat([self.{keys}, x])
        self.{result} = x.sin()
        return self.{result}.cos().sin().cos().sin()

class {Model}(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.{child} = {Layer}()
        self.{child}.{keys} = torch.zeros(0, 1000)

    def forward(self, x):
        return self.{child}(x)

def run():
    model, {kept} = {Model}(), []
    for number in range(12):
        with gpuviz.mark(f"{mark} {{number}}"), torch.no_grad():
            {kept}.append({make}())
            model({kept}[-1])
    return model, {kept}
"""
DEVICE = {"Device Type": 1, "Device Id": 0, "Addr": 4096}
PLAIN = {name: f"{name}_0" for name in ("file", "make", "Layer", "Model", "child", "keys", "result", "kept", "mark")}
MISLEADING = [
    *("kv_cache", "cache_utils", "k_cache", "past_key_values", "reset_parameters", "load_state_dict", "fully_shard"),
    *("from_pretrained", "foreach_reduce", "cross_entropy", "_multi_tensor_adam", "closure", "empty_cache", "step"),
    *("Encoder", "model_", "LMLoss", "to_empty"),
]


def results_under_names(choices):
    import sys

    sys.path.insert(0, ".")
    results = []
    for names in choices:
        Path(f"{names['file']}.py").write_text(JOB.format(**names))
        importlib.invalidate_caches()
        sys.modules.pop(names["file"], None)
        job = importlib.import_module(names["file"])
        with gpuviz.record() as session:
            kept = job.run()  # noqa: F841
        findings = [[each["kind"], each["bytes"], each["site"]["line"]] for each in session.report()["findings"]]
        rows = session.allocations().to_pylist()
        results.append([findings, [row["role"] for row in rows], sum(row["role"] == "kv cache" for row in rows)])
    return results


def test_renaming_changes_no_role_and_no_finding(cpu):
    choices = [dict(zip(PLAIN, random.Random(seed).sample(MISLEADING, len(PLAIN)), strict=True)) for seed in range(8)]
    for names, file in zip(choices, MISLEADING, strict=False):
        names["file"] = file
    plain, *renamed = cpu.call(results_under_names, [PLAIN, *choices])
    assert (plain[0], plain[2]) == ([["leak", 16_000, 5]], 12) and renamed == [plain] * len(choices)


def test_memory_from_before_a_profilers_trace_is_unknown(tmp_path):
    def event(time, size, total):
        sizes = {"Bytes": size, "Total Allocated": total, "Total Reserved": total}
        return {"ph": "i", "name": "[memory]", "pid": 1, "tid": 1, "ts": time, "args": DEVICE | sizes}

    events = [event(1000, MIB, 901 * MIB), event(2000, -MIB, 900 * MIB)]
    (tmp_path / "trace.json").write_text(json.dumps({"traceEvents": events}))
    largest, *_ = gpuviz.open(tmp_path / "trace.json").report()["devices"][0]["peak_parts"]
    assert largest["role"] == "unknown or older than the recording" and largest["bytes"] >= 900 * MIB
