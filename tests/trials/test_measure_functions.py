"""`gpuviz.measure(step)` and `%%gpuviz measure` take a few steps, and put everything back."""

import os
from pathlib import Path

import pytest
from test_fit_functions import Job

import gpuviz
from gpuviz.api import report_text, run_of
from gpuviz.trials import host_memory
from gpuviz.units import GIB, MIB


def with_every_kind_of_state(device):
    import torch

    job = Job(device, 2)
    session = gpuviz.measure(lambda: job.step(4096), capacity="1MiB")
    assert len(session.steps()) == 3 and session.report()["processes"][0]["finished"]
    assert bool(run_of(session).traces[0].notes.info["measured"]["spilled"]) == (device == "cuda")
    assert gpuviz.open("last").path == session.path
    job.step(4)
    state = job.state()
    (twin := Job(device, 2)).step(4)
    torch.testing.assert_close(state[0], twin.state()[0], rtol=1e-4, atol=1e-6)
    assert state[1] == twin.state()[1]


def test_the_job_goes_on_as_if_it_had_never_been_measured(computing):
    computing.call(with_every_kind_of_state, computing.device)


def with_a_loop(steps):
    import torch

    model, taken = torch.nn.Linear(8, 8), []
    optimizer = torch.optim.SGD(model.parameters())
    scheduler = torch.optim.lr_scheduler.StepLR(optimizer, 1)

    def train():
        for number in range(20):
            try:
                model(torch.ones(4, 8)).sum().backward()
                taken.append(number), optimizer.step(), scheduler.step()
            except Exception:
                continue
        Path("saved").touch()
        torch.ones(4 * MIB)

    session = gpuviz.measure(train, steps=steps, capacity="1GiB")
    assert not Path("saved").exists() and len(session.steps()) == len(taken)
    return taken, session.report()["devices"][0]["peak_allocated"] > MIB


@pytest.mark.parametrize(("steps", "taken"), [(2, 2), ("all", 20)])
def test_a_whole_loop_is_stopped_after_the_wanted_steps(cpu, steps, taken):
    assert cpu.call(with_a_loop, steps) == [list(range(taken)), steps == "all"]


def with_an_earlier_model():
    import torch

    model = torch.nn.Sequential(*(torch.nn.Linear(512, 512, bias=False) for _ in range(4)))
    optimizer = torch.optim.Adam(model.parameters())
    model(torch.ones(1, 512)).sum().backward(), optimizer.step()
    addresses = [each.data_ptr() for each in model.parameters()]
    report = gpuviz.measure(lambda: model(torch.ones(1, 512)), capacity="1GiB").report()
    assert addresses == [each.data_ptr() for each in model.parameters()]
    return report["devices"][0]["peak_allocated"]


def test_cpu_tensors_from_before_the_recording_are_counted(cpu):
    assert cpu.call(with_an_earlier_model) == pytest.approx(16 * MIB, rel=0.01)


def past_the_host_s_share():
    import resource

    import torch

    before = resource.getrlimit(resource.RLIMIT_DATA)
    size = int(host_memory.memory().free * 0.95)
    session = gpuviz.measure(lambda: [torch.ones(MIB), torch.empty(size, dtype=torch.uint8)], capacity="1MiB")
    assert run_of(session).traces[0].notes.info["measured"]["is_cut_short"]
    assert resource.getrlimit(resource.RLIMIT_DATA) == before


def test_a_step_on_the_cpu_is_stopped_before_it_fills_the_host(cpu):
    cpu.call(past_the_host_s_share)
    assert "only a lower bound: the job reached 4 MiB on cpu" in cpu.stderr


def with_bad_arguments():
    import torch

    for step, arguments, message in [
        (lambda: torch.ones(1), {}, "uses no GPU; give a capacity"),
        (3, {}, "needs a function"),
        (print, {"steps": 1.5}, "steps must be"),
        (lambda: None, {"capacity": "1GiB"}, "allocated no tensor"),
    ]:
        with pytest.raises(gpuviz.GpuvizError, match=message):
            gpuviz.measure(step, **arguments)
    with pytest.raises(ZeroDivisionError):
        gpuviz.measure(lambda: 1 / 0, capacity="1GiB")
    assert not list(Path(os.environ["GPUVIZ_DIR"]).glob("*/*.gpuviz"))


def test_bad_arguments_and_the_step_s_own_errors_leave_no_recording(cpu):
    cpu.call(with_bad_arguments)


SET_UP = """
import torch
torch.cuda.set_per_process_memory_fraction((200 << 20) / torch.cuda.get_device_properties(0).total_memory)
model = torch.nn.Sequential(*(m for _ in range(8) for m in (torch.nn.Linear(256, 256), torch.nn.Tanh()))).cuda()
optimizer, count = torch.optim.SGD(model.parameters()), 0
loss_of_the_batch = lambda: model(batch).sum()
"""
LOOP = """
for _ in range(1000):
    batch, count = torch.ones(32768, 256, device="cuda"), count + 1
    (loss := loss_of_the_batch()).backward()
    optimizer.step()
"""


def in_a_shell():
    import torch
    from IPython.core.interactiveshell import InteractiveShell

    shell = InteractiveShell.instance()
    shell.run_cell("%load_ext gpuviz" + SET_UP).raise_error()
    assert not shell.run_cell(LOOP).success
    shell.run_cell("del batch\n").raise_error()
    assert torch.cuda.memory_allocated() > 100 * MIB
    with gpuviz.record() as notebook:
        shell.run_cell("%%gpuviz measure --steps 2" + LOOP, store_history=True).raise_error()
    assert len(notebook.steps()) == 2 and "A typical step" not in report_text(notebook)
    assert shell.user_ns["count"] == 1 and not shell.user_ns.keys() & {"batch", "loss"}
    session = gpuviz.open("last")
    assert "cell [1], line 3" in report_text(session) and session.report()["findings"][0]["basis"] == "measured"
    assert len(session.steps()) == 2 and torch.cuda.memory_allocated() < 100 * MIB
    shell.run_cell("torch.cuda.set_per_process_memory_fraction(1.0)\ntorch.cuda.reset_peak_memory_stats()")
    shell.run_cell(LOOP.replace("1000", "2")).raise_error()
    assert session.report()["devices"][0]["peak_allocated"] == pytest.approx(
        torch.cuda.max_memory_allocated(), rel=0.01
    )


def test_a_failed_cell_is_measured_without_what_its_traceback_held_and_its_variables_come_back(cuda):
    cuda.call(in_a_shell)


@pytest.mark.parametrize(
    ("line", "folder", "files"),
    [
        ("0::/job/task", "job", {"memory.max": 96 * MIB, "memory.high": "max", "memory.current": 64 * MIB}),
        ("0::/not/mounted", "", {"memory.max": GIB, "memory.high": 96 * MIB, "memory.current": 64 * MIB}),
        ("4:cpu,memory:/job", "memory/job", {"memory.limit_in_bytes": 96 * MIB, "memory.usage_in_bytes": 64 * MIB}),
    ],
)
def test_a_cgroup_s_limit_counts_and_its_cached_files_are_free(tmp_path, line, folder, files):
    (tmp_path / "proc/self").mkdir(parents=True)
    (tmp_path / "proc/self/cgroup").write_text(f"1:pids:/other\n{line}\n")
    (group := tmp_path / "sys/fs/cgroup" / folder).mkdir(parents=True)
    stat = f"inactive_file {8 * MIB}\ntotal_inactive_file {8 * MIB}"
    for name, text in (files | {"memory.stat": stat}).items():
        (group / name).write_text(f"{text}\n")
    assert host_memory.memory(tmp_path) == (40 * MIB, 96 * MIB)


def test_ranks_share_the_host_and_their_share_falls_as_others_take_memory(monkeypatch):
    monkeypatch.setattr(host_memory, "memory", lambda: host_memory.Memory(100 * GIB, 128 * GIB))
    share = host_memory.HostShare()
    assert (share.limit(0, 1), share.limit(0, 4), share.limit(20 * GIB, 4)) == (80 * GIB, 20 * GIB, 20 * GIB)
    monkeypatch.setattr(host_memory, "memory", lambda: host_memory.Memory(28 * GIB, 128 * GIB))
    assert share.limit(5 * GIB, 4) == 7 * GIB and not share.is_used_up
    monkeypatch.setattr(host_memory, "memory", lambda: host_memory.Memory(GIB, 128 * GIB))
    assert share.limit(0, 4) == 0 and share.is_used_up
