"""Segments past the capacity come from pinned host memory, and afterwards the allocator is as it was."""

import threading

import pytest
import standin

import gpuviz
from gpuviz.analysis.prediction.allocator import settings
from gpuviz.api import run_of
from gpuviz.trials.spilling import library
from gpuviz.trials.spilling.torch_names import settings_setter
from gpuviz.units import MIB


def block(mib):
    import torch

    return torch.empty(mib * MIB, dtype=torch.uint8, device="cuda")


def limit_to(mib):
    import torch

    block(1)  # Setting a limit gives a real GPU its context, but not the stand-in.
    torch.cuda.empty_cache()
    torch.cuda.set_per_process_memory_fraction(mib * MIB / torch.cuda.get_device_properties(0).total_memory)


def trace_of(session):
    return run_of(session).traces[0]


def fact_of(session):
    return trace_of(session).notes.info["measured"]


def on_any_stream_and_thread():
    import torch

    earlier, places = block(60), []
    limit_to(100)
    fraction = torch.cuda.get_per_process_memory_fraction()

    def on_a_stream():
        with torch.cuda.stream(torch.cuda.Stream()):
            places.append(standin.is_on_host(tensor := block(80).fill_(2)))
            assert standin.is_in_use() or tensor[-1000:].cpu().sum().item() == 2000
            standin.launch(50)

    def step():
        assert torch.cuda.get_per_process_memory_fraction() == fraction
        held = block(30), block(30)
        places.extend(map(standin.is_on_host, held))
        (thread := threading.Thread(target=on_a_stream)).start()
        thread.join()
        torch.cuda.empty_cache()

    session = gpuviz.measure(step, steps=1)
    assert places == [False, True, True] and fact_of(session)["spilled"] == 110 * MIB
    assert session.report()["devices"][0]["peak_allocated"] == 200 * MIB and not standin.is_on_host(earlier)
    assert torch.cuda.get_per_process_memory_fraction() == pytest.approx(fraction)
    assert not standin.is_in_use() or standin.count("host_bytes") == standin.count("early_host_frees") == 0
    with pytest.raises(torch.OutOfMemoryError):
        block(50)


def test_any_stream_and_thread_spills_in_a_process_that_has_used_cuda_and_its_limit_comes_back(cuda):
    cuda.call(on_any_stream_and_thread)


def with_sizes_that_grow():
    import torch

    def step():
        for mib in range(12, 400, 2):
            block(mib)

    torch.cuda.init()
    assert fact_of(gpuviz.measure(step, steps=1, capacity="400MiB"))["spilled"] == 0
    assert 398 * MIB <= fact_of(gpuviz.measure(step, steps=1, capacity="100MiB"))["spilled"] <= 500 * MIB
    if standin.is_in_use():  # Pinning is slow, so steps that are alike must not do it again.
        before = standin.count("host_grants")
        gpuviz.measure(lambda: [block(20) for _ in range(20)] and None, steps=10, capacity="100MiB")
        assert standin.count("host_grants") - before == 15


@pytest.mark.parametrize("where", ["fake_gpus", pytest.param("gpu", marks=[pytest.mark.gpu, pytest.mark.slow])])
def test_the_cache_is_emptied_before_spilling_and_host_use_stays_bounded(request, where):
    request.getfixturevalue(where).call(with_sizes_that_grow)


def with_settings_changed_in_the_step(was_expandable):
    import torch

    earlier = block(30)

    def step():
        if not was_expandable:
            getattr(torch._C, settings_setter(torch))("expandable_segments:True")
        getattr(torch._C, settings_setter(torch))("roundup_power2_divisions:4")
        limit_to(100)
        assert standin.is_on_host(block(128))

    session = gpuviz.measure(step)
    recorded = settings.recorded(trace_of(session), trace_of(session).end)
    assert recorded.expandable and any(recorded.divisions) and not session.report()["devices"][0]["inexact"]
    assert fact_of(session)["capacities"] == {"0": pytest.approx(100 * MIB, abs=2)}
    later = block(300)
    assert torch.cuda.memory_allocated() == 330 * MIB and not standin.is_on_host(later)
    assert {each["is_expandable"] for each in torch.cuda.memory_snapshot()} == {was_expandable}, earlier


@pytest.mark.parametrize("was_expandable", [False, True])
def test_expandable_segments_and_a_limit_that_the_step_sets_are_noted_and_then_undone(cuda, was_expandable):
    cuda.call(with_settings_changed_in_the_step, was_expandable, settings=f"expandable_segments:{was_expandable}")


def in_a_graph_and_a_pool():
    import torch

    held = block(90)

    def step():
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            captured = block(40).fill_(3)
        graph.replay()
        assert standin.is_on_host(captured) and (standin.is_in_use() or captured[-1].item() == 3)
        with torch.cuda.use_mem_pool(pool := torch.cuda.MemPool()):
            assert standin.is_on_host(block(200))
        del pool

    fact = fact_of(gpuviz.measure(step, steps=1, capacity="100MiB"))
    assert fact["spilled"] >= 240 * MIB and not fact["is_cut_short"], held


def test_a_graph_s_capture_and_a_mem_pool_spill_though_torch_does_not_ask_twice_there(cuda):
    cuda.call(in_a_graph_and_a_pool)


def with_a_probe():
    import os

    import torch

    os.environ["STANDIN_HOST_MIB"], granted = "300", []

    def step():
        for mib in (1 << 25, 512, 256):
            try:
                granted.append(len(block(mib)) // MIB)
                break
            except torch.OutOfMemoryError:
                continue
        block(1).fill_(1)  # A launch fails if an error is pending.

    session = gpuviz.measure(step, steps=1, capacity="100MiB")
    assert granted == [256] and fact_of(session)["is_cut_short"]


def test_code_that_halves_its_request_goes_on_when_pinning_fails_and_finds_no_cuda_error(fake_gpus):
    fake_gpus.call(with_a_probe)


def keeping_tensors():
    import torch

    model, kept = torch.nn.Linear(1024, 1024, device="cuda"), {}
    model.weight.grad = torch.full_like(model.weight, 7)
    optimizer = torch.optim.AdamW(model.parameters())

    def step():
        optimizer.zero_grad()
        ballast = block(64)
        kept["output"] = (output := model(torch.ones(8192, 1024, device="cuda"))).detach()[1]
        kept["truth"] = kept["output"].cpu()
        assert standin.is_on_host(output), ballast
        output.sum().backward(), optimizer.step()

    gpuviz.measure(step, capacity="32MiB")
    assert not optimizer.state and not any(map(standin.is_on_host, (kept["output"], model.weight.grad)))
    segments = torch.cuda.memory_snapshot()
    if standin.is_in_use():
        assert standin.count("host_bytes") == 0 and segments
    else:
        assert kept["output"].cpu().equal(kept["truth"]) and (model.weight.grad == 7).all()
        model(torch.ones(8, 1024, device="cuda")).sum().backward()


def test_what_the_step_kept_is_moved_to_the_gpu_and_all_host_memory_is_given_back(cuda):
    cuda.call(keeping_tensors)
    assert "still in host memory" not in cuda.stderr and "OOM" not in cuda.stderr


def keeping_too_much():
    import torch

    kept = []
    limit_to(100)
    gpuviz.measure(lambda: kept.append(block(150).fill_(5)), steps=1)
    assert standin.is_on_host(kept[0]) and (standin.is_in_use() or kept[0][-1].item() == 5)
    gpuviz.measure(lambda: block(120), steps=1)
    kept.clear()
    torch.cuda.empty_cache()
    assert torch.cuda.memory_reserved() == 0 and (not standin.is_in_use() or standin.count("host_bytes") == 0)


def test_a_tensor_that_cannot_be_moved_stays_valid_and_is_freed_properly_later(cuda):
    cuda.call(keeping_too_much)
    assert "150 MiB is still in host memory" in cuda.stderr


def keeping_a_graph():
    import torch

    kept = []

    def step():
        static = block(150)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            static.fill_(9)
        kept.extend([graph, static, static.data_ptr()])

    gpuviz.measure(step, steps=1, capacity="100MiB")
    graph, static, address = kept
    graph.replay()
    assert static.data_ptr() == address and standin.is_on_host(static)
    assert standin.is_in_use() or static[-1].item() == 9


def test_nothing_is_moved_from_under_a_graph_that_the_step_kept(cuda):
    cuda.call(keeping_a_graph)
    assert "is still in host memory" in cuda.stderr


def interrupted():
    import torch

    def step():
        held = block(150)
        raise KeyboardInterrupt(held.shape)

    limit_to(100)
    torch.backends.cudnn.benchmark = True
    with pytest.raises(KeyboardInterrupt) as kept:
        gpuviz.measure(step)
    assert torch.cuda.memory_reserved() == 0 and torch.backends.cudnn.benchmark, kept
    with pytest.raises(torch.OutOfMemoryError):
        block(150)


def test_an_interrupted_step_gives_its_host_memory_back_though_the_traceback_is_kept(cuda):
    cuda.call(interrupted)


def test_the_library_compiles_with_no_warning(built_tracker):
    import torch

    assert library.path(torch).with_suffix(".log").read_text() == ""
