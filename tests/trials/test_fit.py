"""`fit`, against the peaks of real runs at its answer and just above."""

import json

import pytest
import standin
from truth import MIB

import gpuviz

SCRIPT = """
import sys, torch
model = torch.nn.Sequential(torch.nn.Linear(256, 1024), torch.nn.GELU(), torch.nn.Linear(1024, 256))
optimizer = torch.optim.Adam(model.parameters())
while True:
    optimizer.zero_grad()
    model(torch.randn(int(sys.argv[1]), 16, 256)).square().mean().backward()
    optimizer.step()
"""
THREE_STEPS = SCRIPT.replace("while True", "for _ in range(3)")
WITH_DDP = """
import itertools, os
os.environ["GLOO_SOCKET_IFNAME"] = "lo"
torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
model, lengths = torch.nn.parallel.DistributedDataParallel(model), itertools.cycle([16, 8, 12])
"""
# This delays each batch's events after its notes of steps are written, as a loaded host can.
SLOW_WRITER = """
import time
from gpuviz.capture.pipeline import Pipeline
def feed_late(pipeline, *arguments, feed=Pipeline.feed):
    time.sleep(0.6 * (pipeline.steps >= 3))
    feed(pipeline, *arguments)
Pipeline.feed = feed_late
"""


def fit_and_check(job):
    import models
    import torch

    def build():
        if job == "padded":
            return lambda batch: torch.empty(-(-batch // 8) * 8, 100_000)
        if job != "cubic":
            return models.training_step(job, 32)[0]
        return lambda batch: torch.empty(batch, batch, batch + 1000)

    def peak(batch):
        with gpuviz.record() as session:
            step = build()
            for _ in range(2):
                step(batch)
        return session.report()["devices"][0]["peak_allocated"]

    result = gpuviz.fit(build(), capacity="40MiB")
    return result, peak(result["batch"]), peak(int(result["batch"] * 1.05) + 1)


def test_a_function_takes_three_runs(cpu):
    result, at_the_answer, above = cpu.call(fit_and_check, "language")
    assert at_the_answer <= result["capacity"] == 40 * MIB < above
    assert (result["runs"], result["verified"], result["notes"]) == (3, True, [])
    assert result["peak_allocated"] == pytest.approx(at_the_answer, rel=0.01) and "run 3" in cpu.stderr


@pytest.mark.parametrize("job", ["cubic", "padded"])
def test_memory_that_is_not_linear_takes_more(cpu, job):
    result, at_the_answer, above = cpu.call(fit_and_check, job)
    assert at_the_answer <= 40 * MIB < above and "not linear" in result["notes"][0]


def fit_under_a_limit():
    import torch

    torch.cuda.set_per_process_memory_fraction(1000 * MIB / torch.cuda.mem_get_info()[1])
    weights = torch.empty(200 * MIB, dtype=torch.uint8, device="cuda")  # noqa: F841

    def step(batch):
        extra = 100 * MIB if batch > 50 else 1  # as a library's workspace may appear
        return [torch.empty(size, dtype=torch.uint8, device="cuda") for size in (batch * 8 * MIB, extra)]

    return gpuviz.fit(step)


def test_a_run_that_runs_out_of_memory_is_survived(cuda):
    result = cuda.call(fit_under_a_limit)
    assert 83 <= result["batch"] <= 87 and result["capacity"] == pytest.approx(1000 * MIB, abs=2)


def fit_a_step_that_outgrows_its_prediction():
    import torch

    torch.cuda.set_per_process_memory_fraction(1000 * MIB / torch.cuda.mem_get_info()[1])
    spilled = set()

    def step(batch):
        tensor = torch.empty(batch * (2 if batch <= 4 else 20) * MIB, dtype=torch.uint8, device="cuda")
        spilled.update([batch] * standin.is_on_host(tensor))

    result = gpuviz.fit(step, most=64)
    assert torch.cuda.memory_reserved() == 0
    return result, sorted(spilled)


def test_a_run_that_is_too_large_teaches_the_need_and_is_never_the_answer(cuda):
    result, spilled = cuda.call(fit_a_step_that_outgrows_its_prediction)
    assert spilled == [64] and "a peak of 1.25 GiB, which does not fit" in cuda.stderr
    assert 48 <= result["batch"] <= 50 and result["runs"] <= 5 and result["verified"]


OUTGROWING = """
import sys, torch, gpuviz
torch.backends.cudnn.benchmark = True
torch.cuda.set_per_process_memory_fraction((1000 << 20) / torch.cuda.mem_get_info()[1])
batch = int(sys.argv[1])
if torch.backends.cudnn.benchmark:  # The search's workspace grows faster than the step.
    torch.empty(min(batch * 100, 900) << 20, dtype=torch.uint8, device="cuda"), torch.cuda.empty_cache()
while True:
    torch.empty(batch * (2 if batch <= 4 else 20) << 20, dtype=torch.uint8, device="cuda"), gpuviz.step()
"""


@pytest.mark.slow
def test_a_command_spills_too_and_cudnn_s_search_is_only_checked(cuda):
    (cuda.folder / "train.py").write_text(OUTGROWING)
    result = json.loads(cuda.run("-m", "gpuviz", "fit", "--most", "64", "--json", "--", "train.py", "{batch}"))
    assert 48 <= result["batch"] <= 50 and "a peak of 1.25 GiB, which does not fit" in cuda.stderr
    assert f"checking a batch of {result['batch']} with cudnn.benchmark on" in cuda.stderr


def fit_steps_that_differ():
    import itertools

    import torch

    model, lengths = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.Tanh()), itertools.cycle([12, 16, 10])
    optimizer = torch.optim.SGD(model.parameters())

    def step(batch):
        model(torch.ones(batch, next(lengths), 64)).sum().backward(), optimizer.step()

    return gpuviz.fit(step, capacity="30MiB"), gpuviz.fit(step, capacity="30MiB", most=16)


def test_where_steps_differ_the_answer_leaves_room_for_a_longer_one(cpu):
    result, capped = cpu.call(fit_steps_that_differ)
    assert 12 * MIB < result["peak_allocated"] < 27 * MIB and result["verified"] and capped["batch"] == 16
    assert any("allows for inputs" in note for note in result["notes"])


def fit_a_step_that_skips_its_batch():
    import torch

    def step(batch):
        try:
            torch.empty(batch * MIB if batch <= 40 else 2**40, dtype=torch.uint8, device="cuda")
        except torch.OutOfMemoryError:
            print("skipping the batch")

    return gpuviz.fit(step, most=64)


def test_a_caught_out_of_memory_error_is_no_proof(cuda):
    assert 30 <= cuda.call(fit_a_step_that_skips_its_batch)["batch"] <= 40


def fit_a_job_that_empties_its_cache(sample_mib):
    import torch

    torch.cuda.set_per_process_memory_fraction(1000 * MIB / torch.cuda.mem_get_info()[1])

    def empty(mib):
        return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")

    def step(batch):
        empty(600)
        empty(700)  # The allocator must empty its cache for this. After that, the model ignores emptied caches.
        torch.cuda.empty_cache()
        kept = empty(200)  # Had the cache not been emptied, this would pin that large segment.
        empty(300)
        return kept, empty(batch * sample_mib)

    return gpuviz.fit(step, capacity=1000 * MIB)


def test_a_run_that_finished_within_the_capacity_fits_whatever_the_model_says(fake_gpus):
    assert fake_gpus.call(fit_a_job_that_empties_its_cache, 350)["batch"] == 2


def test_a_function_may_fit_only_a_batch_of_one(fake_gpus):
    assert fake_gpus.call(fit_a_job_that_empties_its_cache, 600)["batch"] == 1


@pytest.mark.parametrize(
    "script",
    [
        pytest.param(SLOW_WRITER + SCRIPT, id="written late", marks=pytest.mark.slow),
        pytest.param(SCRIPT, id="endless", marks=pytest.mark.release),
        pytest.param(THREE_STEPS + "import time; time.sleep(600)", id="then idle", marks=pytest.mark.release),
        pytest.param(THREE_STEPS + "raise ValueError", id="then failing", marks=pytest.mark.release),
    ],
)
def test_a_command_is_stopped_after_a_few_steps(cpu, script):
    (cpu.folder / "train.py").write_text(script)
    result = json.loads(cpu.run("-m", "gpuviz", "fit", "--capacity", "30MiB", "--json", "--", "train.py", "{batch}"))
    assert result["runs"] == 3 and 29 * MIB < result["peak_allocated"] <= 30 * MIB


@pytest.mark.release
@pytest.mark.parametrize(("length", "varies"), [("16", False), ("next(lengths)", True)])
def test_under_ddp_only_steps_that_differ_are_said_to(cpu, length, varies):
    script = SCRIPT.replace("optimizer = ", WITH_DDP + "optimizer = ").replace(", 16, ", f", {length}, ")
    (cpu.folder / "train.py").write_text(script)
    printed = cpu.run("-m", "gpuviz", "fit", "--capacity", "30MiB", "--", "train.py", "{batch}")
    assert ("The steps differ in size" in printed) is varies


@pytest.mark.parametrize(
    ("command", "cause"),
    [(["train.py"], "put {batch}"), (["sh", "-c", "echo no data {batch}; exit 3"], "status 3: no data 2")],
)
def test_a_command_that_cannot_be_measured(cpu, command, cause):
    cpu.run("-m", "gpuviz", "fit", "--", *command, status=2)
    assert cause in cpu.notices[-1]


def fit_a_job_with_new_code_for_each_batch():
    import torch

    def step(batch):
        exec(
            compile(f"def kernel_{batch}(): torch.ones({batch}, 1024)\nkernel_{batch}()", "", "exec"), {"torch": torch}
        )

    return gpuviz.fit(step, capacity="400KiB")["batch"]


def test_runs_whose_lines_differ_still_give_an_answer(cpu):
    assert 98 <= cpu.call(fit_a_job_with_new_code_for_each_batch) <= 100


def fit_a_job_whose_peak_is_fixed():
    import torch

    def step(batch):
        code = f"def kernel_{batch}(): torch.ones(1 << 18); torch.ones({batch})\nkernel_{batch}()"
        exec(compile(code, "", "exec"), {"torch": torch})

    return gpuviz.fit(step, capacity="32MiB", most=1000)


def test_a_batch_that_does_not_raise_the_peak_still_counts(cpu):
    assert cpu.call(fit_a_job_whose_peak_is_fixed)["batch"] == 1000
