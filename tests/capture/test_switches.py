"""Each change to the process is there by default, absent if GPUVIZ_OFF names it, and gone once recording stops."""

import gc
import os
import signal
import sys
import threading

import pytest
from truth import MIB, empty

import gpuviz
from gpuviz.capture.process_changes import CHANGES

LOST = {change.name: change.lost for change in CHANGES}
# Python's audit events show these, by the file that calls gc.get_referrers or sys._current_frames.
SEARCHERS = {
    "parameter_labels.py": "heap_scans",
    "holders.py": "holder_search",
    "variables.py": "holder_search",
    "whereabouts.py": "stack_samples",
}
STANDING = {
    *("exec_functions", "gc_callback", "compile_functions", "ipython_events", "child_processes", "fork_wait"),
    *("group_functions", "coalescing", "graph_capture", "collective_kernels", "host_sampler", "loader_workers"),
    *("graph_replays", "symm_mem_kernels"),
}


def note_searches(seen):
    def audit(event, arguments):
        if event in ("gc.get_referrers", "gc.get_referents", "sys._current_frames"):
            frame = sys._getframe()
            while frame and not (name := SEARCHERS.get(frame.f_code.co_filename.rpartition("/")[2])):
                frame = frame.f_back
            seen.update([name] if frame else [])

    sys.addaudithook(audit)


def waits_at_a_fork(held):
    if not (child := os.fork()):
        os._exit(0)
    os.waitpid(child, 0)
    return held.pop()


def standing_changes(shell, held):
    import torch
    from torch.distributed import distributed_c10d as c10d

    def wrapped(*functions):
        return any(getattr(each, "__code__", None) and "patches.py" in each.__code__.co_filename for each in functions)

    group, graph = c10d.ProcessGroup, torch.cuda.CUDAGraph
    has_kernel = torch._C._dispatch_has_kernel_for_dispatch_key
    found = {
        "exec_functions": wrapped(os.execv, os.execve),
        "gc_callback": any("gpuviz" in repr(callback) for callback in gc.callbacks),
        "compile_functions": wrapped(
            torch._TorchCompileWrapper.__init__, torch._dynamo.output_graph.OutputGraph.call_user_compiler
        ),
        "ipython_events": "gpuviz" in repr(shell.events.callbacks),
        "child_processes": "PYTHON_GPUVIZ_PARENT" in os.environ or "/boot" in os.environ["PYTHONPATH"],
        "host_sampler": any(thread.name == "gpuviz-host" for thread in threading.enumerate()),
        "loader_workers": wrapped(torch.utils.data.dataloader._MultiProcessingDataLoaderIter.__init__),
        "fork_wait": waits_at_a_fork(held),
        "group_functions": wrapped(c10d._new_process_group_helper, c10d._unregister_process_group, group.abort),
        "coalescing": wrapped(group._start_coalescing, group._end_coalescing),
        "graph_capture": wrapped(graph.capture_begin, graph.capture_end),
        "graph_replays": wrapped(graph.replay),
        "collective_kernels": has_kernel("c10d::allreduce_", "BackendSelect"),
        "symm_mem_kernels": has_kernel("symm_mem::one_shot_all_reduce", "BackendSelect"),
    }
    return [name for name, is_there in found.items() if is_there]


def train_and_look():
    import torch
    import torch.distributed as dist
    from IPython.core.interactiveshell import InteractiveShell

    shell, searches, held = InteractiveShell.instance(), set(), []
    # This is registered before gpuviz's handler, and so runs after it.
    os.register_at_fork(before=lambda: held.append(bool(sys.modules["gpuviz.capture.controller"]._held_for_fork)))
    note_searches(searches)
    with gpuviz.record("run/") as session:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        session.report()  # With no wrapper, the group is found at a drain.
        model = torch.nn.Linear(64, 64)
        optimizer = torch.optim.Adam(model.parameters())
        for _ in range(3):
            model(torch.ones(64)).sum().backward()
            dist.all_reduce(model.weight.grad)
            optimizer.step()
        session.report()
        holders = session.holders(model.weight.data_ptr())
        during = standing_changes(shell, held)
    return {"during": [*during, *searches], "after": standing_changes(shell, held), "holders": holders}


@pytest.fixture
def off(monkeypatch):
    monkeypatch.setenv("GPUVIZ_DEBUG", "1")
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    return lambda name: monkeypatch.setenv("GPUVIZ_OFF", name)


def test_by_default_all_are_applied_and_then_undone(cpu, built_hooks, off):
    seen = cpu.call(train_and_look)
    assert set(seen["during"]) == {*STANDING, *SEARCHERS.values()}
    assert seen["after"] == ["collective_kernels", "symm_mem_kernels"]
    for name in seen["during"]:
        assert f"applied {name}" in cpu.stderr
    for name in STANDING:
        assert f"undid {name}" in cpu.stderr or f"stopped using {name}" in cpu.stderr
    (process,) = gpuviz.open(cpu.folder / "run").report()["processes"]
    assert process["mode_notice"] is None and process["collectives"] == 3


@pytest.mark.parametrize("name", sorted({*STANDING, *SEARCHERS.values()}))
def test_with_one_off_the_job_is_still_recorded_and_says_what_is_lost(cpu, built_hooks, off, name):
    off(name)
    seen = cpu.call(train_and_look)
    need_kernels = {"group_functions", "coalescing", "graph_capture", "stack_samples", "symm_mem_kernels"}
    absent = {name, *(need_kernels if name == "collective_kernels" else ())}
    absent |= {"graph_replays"} if "graph_capture" in absent else set()
    assert set(seen["during"]) == {*STANDING, *SEARCHERS.values()} - absent
    assert f"left out {name}" in cpu.stderr and f"applied {name}" not in cpu.stderr
    session = gpuviz.open(cpu.folder / "run")
    (process,), steps = session.report()["processes"], session.steps().to_pylist()
    assert name in process["mode_notice"] and LOST[name] in process["mode_notice"]
    assert len(steps) == 3 and 64 * 64 * 4 in session.allocations()["size"].to_pylist()
    assert process["collectives"] == (0 if name == "collective_kernels" else 3)
    assert (steps[-1]["communication"] is None) == (name == "collective_kernels")
    assert (steps[-1]["gc"] is None) == (process["gc_pauses"] is None) == (name == "gc_callback")
    assert ("GPUVIZ_OFF" in str(seen["holders"])) == (name == "holder_search")


def test_missing_collectives_never_pass_for_healthy_ones(cpu, built_hooks, off):
    from screen import frame_of

    from gpuviz.analysis.report.gate import Gate
    from gpuviz.api import run_of
    from gpuviz.views.screen import Screen

    off("collective_kernels")
    cpu.call(train_and_look)
    gpuviz.open(cpu.folder / "run").export(copy := cpu.folder / "copy.gpuviz", redact=True)
    for session in map(gpuviz.open, (cpu.folder / "run", copy)):
        (objection,) = Gate(["hang"], None).objections(run_of(session), hang_after=10)
        assert "GPUVIZ_OFF=collective_kernels" in objection
        assert not Gate(["oom"], "1GiB").objections(run_of(session), hang_after=10)
        (screen := Screen(run_of(session))).draw(everything=True)
        assert frame_of(screen, "collectives") == {"empty": "unseen"}


def record_before_importing_torch():
    with gpuviz.record("a.gpuviz") as session:
        finders = repr(sys.meta_path)
        import torch

        session.report()
        torch.ones(3)
    return finders, len(session.allocations())


@pytest.mark.parametrize("name", ["import_hook", pytest.param("", marks=pytest.mark.release)])
def test_with_no_import_hook_torch_is_found_at_a_drain(cpu, off, name):
    off(name)
    finders, allocations = cpu.call(record_before_importing_torch, torch_imported=False)
    assert ("wrapt" in finders) == (not name) and allocations == 1


def allocate_and_watch_nvml():
    import pynvml
    import torch

    torch.cuda.init()  # torch may start NVML itself, to count the devices.
    users = pynvml._nvmlLib_refcount
    with gpuviz.record("a.gpuviz") as session:
        kept = empty(3 * MIB)
        session.report()
        during = {"history": torch._C._cuda_isHistoryEnabled(), "nvml": pynvml._nvmlLib_refcount > users}
    assert not torch._C._cuda_isHistoryEnabled() and pynvml._nvmlLib_refcount == users
    del kept
    return [name for name, is_there in during.items() if is_there]


@pytest.mark.parametrize(
    ("capture", "name", "mode", "there"),
    [
        ("native", "allocator_tracker", "counters", ["nvml"]),
        ("native", "driver_queries", "native", []),
        ("history", "", "history", ["history", "nvml"]),
        ("history", "memory_history", "counters", ["nvml"]),
    ],
)
def test_a_gpus_totals_are_recorded_whatever_is_off(cuda, off, monkeypatch, capture, name, mode, there):
    off(name)
    monkeypatch.setenv("GPUVIZ_CAPTURE", capture)
    assert cuda.call(allocate_and_watch_nvml) == there
    report = gpuviz.open(cuda.folder / "a.gpuviz").report()
    (process,), (device,) = report["processes"], report["devices"]
    assert (report["mode"], device["allocated"]) == (mode, 3 * MIB) and name in process["mode_notice"]
    assert (process["versions"]["driver"] is None) == (name == "driver_queries")
    assert "applied allocator_tracker" not in cuda.stderr or mode == "native"


@pytest.mark.parametrize("name", ["", "exit_alarm"])
def test_the_limit_at_exit_leaves_the_jobs_alarm_as_it_was(off, name):
    from gpuviz.recording.time_limit import time_limit

    off(name)
    handler = signal.getsignal(signal.SIGALRM)
    signal.setitimer(signal.ITIMER_REAL, 1000)
    try:
        with time_limit(100):
            assert (signal.getsignal(signal.SIGALRM) == handler) == bool(name)
        assert signal.getsignal(signal.SIGALRM) == handler and signal.getitimer(signal.ITIMER_REAL)[0] > 100
    finally:
        signal.setitimer(signal.ITIMER_REAL, 0)
