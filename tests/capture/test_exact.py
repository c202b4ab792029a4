"""Totals and blocks equal the allocator's own, to the byte."""

import time

import pytest
import standin
from churn import churn, in_threads, make_streams
from truth import MIB, assert_exact, assert_same_blocks, counters, empty, reset_peaks, totals

import gpuviz


def random_jobs(seeds):
    from gpuviz.session.file import writer

    writer.CHUNK_EVENTS = 2000
    streams, kept, expected = make_streams(), [[] for _ in range(4)], []
    for seed in seeds:  # each but the first starts from the last one's blocks
        reset_peaks()
        with gpuviz.record(f"{seed}.gpuviz") as session:
            for thread in in_threads(lambda i, seed=seed: churn(seed * 10 + i, 2500, kept[i], streams), 4):
                thread.join()
        assert_exact(session.report())
        assert_same_blocks(session)
        expected.append(counters())
    return expected


@pytest.mark.parametrize(
    "settings",
    [
        "",
        "expandable_segments:True",
        pytest.param("max_split_size_mb:32", marks=pytest.mark.release),
        pytest.param("roundup_power2_divisions:[1:2,16:8,>:4]", marks=pytest.mark.release),
        pytest.param("expandable_segments:True,roundup_power2_divisions:4", marks=pytest.mark.release),
    ],
)
def test_random_jobs_replay_exactly_without_torch(cuda, settings):
    seeds = [1, 2, 3]
    cuda.environment["STANDIN_MIB"] = "900"
    expected = cuda.call(random_jobs, seeds, settings=settings)
    assert [totals(cuda.report_without_torch(f"{seed}.gpuviz")) for seed in seeds] == expected
    assert all(expected)


def start_amid_sixteen_threads():
    import torch

    streams, kept, busy = make_streams(), [[] for _ in range(16)], True

    def work(index):
        rounds = 0
        while busy:
            churn(index * 1000 + (rounds := rounds + 1), 20, kept[index], streams)
            if index < 2:
                torch.cuda.memory_snapshot()

    threads = in_threads(work, 16)
    for _ in range(5):
        with gpuviz.record() as brief:
            time.sleep(0.05)
        assert not any(device["inexact"] for device in brief.report()["devices"])
    with gpuviz.record() as session:
        time.sleep(0.7)
        busy = False
        for thread in threads:
            thread.join()
    report = session.report()
    assert {name: values[:2] for name, values in totals(report).items()} == {n: v[:2] for n, v in counters().items()}
    assert not any(device["inexact"] for device in report["devices"])
    assert_same_blocks(session)
    return len(set(session.allocations()["thread"].to_pylist()) - {None})


@pytest.mark.release
def test_a_recording_may_start_in_a_busy_program(cuda):
    assert cuda.call(start_amid_sixteen_threads) > 1


def change_settings_midway():
    import allocator_settings

    streams, kept = make_streams(), []
    with gpuviz.record() as session:
        for seed, settings in enumerate(
            [
                "max_split_size_mb:24",
                "roundup_power2_divisions:8",
                "expandable_segments:True",
                "expandable_segments:False",
            ]
        ):
            churn(seed, 600, kept, streams)
            allocator_settings.change(settings)
        churn(9, 600, kept, streams)
    assert_exact(session.report())
    assert_same_blocks(session)
    return session.report()["processes"][0]["allocator_settings"]


def test_settings_may_change_midway(cuda):
    assert cuda.call(change_settings_midway) == "expandable_segments:False"


def use_pools():
    import inspect

    import torch

    with gpuviz.record() as session:
        pools = [torch.cuda.MemPool()]
        if "no_split" in inspect.signature(torch.cuda.MemPool.__init__).parameters:
            pools.append(torch.cuda.MemPool(no_split=True))
        kept = [empty(MIB)]
        for pool in pools:
            with torch.cuda.use_mem_pool(pool):
                empty(30 * MIB)
                kept += [empty(size) for size in (3 * MIB, 1000, 5 * MIB, 2000)]
    assert_exact(session.report())
    assert_same_blocks(session)
    assert set(session.allocations()["pool"].to_pylist()) == {"(0, 0)", *(str(pool.id) for pool in pools)}
    kept.clear()
    return len(pools)


def test_mem_pools(cuda):
    assert cuda.call(use_pools)


def capture_graphs():
    import torch

    with gpuviz.record() as session:
        model = torch.nn.Sequential(*(torch.nn.Linear(512, 512) for _ in range(3))).cuda()
        kept = []
        for batch in (64, 4096):
            x, graph = torch.randn(batch, 512, device="cuda"), torch.cuda.CUDAGraph()
            with torch.no_grad():
                expected = model(x)
                with torch.cuda.graph(graph):
                    y = model(x)
                    session.report()  # the controller polls while the capture is under way
            graph.replay()
            assert torch.allclose(y, expected, atol=1e-4)
            kept.append((graph, x, y))
        compiled = torch.compile(model, mode="reduce-overhead")  # its pools are checkpointed and restored
        for batch in (8, 8, 8, 16, 16, 16, 8):
            compiled(torch.randn(batch, 512, device="cuda")).sum().backward()
            model.zero_grad()
    assert_same_blocks(session)
    (device,) = session.report()["devices"]
    assert [device["allocated"], device["reserved"]] == counters()["cuda:0"][:2] and not device["inexact"]
    return len(set(session.allocations()["pool"].to_pylist()))


@pytest.mark.gpu
def test_cuda_graph_pools(gpu):
    assert gpu.call(capture_graphs) >= 4


def delay_a_free():
    import torch

    real = torch.cuda.get_device_name() != "Stand-in GPU"
    with gpuviz.record() as session:
        side, tensor = torch.cuda.Stream(), empty(8 * MIB)
        with torch.cuda.stream(side):
            torch.cuda._sleep(2_000_000_000) if real else standin.set_busy(True)
        tensor.record_stream(side)
        del tensor
        other = empty(8 * MIB)
        assert_same_blocks(session)
        states = session.segments()["state"].to_pylist()
        torch.cuda.synchronize() if real else standin.set_busy(False)
        released = time.time_ns()
        empty(512)
    first = session.allocations().to_pylist()[0]
    assert first["allocated_at"] < first["free_requested_at"] < released < first["freed_at"]
    assert other.data_ptr() != first["address"]
    return states


def test_record_stream_delays_a_free(cuda):
    assert cuda.call(delay_a_free) == ["pending_free", "live", "free"]


def run_out_of_memory():
    import torch

    with gpuviz.record() as session:
        total = torch.cuda.get_device_properties(0).total_memory
        torch.cuda.set_per_process_memory_fraction(256 * MIB / total)
        kept = empty(100 * MIB)
        empty(60 * MIB)
        with pytest.raises(torch.OutOfMemoryError):
            empty(200 * MIB)
    assert_exact(session.report())
    del kept
    return session.report()["devices"][0]


def test_out_of_memory_and_the_limit(cuda):
    device = cuda.call(run_out_of_memory)
    assert (device["ooms"], device["reserved"], device["peak_reserved"]) == (1, 100 * MIB, 160 * MIB)
    assert device["limit"] == pytest.approx(256 * MIB, abs=2)


def overflow_the_ring():
    from gpuviz.capture import controller
    from gpuviz.capture.native import tracker as native

    native.RING_SLOTS = 2048
    kept = [empty(MIB)]
    with gpuviz.record() as session:
        with controller._current.working:  # as if the controller were starved
            kept += [empty(512 * n) for n in range(1, 3001)][::3]
        session.report()
        kept.append(empty(3 * MIB))
    assert_same_blocks(session)
    (device,) = session.report()["devices"]
    assert [device["allocated"], device["reserved"]] == counters()["cuda:0"][:2]
    return device


def test_a_full_ring_drops_counts_and_resynchronises(fake_gpus):
    device = fake_gpus.call(overflow_the_ring)
    (gap,) = device["inexact"]
    assert gap["dropped"] == device["dropped"] > 3000 and gap["start"] < gap["end"]
    assert device["events"] + device["dropped"] >= 3000 + 2 * 2000


def drift():
    from gpuviz.capture import controller

    with gpuviz.record() as session:
        kept = [empty(MIB) for _ in range(3)]
        session.report()
        with controller._current.working:  # make the mirror wrong, as an unknown allocator rule would
            replay = controller._current.pipeline.mirror[0]
            state = replay.checkpoint()
            state["size"][-1] -= 512
            replay.restore(state, replay.now)
        kept.append(empty(MIB))
    assert totals(session.report()) == counters()
    return session.report()["devices"][0]["inexact"], session.allocations()["line"].null_count


def test_drift_is_noticed_marked_and_mended(fake_gpus):
    (gap,), owners_lost = fake_gpus.call(drift)
    assert (gap["dropped"], owners_lost) == (0, 0)


def train_gpt2():
    import gpt
    import torch

    with gpuviz.record("gpt2.gpuviz") as session:
        model = gpt.GPT().cuda()
        optimizer = torch.optim.AdamW(model.parameters())
        for length in (512, 128, 1024, 300, 777, 64):
            gpt.train_step(model, optimizer, torch.randint(50257, (4, length), device="cuda"))
    assert_exact(session.report())
    assert_same_blocks(session)
    return counters()


@pytest.mark.gpu
@pytest.mark.parametrize("settings", ["", "expandable_segments:True"])
def test_gpt2_training(gpu, settings):
    expected = gpu.call(train_gpt2, PYTORCH_CUDA_ALLOC_CONF=settings)
    assert totals(gpu.report_without_torch("gpt2.gpuviz")) == expected
