"""`gpuviz measure -- COMMAND` records whole steps of a job that does not fit."""

import json
import sys

import pytest
from folders import contents

import gpuviz
from gpuviz.api import report_text, run_of
from gpuviz.units import GIB, MIB

JOB = """
import os, sys, torch
device = "cuda" if torch.cuda.is_available() else "cpu"
if limit := int(os.environ.get("LIMIT_MIB", 0)):
    torch.cuda.set_per_process_memory_fraction((limit << 20) / torch.cuda.get_device_properties(0).total_memory)
layers = [torch.nn.Sequential(torch.nn.Linear(256, 256), torch.nn.Tanh()) for _ in range(8)]
model = torch.nn.Sequential(*layers).to(device)
optimizer = torch.optim.AdamW(model.parameters())
def train(steps, rows=32768 if device == "cuda" else 512):
    for _ in range(steps):
        model(torch.ones(rows, 256, device=device)).sum().backward()
        optimizer.step()
        optimizer.zero_grad()
"""


def measure(python, script, *options, command=("train.py",), status=0, **environment):
    (python.folder / "train.py").write_text(script)
    return python.run("-m", "gpuviz", "measure", *options, "--", *command, status=status, **environment)


def traces(place="last"):
    return run_of(gpuviz.open(place)).traces


def test_a_job_over_its_own_limit_has_the_peak_that_it_has_with_room(cuda):
    script = JOB + "train(3)\nprint(torch.cuda.max_memory_allocated())\ntrain(int(sys.argv[1]))"
    printed = measure(cuda, script, "--json", "-o", "out.gpuviz", command=("train.py", "1000"), LIMIT_MIB="200")
    assert "step 3 has ended, with " in cuda.stderr and "step 4" not in cuda.stderr
    report, truth = json.loads(printed), int(cuda.run("train.py", "0"))
    assert truth > 300 * MIB and report["devices"][0]["peak_allocated"] == pytest.approx(truth, rel=0.01)
    [oom] = report["findings"]
    assert (oom["kind"], oom["basis"]) == ("oom", "measured") and oom["needs"] == pytest.approx(truth, rel=0.01)
    assert report["processes"][0]["finished"] and not report["devices"][0]["inexact"]
    [trace] = traces(cuda.folder / "out.gpuviz")
    fact = trace.notes.info["measured"]
    assert fact["capacities"] == {"0": pytest.approx(200 * MIB, abs=2)}
    assert fact["of_process"] and not fact["is_cut_short"] and not trace.notes.ooms
    assert truth - 200 * MIB <= fact["spilled"] < truth
    session = gpuviz.open("last")
    steps, text = session.steps().to_pylist(), report_text(session)
    assert len(steps) == 3 and {step["forward"] for step in steps} == {None}
    assert "their times are left out" in text and "A typical step" not in text and "The job fits" not in text


@pytest.mark.slow
@pytest.mark.whole_gpu
def test_a_gpu_that_is_really_full_keeps_room_for_libraries_and_its_size_is_the_capacity(cuda):
    script = "import torch\nballast = torch.empty(torch.cuda.mem_get_info()[0] - (1200 << 20), dtype=torch.uint8, "
    script += "device='cuda')\n" + JOB + "train(1, 131072)\nassert torch.cuda.mem_get_info()[0] > 200 << 20\n"
    report = json.loads(measure(cuda, script + "train(9, 131072)", "--json"))
    [trace] = traces()
    fact, samples = trace.notes.info["measured"], trace.notes.driver[0]
    assert not fact["of_process"] and not fact["is_cut_short"] and 0 < fact["spilled"] < 3 * GIB
    assert report["devices"][0]["peak_allocated"] > fact["capacities"]["0"]
    last = samples.at(trace.end)
    assert last.outside == pytest.approx(last.total - fact["capacities"]["0"], abs=64 * MIB) and last.limit is None


@pytest.mark.slow
def test_settings_from_the_environment_stay_the_job_s_own_in_the_recording(cuda):
    import torch

    if torch.__version__ < "2.10":
        pytest.skip("this torch has no per_process_memory_fraction")
    conf = "expandable_segments:True,per_process_memory_fraction:0.002"
    measure(cuda, JOB + "train(9)", "--steps", "2", PYTORCH_CUDA_ALLOC_CONF=conf)
    [trace] = traces()
    fact = trace.notes.info["measured"]
    assert {row.text for row in trace.notes.settings} == {conf} and len(trace.notes.steps) == 2
    assert fact["spilled"] and fact["capacities"] == {"0": int(0.002 * trace.notes.properties(0)["total_memory"])}


@pytest.mark.slow
def test_all_steps_reach_a_late_evaluation_and_leave_no_file(cuda):
    (cuda.folder / "job").mkdir()
    (cuda.folder / "job/model.pt").write_text("weights")
    script = JOB + "train(15, 64)\nopen('job/model.pt', 'w'), open('job/new', 'w')\n"
    script += "x = torch.ones(600 << 20, dtype=torch.uint8, device='cuda')"
    before = contents(cuda.folder / "job", with_identity=True)
    report = json.loads(measure(cuda, script, "--json", "--steps", "all", "--capacity", "400MiB", "-o", "out"))
    [trace] = traces(cuda.folder / "out")
    assert report["devices"][0]["peak_allocated"] > 600 * MIB and len(trace.notes.steps) == 15
    assert trace.notes.info["measured"]["spilled"] == 600 * MIB
    assert contents(cuda.folder / "job", with_identity=True) == before


@pytest.mark.slow
def test_a_job_past_the_host_s_share_stops_with_the_floor_that_it_reached(cuda):
    script = "import torch\nx = torch.empty(64 << 20, dtype=torch.uint8, device='cuda')\nx.new_empty(1 << 45)"
    report = json.loads(measure(cuda, script, "--json", "--capacity", "32MiB"))
    assert "only a lower bound: the job reached 64 MiB on cuda:0, and then tried to allocate 32 TiB more" in cuda.stderr
    assert traces()[0].notes.info["measured"]["is_cut_short"]
    assert [finding["kind"] for finding in report["findings"]] == ["oom"]


@pytest.mark.slow
def test_the_asynchronous_allocator_is_refused(fake_gpus):
    script = "import torch\ntorch.cuda.init()"
    measure(fake_gpus, script, status=2, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    assert "needs PyTorch's native allocator, and the job uses cudaMallocAsync" in fake_gpus.stderr


def test_cpu_tensors_are_measured_against_a_given_capacity(cpu):
    text = measure(cpu, JOB + "train(1000)", "--capacity", "1GiB")
    assert (
        "The job fits: it needs " in text and " on cpu, and the capacity is 1 GiB." in text and "A typical step" in text
    )
    [trace] = traces()
    expected = {"capacities": {"-1": GIB}, "of_process": True, "spilled": 0, "is_cut_short": False}
    assert trace.notes.info["measured"] == expected and len(trace.notes.steps) == 3


@pytest.mark.slow
def test_with_no_gpu_and_no_capacity_it_says_what_to_give(cpu):
    measure(cpu, JOB + "train(1000)", status=2)
    assert cpu.notices == [
        "gpuviz: the job uses no GPU; give a capacity, such as 8GiB, to measure its CPU tensors against"
    ]


@pytest.mark.parametrize(
    ("options", "message"),
    [
        (["--steps", "0"], "steps must be a whole number above 0, or all, not 0"),
        (["-o", "old.gpuviz"], "exists already"),
        (["-o", "old.gpuviz/folder"], "is a file"),
    ],
)
def test_bad_arguments_are_refused_before_the_job_runs(cpu, options, message):
    (cpu.folder / "old.gpuviz").write_text("precious")
    measure(cpu, "raise SystemExit('it ran')", *options, status=2)
    assert message in cpu.stderr and (cpu.folder / "old.gpuviz").read_text() == "precious"


@pytest.mark.slow
def test_every_rank_spills_and_has_its_own_fact(cuda):
    script = JOB + "torch.distributed.init_process_group('gloo')\nfor _ in range(99):\n"
    script += "    torch.distributed.all_reduce(torch.ones(1)), train(1)"
    torchrun = sys.executable, "-m", "torch.distributed.run", "--standalone", "--nproc-per-node", "2", "train.py"
    report = json.loads(measure(cuda, script, "--json", "-o", "out.gpuviz", command=torchrun, LIMIT_MIB="200"))
    ranks = traces(cuda.folder / "out.gpuviz")
    assert [(each.rank, len(each.notes.steps)) for each in ranks] == [(0, 3), (1, 3)]
    assert all(each.notes.info["measured"]["spilled"] for each in ranks)
    assert {finding["kind"] for finding in report["findings"]} <= {"oom", "peak"}


@pytest.mark.gpu
def test_compiled_kernels_and_cudnn_take_spilled_tensors(gpu):
    script = """
import torch
torch.backends.cudnn.benchmark = True
model = torch.nn.Sequential(*(m for _ in range(4) for m in (torch.nn.Conv2d(32, 32, 3), torch.nn.GELU()))).cuda()
optimizer, compiled = torch.optim.SGD(model.parameters(), 1e-3), torch.compile(model)
while True:
    (loss := compiled(torch.randn(32, 32, 96, 96, device="cuda")).square().mean()).backward()
    assert loss.isfinite()
    optimizer.step()
"""
    measure(gpu, script, "--capacity", "100MiB")
    [trace] = traces()
    assert len(trace.notes.steps) == 3 and trace.notes.info["measured"]["spilled"] > 100 * MIB
    assert "cudnn.benchmark was kept off" in gpu.stderr
