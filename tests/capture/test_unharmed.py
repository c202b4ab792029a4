"""The watched job behaves as it would unwatched."""

import contextlib
import gc
import os
import re
import signal
import sys
import threading
import warnings
from pathlib import Path

import pytest
import standin
from processes import ROOT, read_for_each_thread
from truth import MIB, assert_exact, assert_same_blocks, empty

import gpuviz


def threads_of_ours():
    names = list(read_for_each_thread("comm").values())
    return [name for name in names + [thread.name for thread in threading.enumerate()] if name.startswith("gpuviz")]


def start_before_torch():
    with gpuviz.record() as session:
        assert "torch" not in sys.modules
        import torch

        assert session.report()["devices"] == [] and not torch.cuda.is_initialized()
        kept = empty(MIB, "cuda:1")
        assert_exact(session.report())
    assert not {"bokeh", "pandas"} & set(sys.modules) and not threads_of_ours()
    assert session.allocations()["address"].to_pylist() == [kept.data_ptr()]
    return standin.devices_touched()


def test_nothing_is_imported_or_initialised_first(fake_gpus):
    assert 2 not in fake_gpus.call(start_before_torch, torch_imported=False)


def initialise_from_cpp():
    import time

    import torch

    with gpuviz.record() as session:
        kept = [torch.ops.aten.empty.memory_format([1000], device="cuda")]
        while not session.report()["devices"]:
            time.sleep(0.05)
        kept.append(empty(3 * MIB))
    assert_same_blocks(session)
    return len(session.allocations())


def test_cuda_initialised_by_cpp_is_noticed(cuda):
    assert cuda.call(initialise_from_cpp) == 2


def record_several_times():
    kept = [empty(100)]
    with gpuviz.record("runs") as first:
        kept.append(empty(200))
        with gpuviz.record("inner.gpuviz") as inner:
            kept.append(empty(300))
        kept.append(empty(400))
    kept.append(empty(500))
    with gpuviz.record("runs") as second:
        empty(600)
    first.stop()
    assert not threads_of_ours()
    return [
        [row["requested"] for row in session.allocations().to_pylist() if row["allocated_at"]]
        for session in (first, inner, second, gpuviz.open("runs"))
    ], [len(session.allocations()) for session in (first, inner, second)]


def test_each_recording_holds_only_its_own_events(cuda):
    assert cuda.call(record_several_times) == [[[200, 300, 400], [300], [600], [600]], [4, 3, 6]]


def use_pytorchs_history():
    import torch

    def job():
        kept = [empty(size) for size in (1000, 3 * MIB, 30 * MIB)]
        empty(4096, "cpu", pin_memory=True)
        del kept
        torch.cuda.empty_cache()

    def trace():
        entries = torch.cuda.memory._snapshot()["device_traces"][0]
        return [(e["action"], e["size"], bool(e["frames"])) for e in entries if e["action"] != "snapshot"]

    torch.cuda.memory._record_memory_history(stacks="python")
    job()
    alone = trace()
    with gpuviz.record() as session:
        job()
        session.report()
        assert trace() == alone * 2 and not torch.cuda.memory._snapshot().get("host_traces")
        torch.cuda.memory._record_memory_history(None)
        job()
    assert_exact(session.report())
    return len(alone), len(session.allocations())


def test_the_users_own_history_is_undisturbed(cuda):
    assert cuda.call(use_pytorchs_history) == [15, 6]


def train(device, compiler=None):
    import gpt
    import torch

    torch.manual_seed(0)
    model = gpt.GPT(vocabulary=50, width=16, heads=2, layers=2).to(device)
    optimizer = torch.optim.AdamW(model.parameters())

    def forward(tokens):
        with gpuviz.mark("inside the graph"):
            return model(tokens)

    run = torch.compile(forward, backend=compiler, fullgraph=True) if compiler else forward
    return [gpt.train_step(run, optimizer, torch.randint(50, (2, 8), device=device)).item() for _ in range(3)]


def use_the_profiler(device):
    import torch

    gc.disable()  # or the last run's model might be freed during this one

    def profiled():
        gc.collect()
        with torch.profiler.profile(profile_memory=True) as profile:
            losses = train(device)
        kept = ("aten::", "Optimizer", "autograd")
        counts = {event.key: event.count for event in profile.key_averages() if event.key.startswith(kept)}
        # Not by operator: the profiler matches those by time, and disagrees with itself from run to run.
        memory = (event for event in profile.profiler.kineto_results.events() if event.name() == "[memory]")
        return losses, counts, sorted(event.nbytes() for event in memory if event.device_type().name == "CPU")

    profiled()
    alone = profiled()
    with gpuviz.record(cpu=True) as session:
        assert profiled() == alone and all(alone)
    return session.report()["processes"][0]["steps"]


def test_the_profiler_and_the_losses_are_unchanged(computing):
    assert computing.call(use_the_profiler, computing.device) == 3


def compile_a_model(device, watched):
    import torch
    from torch._dynamo.backends.common import aot_autograd

    graphs = []

    def keep(graph, inputs):
        graphs.append(graph.code)
        return torch._functorch.aot_autograd.make_boxed_func(graph.forward)

    session = gpuviz.record() if watched else None
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        losses = train(device, aot_autograd(fw_compiler=keep))
    if session:
        session.stop()
        rows = [row for row in session.allocations().to_pylist() if row["phase"] == "backward"]
        assert rows and all(row["file"].endswith(("gpt.py", "test_unharmed.py")) for row in rows)
    return graphs, losses, sorted(str(warning.message) for warning in caught)


def test_torch_compile_builds_the_same_graphs(computing):
    alone = computing.call(compile_a_model, computing.device, False)
    printed = computing.stderr
    assert computing.call(compile_a_model, computing.device, True) == alone
    assert len(alone[0]) == 2 and len(computing.stderr.splitlines()) == len(printed.splitlines())


def fork_workers(device):
    import torch

    class Numbers(torch.utils.data.Dataset):
        def __len__(self):
            return 8

        def __getitem__(self, index):
            with gpuviz.mark("in a worker"):
                return torch.full((1777,), index)[:1].clone()

    with gpuviz.record("run", cpu=True) as session:
        torch.ones(1, device=device)
        for _ in range(10):
            loader = torch.utils.data.DataLoader(Numbers(), 2, num_workers=2, multiprocessing_context="fork")
            assert sum(batch.sum().item() for batch in loader) == 28
        if not (child := os.fork()):
            session.stop()
            os._exit(len(threads_of_ours()))
        assert os.waitpid(child, 0)[1] == 0
        empty(4321, device)
    sizes = session.allocations()["requested"].to_pylist()
    return len(list(Path("run").iterdir())), 1777 * 8 in sizes, 4321 in sizes, session.report()["processes"][0]["marks"]


def test_forked_workers_are_unharmed_and_write_nothing(computing):
    assert computing.call(fork_workers, computing.device) == [1, False, True, []]


def fill_the_disk():
    import resource

    with gpuviz.record("small.gpuviz") as session:
        empty(123)
        session.report()
        resource.setrlimit(resource.RLIMIT_FSIZE, (session.path.stat().st_size + 100,) * 2)
        for size in range(1, 5000):
            empty(size)
            if size % 1000 == 0:
                session.report()
    assert not threads_of_ours()
    return gpuviz.open("small.gpuviz").allocations()["requested"].to_pylist()


def test_a_full_disk_stops_the_recording_and_not_the_job(fake_gpus):
    assert fake_gpus.call(fill_the_disk) == [123]
    (notice,) = fake_gpus.notices
    assert "recording stopped: File too large" in notice and "holds what came before" in notice


def allocate_under_another_backend():
    with gpuviz.record() as session:
        empty(100).numel()
    return session.report()["devices"]


@pytest.mark.gpu
def test_an_allocator_that_refuses_trackers(gpu):
    gpu.call(allocate_under_another_backend, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    (notice,) = gpu.notices
    assert "cudaMallocAsync" in notice


def test_exit_with_recording_on(fake_gpus):
    script = "import gpuviz, torch; gpuviz.record('left.gpuviz'); x = torch.empty(128, device='cuda')"
    fake_gpus.run("-X", "dev", "-c", script, PYTHONMALLOC="debug")
    assert not fake_gpus.notices
    report = fake_gpus.report_without_torch("left.gpuviz")
    assert report["processes"][0]["finished"] and report["devices"][0]["allocated"] == 512


def count_graph_breaks(watched):
    import torch
    from torch._dynamo.utils import counters

    model = torch.nn.Linear(8, 1)

    @torch.compile(backend="eager")
    def inner_loop(x):
        torch.optim.SGD(model.parameters(), lr=0.1)
        return model(x).sum()

    with gpuviz.record() if watched else contextlib.nullcontext():
        inner_loop(torch.ones(8))
    return counters["frames"], counters["graph_break"]


def test_a_compiled_function_that_builds_an_optimizer_breaks_no_more_often(cpu):
    assert cpu.call(count_graph_breaks, True) == cpu.call(count_graph_breaks, False)


@pytest.mark.slow
def test_no_child_hangs_when_forked_beside_busy_threads(cpu):
    assert cpu.run(ROOT / "benchmarks/forks.py", "--forks", "60", "--per-job", "3") == "0 of 60 children hung\n"


def look_for_global_callbacks():
    import ctypes

    import torch

    # This is at::hasGlobalCallbacks(). torch copies those under a mutex that a forked child can inherit.
    any_global = ctypes.CDLL(f"{Path(torch.__file__).parent}/lib/libtorch_cpu.so")._ZN2at18hasGlobalCallbacksEv
    any_global.restype, seen = ctypes.c_bool, []
    torch.nn.modules.module.register_module_forward_hook(lambda *_: seen.append(any_global()))
    with gpuviz.record() as session:
        train("cpu")
    return len(seen) > 0, any(seen), session.report()["processes"][0]["steps"]


def test_torchs_global_callbacks_are_never_used(cpu):
    assert cpu.call(look_for_global_callbacks) == [True, False, 3]


def blocked_signals_of_our_threads():
    with gpuviz.record() as session:
        session.report()
        statuses = [text for thread, text in read_for_each_thread("status").items() if thread != os.getpid()]
        masks = [int(re.search(r"SigBlk:\s*(\w+)", status)[1], 16) for status in statuses]
    return [all(mask >> (number - 1) & 1 for number in (signal.SIGINT, signal.SIGTERM)) for mask in masks]


def test_no_thread_of_ours_takes_the_jobs_signals(cpu):
    blocked = cpu.call(blocked_signals_of_our_threads)
    assert len(blocked) >= 2 and all(blocked)


def test_a_script_that_shows_a_widget_exits(cpu, h100):
    script = "import gpuviz, sys; gpuviz.show(gpuviz.open(sys.argv[1])); print('done')"
    assert cpu.run("-c", script, h100 / "fragmented_oom.pickle").endswith("done\n")
