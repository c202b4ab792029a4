"""What a failed step needs, against the peak of the same job when it runs to its end."""

import functools

import pytest
from truth import MIB

import gpuviz
from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.analysis.prediction.step.baseline import Basis, failed_step
from gpuviz.api import run_of
from gpuviz.session.tables.rows import Oom


def record_three_steps(job, accumulate):
    import models

    with gpuviz.record("job.gpuviz"):
        step, _ = models.training_step(job, 32, accumulate=accumulate)
        for _ in range(3):
            step(12)


def as_if_refused(session, block, folder):
    """The CPU refuses nothing, so the recording is cut off just before a request."""
    time, requested, owner, origin = block[["allocated_at", "requested", "owner", "origin"]].tolist()
    (trace,) = run_of(gpuviz.open(session.export(folder / f"{time}.gpuviz", end=time - 1))).traces
    trace.notes.ooms.append(oom := Oom(time, -1, requested, 0, owner, origin))
    return failed_step(trace, oom)


@pytest.mark.parametrize(("job", "accumulate"), [("language", 1), ("vision", 1), ("encoder", 2)])
def test_needs_wherever_the_job_is_cut_off(cpu, tmp_path, job, accumulate):
    cpu.call(record_three_steps, job, accumulate)
    session = gpuviz.open(tmp_path / "job.gpuviz")
    (trace,), truth = run_of(session).traces, session.report()["devices"][0]["peak_allocated"]
    blocks, rows = blocks_between(trace, -1, 0, 2**62), session.allocations().to_pylist()
    first = next(n for n, row in enumerate(rows) if row["phase"] == "forward")
    backward = next(n for n, row in enumerate(rows) if row["phase"] == "backward")
    step_ends = trace.notes.steps.rows["time"]
    last = int((blocks["allocated_at"] < step_ends[1]).sum())
    for index in [*range((first + backward) // 2, backward, 29), *range(backward + 3, last, (last - backward) // 9)]:
        block = blocks[index]
        step, where = as_if_refused(session, block, tmp_path), (index, rows[index]["phase"], rows[index]["module"])
        needs, expected = (each.peak(step.first)[0] / truth for each in (step.lower_bound, step.likely))
        assert 0.8 <= needs <= 1.02 and expected >= max(needs, 0.9), where
        if block["allocated_at"] > step_ends[0] and rows[index]["phase"]:
            assert needs >= 0.95 and step.basis is Basis.EARLIER_STEP, where


def generate_without_eval(decorated):
    import models
    import torch

    with gpuviz.record("job.gpuviz"), torch.no_grad():
        step = models.generation_step(32)
        (step if decorated else step.__wrapped__)(12)


@pytest.mark.parametrize(("decorated", "layer"), [(True, "0."), (False, "1.")])
def test_a_pass_under_no_grad_is_not_taken_for_training_in_its_first_layers(cpu, tmp_path, decorated, layer):
    cpu.call(generate_without_eval, decorated)
    session = gpuviz.open(tmp_path / "job.gpuviz")
    blocks, rows = blocks_between(run_of(session).traces[0], -1, 0, 2**62), session.allocations().to_pylist()
    first = next(n for n, row in enumerate(rows) if str(row["module"]).startswith(layer))
    assert not any(as_if_refused(session, block, tmp_path).trains for block in blocks[first : first + 10])


def train_until_refused(limit, batch):
    """The stand-in runs no kernels, so these modules and autograd functions only allocate."""
    import torch

    empty = functools.partial(torch.empty, device="cuda")

    class Keeps(torch.autograd.Function):
        @staticmethod
        def forward(context, x, weight):
            context.save_for_backward(empty(len(x), 3, 256, 1024), weight)
            return empty(x.shape)

        @staticmethod
        def backward(context, gradient):
            return empty(gradient.shape), None

    class Layer(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.weight = torch.nn.Parameter(empty(2048, 1000), requires_grad=False)

        def forward(self, x):
            return Keeps.apply(x, self.weight)

    torch.cuda.set_per_process_memory_fraction(limit * MIB / torch.cuda.mem_get_info()[1])
    session = gpuviz.record()
    try:
        with session:
            model = torch.nn.Sequential(*(Layer() for _ in range(12)))
            for size in batch:
                result = model(empty(size, 1, 256, 1024, requires_grad=True))
                result.backward(empty(result.shape))
                del result
    except torch.OutOfMemoryError:
        pass
    report = session.report()
    return report["devices"][0]["peak_allocated"], [each for each in report["findings"] if each["kind"] == "oom"]


@pytest.mark.parametrize("batches", [[16, 16], [2, 2, 16]])
def test_the_first_fix_makes_the_job_run(fake_gpus, batches):
    truth, _ = fake_gpus.call(train_until_refused, 4096, batches)
    _, (oom,) = fake_gpus.call(train_until_refused, 450, batches)
    assert oom["cause"] == "capacity" and oom["conf"] is None and 0.85 * truth < oom["needs"] <= 1.02 * truth
    assert oom["needs_is_floor"] == (len(batches) == 2) and "would fit" not in oom["message"]
    fix = oom["fixes"][0]
    peak, ooms = fake_gpus.call(train_until_refused, 450, [int(16 * fix["batch_scale"])] * 3, settings=fix["conf"])
    assert not ooms and fix["low"] <= peak <= fix["high"] and fix["batch"] is None
    assert f"batch_size = batch_size // {round(1 / fix['batch_scale'])}" in fix["lines"]


def decode_until_refused():
    import torch

    class Layer(torch.nn.Module):
        seen = torch.empty(0, 256, 1024, device="cuda")

        def forward(self, token):
            self.seen = torch.cat([self.seen, token])
            return torch.empty(4, 256, 1024, device="cuda")

    torch.cuda.set_per_process_memory_fraction(1024 * MIB / torch.cuda.mem_get_info()[1])
    model, tokens = torch.nn.ModuleList(Layer() for _ in range(8)), 0
    with pytest.raises(torch.OutOfMemoryError), gpuviz.record() as session:
        while tokens := tokens + 1:
            for layer in model:
                layer(torch.empty(1, 256, 1024, device="cuda"))
            torch.empty(100, 256, 1024, device="cuda")
    return tokens, session.report()["findings"], session.what_if("expandable_segments:True")


def test_a_growing_kv_cache_is_not_fragmentation(fake_gpus):
    _, (oom, *others), what_if = fake_gpus.call(decode_until_refused)
    assert "the KV cache grows by 8 MiB a token" in oom["message"] and not others
    assert (oom["cause"], oom["conf"], oom["fixes"], what_if["oom"]) == ("capacity", None, [], True)


def call_a_deep_model_once():
    import torch

    class Model(torch.nn.Module):
        def forward(self):
            saved = []
            while True:
                scratch = torch.empty(20 * MIB, device="cuda")
                saved.append(torch.empty(300 * MIB, device="cuda"))
                del scratch

    torch.cuda.memory._record_memory_history(stacks="python")
    with pytest.raises(torch.OutOfMemoryError):
        Model()()
    torch.cuda.memory._dump_snapshot("layers.pickle")


def test_one_pass_through_layers_is_no_leak_and_its_need_is_a_floor(fake_gpus):
    fake_gpus.call(call_a_deep_model_once)
    (oom,) = gpuviz.open(fake_gpus.folder / "layers.pickle").report()["findings"]
    assert (oom["cause"], oom["needs_is_floor"], oom["fixes"]) == ("capacity", True, []) and "at least" in oom[
        "message"
    ]
