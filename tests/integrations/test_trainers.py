"""The callbacks under the real trainers, read back from a real TensorBoard file and an offline W&B run."""

import json
import shutil
import sys

import pytest
from processes import ROOT, free_port

import gpuviz

pytestmark = [pytest.mark.slow, pytest.mark.timeout(600)]
JOBS = ROOT / "tests/support/trainer_jobs.py"
FOLDERS = {"hugging_face": "out/_gpuviz", "lightning": "out/gpuviz"}


@pytest.fixture
def python(cpu, built_hooks):
    offline = {"WANDB_MODE": "offline", "WANDB_ERROR_REPORTING": "false", "HF_HUB_OFFLINE": "1"}
    cpu.environment |= offline | {"GLOO_SOCKET_IFNAME": "lo"}
    return cpu


def in_tensorboard(folder):
    """Each of our tags' values, by the last part of its name."""
    from tensorboard.backend.event_processing.event_file_loader import RawEventFileLoader
    from tensorboard.compat.proto.event_pb2 import Event

    found = {}
    for record in (each for file in folder.rglob("events.out.*") for each in RawEventFileLoader(str(file)).Load()):
        for value in Event.FromString(record).summary.value:
            if "gpuviz/" in value.tag:
                name = value.tag.removesuffix("/text_summary").rpartition("/")[2]
                found.setdefault(name, []).append(b"".join(value.tensor.string_val).decode() or value.simple_value)
    return found


def in_wandb(folder, name):
    from wandb.proto.wandb_internal_pb2 import Record

    (file,) = folder.glob("wandb/offline-*/*.wandb")
    data, at, pending, found = file.read_bytes(), 7, b"", []
    while at + 7 <= len(data):  # It is a LevelDB log: 7 bytes before each piece, in blocks of 32 KiB.
        at += (room := -at % 32768) * (room < 7)
        length, kind = int.from_bytes(data[at + 4 : at + 6], "little"), data[at + 6]
        pending, at = pending + data[at + 7 : at + 7 + length], at + 7 + length
        if kind in (1, 4):
            items, pending = Record.FromString(pending).history.item, b""
            found += [json.loads(i.value_json) for i in items if "/".join([i.key, *i.nested_key]).endswith(name)]
    return found


@pytest.mark.parametrize("job", ["hugging_face", "lightning"])
def test_one_line_records_marks_and_logs(python, job):
    printed = python.run(JOBS, job, "callback", "leak", "tensorboard", "wandb")
    report = gpuviz.open(python.folder / FOLDERS[job]).report()
    (process,) = report["processes"]
    assert process["finished"] and process["steps"] == 12 and "gpuviz/" not in printed and not python.notices
    assert {mark["name"] for mark in process["marks"] if mark["end"]} == {"training", "evaluation", "saving"}
    curves = in_tensorboard(python.folder / "out")
    assert len(curves["allocated"]) >= 4 and curves["allocated"] == in_wandb(python.folder, "gpuviz/allocated")
    assert curves["allocated"][1] - curves["allocated"][0] == pytest.approx(3 * 4 << 16, rel=0.05)
    assert max(curves["peak_allocated"]) <= report["devices"][0]["peak_allocated"] and curves["step_time"]
    assert sum("leak: " in text and "trainer_jobs.py:14" in text for text in curves["finding"]) == 1


def test_a_failure_ends_the_recording_and_is_the_jobs_own(python):
    python.run(JOBS, "lightning", "fail", status=1)
    (trace,) = gpuviz.open(python.folder / "out/gpuviz")._run.traces
    assert trace.notes.info["error"] == python.stderr.splitlines()[-1] == "ValueError: bad sample"


def test_two_ranks_under_accelerate_give_one_recording_one_summary_and_the_same_losses(python):
    (python.folder / "config.yaml").write_text("distributed_type: MULTI_GPU\nnum_processes: 2\ngpu_ids: all\n")
    launch = ["-m", "accelerate.commands.launch", "--config_file", "config.yaml", "--main_process_ip", "127.0.0.1"]
    launch += ["--main_process_port", str(free_port()), JOBS, "hugging_face", "tensorboard"]
    python.run(*launch)
    losses = (python.folder / "losses.json").read_text()
    shutil.rmtree(python.folder / "out")
    python.run("-m", "gpuviz", "run", "-o", "run", "--", sys.executable, *launch, "callback")
    assert (python.folder / "losses.json").read_text() == losses and len(json.loads(losses)) == 4
    assert len(python.notices) == 1 and python.notices[0].startswith("gpuviz: Peak of ")
    report = gpuviz.open(python.folder / "run").report()
    assert [(each["rank"], each["steps"]) for each in report["processes"]] == [(0, 12), (1, 12)]
    assert report["collectives"]["count"] and not list(python.folder.glob("out/_gpuviz/*"))
    assert len(in_tensorboard(python.folder / "out")["allocated"]) >= 4


@pytest.mark.parametrize("job", ["hugging_face", "lightning"])
def test_an_ooms_first_fix_runs_when_it_is_pasted_in(cuda, job):
    # These keep the Trainer to one device, and torch from using kernels that the stand-in runtime cannot load.
    cuda.environment |= {"CUDA_VISIBLE_DEVICES": "0", "STANDIN_DEVICES": "1", "TORCH_DISABLE_NATIVE_JIT": "1"}
    cuda.run(script := JOBS.with_name("oversized_jobs.py"), job, status=1)
    (recording,) = cuda.folder.glob("out/**/*.gpuviz")
    lines = gpuviz.open(recording).report()["findings"][0]["fixes"][0]["lines"]
    assert "batch_size=" in lines[0] and lines[0] in cuda.stderr
    exported = dict(line.removeprefix("export ").split("=", 1) for line in lines if line.startswith("export "))
    cuda.run(script, job, *(line for line in lines if not line.startswith("export ")), **exported)
