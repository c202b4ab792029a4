"""`gpuviz fit -- COMMAND` leaves no file and no process behind, and believes only runs that took their steps."""

import contextlib
import json
import os
import signal
import sys

import psutil
import pytest
from folders import contents
from processes import wait_until

MODEL = """
import os, shutil, signal, sys, torch
batch = int(sys.argv[1])
model = torch.nn.Sequential(torch.nn.Linear(64, 1024), torch.nn.ReLU(), torch.nn.Linear(1024, 1))
def tell(text):
    with open(os.environ["TOLD"], "w") as pipe:
        print(batch, text, file=pipe)
"""
SAVING = """
import safetensors.torch
optimizer = torch.optim.AdamW(model.parameters())
signal.signal(signal.SIGTERM, lambda *_: tell("handler"))
assert sorted(os.listdir("job")) == ["checkpoint-7", "log", "model.pt", "model.safetensors"]
for step in range(1000):
    model(torch.randn(batch, 64)).sum().backward()
    tell("step")
    optimizer.step()
    torch.save({"step": step}, "job/model.pt")
    safetensors.torch.save_file({"step": torch.tensor(step)}, "job/model.safetensors")
    assert torch.load("job/model.pt") == safetensors.torch.load_file("job/model.safetensors") == {"step": step}
    os.mkdir(f"job/checkpoint-{8 + step}")
    safetensors.torch.save_file(model.state_dict(), f"job/checkpoint-{8 + step}/weights")
    shutil.rmtree(f"job/checkpoint-{7 + step}")
    print(step, file=open("job/log", "a"))
"""


@pytest.fixture
def fit(cpu):
    """Runs fit on a script. `fit.told()` gives what the script said through a pipe, the only way out of a trial."""
    os.mkfifo(pipe := cpu.folder / "told")
    reader = os.open(pipe, os.O_RDWR | os.O_NONBLOCK)
    (temporary := cpu.folder / "tmp").mkdir()
    cpu.environment |= {"TOLD": str(pipe), "TMPDIR": str(temporary)}

    def run(script, *options, command=("train.py",), status=0):
        (cpu.folder / "train.py").write_text(MODEL + script)
        printed = cpu.run("-m", "gpuviz", "fit", "--json", *options, "--", *command, "{batch}", status=status)
        assert not list(temporary.glob("gpuviz-*"))
        return printed and json.loads(printed)

    def told():
        with contextlib.suppress(BlockingIOError):
            return os.read(reader, 1 << 16).decode().splitlines()
        return []

    run.told = told
    yield run
    os.close(reader)


def test_a_job_that_saves_at_each_step_is_stopped_at_its_third_and_changes_no_file(cpu, fit):
    (cpu.folder / "job/checkpoint-7").mkdir(parents=True)
    for name in ("checkpoint-7/weights", "log", "model.pt", "model.safetensors"):
        (cpu.folder / "job" / name).write_text("three weeks of training")
    before = contents(cpu.folder / "job", with_identity=True)
    script = f'export PYTHONPATH=. LD_PRELOAD=; {sys.executable} train.py "$0"; rm -r job'
    result = fit(SAVING, "--capacity", "1GiB", "--most", "3", command=("sh", "-c", script))
    assert contents(cpu.folder / "job", with_identity=True) == before
    assert fit.told() == ["2 step"] * 3 + ["3 step"] * 3
    assert (result["batch"], result["notes"]) == (3, ["No batch above 3 was tried."])


def test_a_python_that_gpuviz_is_not_in_cannot_replace_a_file_through_safetensors(cpu, fit):
    (weights := cpu.folder / "weights").write_text("trained")
    code = "import numpy, safetensors.numpy; safetensors.numpy.save_file({'a': numpy.ones(1)}, 'weights')"
    fit("", command=(sys.executable, "-I", "-c", code), status=2)
    assert weights.read_text() == "trained"


TWO_OPTIMIZERS = """
critic, generator = (torch.optim.Adam(layer.parameters()) for layer in model[::2])
for step in range(1000):
    model(torch.randn(batch, 64)).sum().backward()
    tell("step")
    critic.step()
    if step % 2:
        generator.step()
"""
GENERATING = """
while True:
    kept = []
    for token in range(10):
        kept.append(model(torch.randn(batch, 64)))
    tell("step")
"""
MARKED = """
import gpuviz
while True:
    x = torch.randn(batch, 64) * 2
    tell("step")
    gpuviz.step()
"""


@pytest.mark.parametrize(
    ("script", "steps"),
    [(TWO_OPTIMIZERS, 6), (GENERATING, 1), pytest.param(MARKED, 3, marks=pytest.mark.release)],
    ids=["two optimizers", "generating", "marked"],
)
@pytest.mark.slow
def test_other_loops_are_stopped_once_all_of_their_work_has_been_seen(fit, script, steps):
    result = fit(script, "--capacity", "1GiB", "--most", "2")
    assert fit.told() == ["2 step"] * steps
    assert any("No optimizer" in note for note in result["notes"]) is (script is GENERATING)


LOADER = """
optimizer = torch.optim.AdamW(model.parameters())
tell("tried")
for epoch in range(5):
    for x in torch.utils.data.DataLoader(torch.randn(500, 64), batch_size=batch, drop_last={}):
        model(x).sum().backward(); optimizer.step(); optimizer.zero_grad()
"""


@pytest.mark.release
@pytest.mark.parametrize(("drop_last", "note"), [(True, "took no step"), (False, "held only 500")])
def test_a_batch_larger_than_the_data_is_no_answer(fit, drop_last, note):
    result = fit(LOADER.format(drop_last), "--capacity", "64MiB")
    assert 450 <= result["batch"] <= 500 and any(note in each for each in result["notes"])
    assert max(int(line.split()[0]) for line in fit.told()) <= 4096


@pytest.mark.slow
def test_a_job_that_takes_no_step_gets_no_answer(cpu, fit):
    fit("torch.optim.AdamW(model.parameters()); x = torch.ones(batch, 1000)", "--capacity", "1GiB", status=2)
    assert "took no step" in cpu.notices[-1]


SKIPPING = """
import gpuviz, sys, torch
gpuviz.record("own")  # The trial must get a recording too.
torch.cuda.set_per_process_memory_fraction(2**27 / torch.cuda.mem_get_info()[1])
model = torch.nn.Linear(512, 512, device="cuda")
optimizer, batch = torch.optim.SGD(model.parameters(), lr=0.1), int(sys.argv[1])
for step in range(6):
    try:
        torch.empty(2**30 * (batch > 2 and step == 1), device="cuda")
        model(torch.empty(batch, 512, device="cuda")).sum().backward()
        optimizer.step()
    except torch.OutOfMemoryError:
        print("skipping the batch")
"""


def test_a_run_that_skipped_a_batch_does_not_fit(cuda):
    (cuda.folder / "train.py").write_text(SKIPPING)
    result = json.loads(cuda.run("-m", "gpuviz", "fit", "--json", "--most", "3", "--", "train.py", "{batch}"))
    assert result["batch"] == 2 and "ran out of memory" in cuda.stderr and not (cuda.folder / "own").exists()


def test_a_failed_run_shows_the_end_of_its_output(cpu, fit):
    script = r"seq 1000; printf '10%%\r100%%\nthe real cause\n=====\n' >&2; exit 3"
    fit("", command=("sh", "-c", script), status=2)
    assert "  1000\n  100%\n  the real cause\n  =====\n" in cpu.stderr and "  900\n" not in cpu.stderr
    assert "status 3" in cpu.notices[-1]


# Like torchrun's workers, its child has a session of its own. That child's parent is gone, and it ignores SIGTERM.
DAEMON = "touch checkpoint; (trap '' TERM; setsid sh -c 'echo $$ > told; exec sleep 600' &); sleep 600"


@pytest.mark.parametrize("victim", ["fit", "guardian"])
@pytest.mark.parametrize("number", [signal.SIGINT, signal.SIGHUP, signal.SIGTERM, signal.SIGKILL])
def test_nothing_outlives_fit_however_it_ends(cpu, fit, victim, number):
    with cpu.start("-m", "gpuviz", "fit", "--", "sh", "-c", DAEMON, "{batch}") as process:
        daemon = psutil.Process(int(wait_until(fit.told)[0]))
        started = psutil.Process(process.pid).children(recursive=True)
        assert daemon in started and (cpu.folder / "checkpoint").exists()
        os.kill(process.pid if victim == "fit" else started[0].pid, number)
        process.communicate(timeout=60)

    def is_gone(each):
        with contextlib.suppress(psutil.NoSuchProcess):
            return each.status() == psutil.STATUS_ZOMBIE
        return True

    wait_until(lambda: all(map(is_gone, started)))
    assert process.returncode and not (cpu.folder / "checkpoint").exists() and not contents(cpu.folder / "tmp")


RANKS = """
torch.distributed.init_process_group("gloo")
model = torch.nn.parallel.DistributedDataParallel(model)
optimizer = torch.optim.AdamW(model.parameters())
while True:
    model(torch.randn(batch * (1 + torch.distributed.get_rank()), 64)).sum().backward()
    tell(os.getpid())
    optimizer.step()
"""


@pytest.mark.slow
def test_under_torchrun_each_rank_takes_three_steps_and_is_then_gone(cpu, fit):
    cpu.environment["GLOO_SOCKET_IFNAME"] = "lo"
    torchrun = "-m torch.distributed.run --standalone --local-addr=127.0.0.1 --max-restarts=3 --nproc-per-node=2"
    result = fit(RANKS, "--capacity", "4MiB", command=(sys.executable, *torchrun.split(), "train.py"))
    told = fit.told()
    assert len(told) == 3 * len(set(told)) == 6 * result["runs"] and result["batch"] > 50
    assert not any(psutil.pid_exists(int(line.split()[1])) for line in told)
