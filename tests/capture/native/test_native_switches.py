"""The tracker's changes to a process, read from the process: there by default, absent if off, and gone after stop."""

import ctypes
import functools
import subprocess
import sys
import types
import weakref
from pathlib import Path

import numpy as np
import pytest
import standin
from processes import read_for_each_thread, wait_until
from truth import assert_exact, next_line, reset_peaks

import gpuviz

ROWS = {
    *("import_tables", "cuda_waits", "cuda_events", "cpu_allocator", "pinned_allocator", "operator_callbacks"),
    *("code_dealloc", "module_references", "terminate_handler", "heartbeat", "transfers"),
}
STEP_TIMES = {"cuda_events", "cuda_waits"}
ALSO_ABSENT = {"import_tables": {*STEP_TIMES, "transfers"}, "operator_callbacks": STEP_TIMES, "cuda_events": STEP_TIMES}
TP_DEALLOC = 6 * ctypes.sizeof(ctypes.c_void_p)


def mappings(name):
    for line in Path("/proc/self/maps").read_text().splitlines():
        addresses, permissions, *_, file = line.split()
        if name in file:
            yield *(int(address, 16) for address in addresses.split("-")), permissions, file


def in_tracker(pointers):
    own = list(mappings("/tracker-"))
    return bool(own) and bool(np.any((own[0][0] <= pointers) & (pointers < own[-1][1])))


def is_redirected(library):
    writable = [(start, end) for start, end, permissions, _ in mappings(library) if "w" in permissions]
    return any(in_tracker(np.frombuffer(ctypes.string_at(start, end - start), np.uint64)) for start, end in writable)


def is_imported_from_tracker(library, symbol):
    start, _, _, file = next(mappings(library))
    return in_tracker(pointer_at(start + relocations(file)[symbol]))


@functools.cache
def relocations(file):
    rows = map(str.split, subprocess.check_output(["readelf", "--relocs", "--wide", file], text=True).splitlines())
    return {row[4].partition("@")[0]: int(row[0], 16) for row in rows if len(row) > 4 and row[4].startswith("cuda")}


def call(library, symbol, *arguments, result=ctypes.c_size_t):
    function = ctypes.CDLL(next(mappings(library))[-1])[symbol]
    function.restype = result
    return function(*arguments)


def pointer_at(address):
    return ctypes.c_size_t.from_address(address).value


def watches_code():
    if sys.version_info < (3, 12):
        return in_tracker(pointer_at(id(types.CodeType) + TP_DEALLOC))
    first_free = ctypes.pythonapi.PyCode_AddWatcher(ctypes.CDLL(None).getpid)
    ctypes.pythonapi.PyCode_ClearWatcher(first_free)
    return first_free > 0


def standing_changes(model):
    threads = read_for_each_thread("comm").values()
    pinned = call("libtorch_cpu.so", "_ZN2at16getHostAllocatorEN3c1010DeviceTypeE", 1)
    found = {
        "import_tables": is_redirected("libtorch_cuda.so") or is_redirected("libtorch_python.so"),
        "cuda_waits": is_imported_from_tracker("libc10_cuda.so", "cudaStreamWaitEvent"),
        "transfers": is_imported_from_tracker("libc10_cuda.so", "cudaMemcpyAsync"),
        "cuda_events": "gpuviz-events" in threads,
        "cpu_allocator": in_tracker(pointer_at(call("libc10.so", "_ZN3c1015GetCPUAllocatorEv"))),
        "pinned_allocator": in_tracker(pointer_at(pinned)),
        "operator_callbacks": call("libtorch_cpu.so", "_ZN2at23hasThreadLocalCallbacksEv", result=ctypes.c_bool),
        "code_dealloc": watches_code(),
        "module_references": any(each.__callback__ for each in weakref.getweakrefs(model)),
        "terminate_handler": in_tracker(call("libstdc++.so", "_ZSt13get_terminatev")),
        "heartbeat": "gpuviz-beat" in threads,
    }
    return [name for name, is_there in found.items() if is_there]


def train_and_look(recordings):
    import torch
    import torch.distributed as dist

    def step():
        model(torch.empty(8, 64, device="cuda")).backward(torch.empty(8, 32, device="cuda"))
        dist.all_reduce(model[0].weight.grad, async_op=True).wait()
        standin.launch(2)
        optimizer.step()
        torch.cuda.synchronize()

    standin.join_nccl_group(1)
    model, seen = torch.nn.Sequential(torch.nn.Linear(64, 32, device="cuda")), {}
    optimizer = torch.optim.SGD(model.parameters())
    step()
    for _ in range(recordings):
        reset_peaks()
        with gpuviz.record("a.gpuviz", cpu=True, overwrite=True) as session:
            for _ in range(4):
                step()
                session.report()
            seen["line"] = next_line()
            kept = torch.empty(3, 7, device="cuda"), torch.empty(11), torch.empty(13, pin_memory=True)
            seen["during"] = standing_changes(model)
        assert_exact({"devices": [each for each in session.report()["devices"] if each["device"] == "cuda:0"]})
        step()  # A callback removes itself when it is next called.
        wait_until(lambda: not standing_changes(model))
        del kept
    return seen


def run(python, monkeypatch, off, recordings=1):
    monkeypatch.setenv("GPUVIZ_DEBUG", "1")
    monkeypatch.setenv("GPUVIZ_OFF", off)
    return python.call(train_and_look, recordings), gpuviz.open(python.folder / "a.gpuviz")


def test_all_are_applied_and_undone_each_time(fake_gpus, built_hooks, monkeypatch):
    seen, _ = run(fake_gpus, monkeypatch, "", recordings=2)
    assert set(seen["during"]) == ROWS
    for name in ROWS:
        assert f"applied {name}" in fake_gpus.stderr
        assert f"undid {name}" in fake_gpus.stderr or f"stopped using {name}" in fake_gpus.stderr


@pytest.mark.parametrize("name", sorted(ROWS))
def test_with_one_off_only_what_needs_it_is_null(fake_gpus, built_hooks, monkeypatch, name):
    seen, session = run(fake_gpus, monkeypatch, name)
    absent = {name, *ALSO_ABSENT.get(name, ())}
    # The collectives' events have a thread of the same name.
    assert set(seen["during"]) - (absent & {"cuda_events"} - {name}) == ROWS - absent
    assert f"applied {name}" not in fake_gpus.stderr

    blocks, steps = session.allocations().to_pylist(), session.steps().to_pylist()
    by_size = {block["requested"]: block for block in blocks}
    assert (11 * 4 in by_size) == (name != "cpu_allocator")
    assert session.allocations(device="pinned").num_rows == (name != "pinned_allocator")
    assert by_size[3 * 7 * 4]["line"] == (None if name == "code_dealloc" else seen["line"])
    assert by_size[3 * 7 * 4]["shape"] == (None if name in ("code_dealloc", "operator_callbacks") else [3, 7])
    modules = {block["module"] for block in blocks if block["phase"] == "forward"}
    assert modules == {None if name == "module_references" else "0"}
    assert any(block["phase"] == "backward" for block in blocks)

    assert len(steps) == (0 if name == "operator_callbacks" else 4)
    assert any(step["forward"] is not None for step in steps) == ("cuda_events" not in absent)
    assert any(step["exposed"] is not None for step in steps) == ("cuda_waits" not in absent)
    assert any(step["blocked"] for step in steps) == (not absent & {"transfers", "operator_callbacks"})
    assert ("steps are not timed: GPUVIZ_OFF" in fake_gpus.stderr) == ("cuda_events" in absent)


def idle_until_heard_from():
    import torch  # noqa: F401 (the tracker starts with it)

    from gpuviz.session.file import records

    with gpuviz.record("a.gpuviz"):
        wait_until(lambda: Path("a.gpuviz").read_bytes().count(records.BEAT) >= 2)


def test_with_no_native_heartbeat_an_idle_job_is_still_heard_from(cpu, monkeypatch):
    monkeypatch.setenv("GPUVIZ_OFF", "heartbeat")
    cpu.call(idle_until_heard_from)
