"""Where the native tracker cannot be used: PyTorch's history, counters alone, and what `gpuviz doctor` says."""

import time

import pytest
from churn import churn, make_streams
from truth import MIB, assert_exact, assert_same_blocks, empty, reset_peaks

import gpuviz
from gpuviz.api import report_text


def record_by_history(users_own):
    import torch

    from gpuviz.capture.fallback import history

    history.RING_ENTRIES = 3000
    streams, kept = make_streams(), []
    if users_own:
        torch.cuda.memory._record_memory_history(stacks="python")
    churn(0, 300, kept, streams)
    reset_peaks()
    with gpuviz.record("job.gpuviz") as session:  # With no path, it would be kept for the list that grows, and say so.
        for seed in range(12):  # the ring wraps several times
            churn(seed, 600, kept, streams)
            torch.cuda.memory._snapshot()
            session.report()
        kept.append(empty(777))
    assert_exact(report := session.report())
    assert_same_blocks(session)
    assert torch._C._cuda_isHistoryEnabled() == users_own
    assert "in record_by_history" in session.allocations(device=0)["stack"][-1].as_py()
    return report["mode"], report_text(session)


def test_history_is_exact_and_leaves_the_users_own_alone(cuda):
    assert cuda.call(record_by_history, True, GPUVIZ_CAPTURE="history")[0] == "history" and not cuda.notices


def test_with_no_compiler_it_falls_back_and_says_how_to_do_better(cuda, tmp_path):
    mode, text = cuda.call(record_by_history, False, GPUVIZ_CACHE=str(tmp_path / "cache"), CXX="no-such-compiler")
    (notice,) = cuda.notices
    assert "callback is not found" not in cuda.stderr  # torch says so if another thread stops its history.
    assert mode == "history" and all("`unset CXX`" in each and "gpuviz doctor" in each for each in (text, notice))


def outrun_the_history():
    from gpuviz.capture import controller
    from gpuviz.capture.fallback import history

    history.RING_ENTRIES = 500
    with gpuviz.record() as session:
        kept = [empty(MIB)]
        session.report()
        with controller._current.working:
            kept += [empty(512 * n) for n in range(1, 1001)][::3]
        session.report()
        kept.append(empty(3 * MIB))
    assert_same_blocks(session)
    return session.report()["devices"][0]


def test_a_history_that_wrapped_unseen_is_a_gap(fake_gpus):
    device = fake_gpus.call(outrun_the_history, GPUVIZ_CAPTURE="history")
    assert len(device["inexact"]) == 1 and device["dropped"] > 2000 and len(fake_gpus.notices) == 1


def record_counters():
    import torch

    with gpuviz.record() as session:
        torch.cuda.synchronize()  # There is now a context, which the driver counts, but no tensor yet.
        session.report()
        kept = empty(100 * MIB)
        session.report()
        empty(300 * MIB)
        torch.cuda.synchronize()
        time.sleep(0.3)
    del kept
    return session.report(), report_text(session)


@pytest.mark.gpu
def test_counters_under_the_asynchronous_allocator(gpu):
    report, text = gpu.call(record_counters, PYTORCH_CUDA_ALLOC_CONF="backend:cudaMallocAsync")
    (device,) = report["devices"]
    assert (report["mode"], device["allocated"], device["peak_allocated"]) == ("counters", 100 * MIB, 400 * MIB)
    assert "default allocator" in text


def record_with_a_pluggable_allocator(library):
    import torch

    torch.cuda.change_current_allocator(
        torch.cuda.CUDAPluggableAllocator(library, "standin_plug_in", "standin_plug_out")
    )
    return record_counters()


def test_counters_under_a_pluggable_allocator(fake_gpus, standin_library):
    report, text = fake_gpus.call(record_with_a_pluggable_allocator, str(standin_library))
    (device,) = report["devices"]
    assert (report["mode"], device["reserved"]) == ("counters", (100 + 300) * MIB)  # with the stand-in's context
    assert "pluggable" in text and len(fake_gpus.notices) == 1


@pytest.mark.release
def test_doctor(fake_gpus, built_hooks, tmp_path):
    assert "3,145,728 bytes of 3,145,728 on cuda, in native mode" in fake_gpus.run("-m", "gpuviz", "doctor")
    (tmp_path / "file").touch()
    broken = {"CXX": "no-such-compiler", "GPUVIZ_CACHE": str(tmp_path / "cache"), "GPUVIZ_DIR": str(tmp_path / "file")}
    printed = fake_gpus.run("-m", "gpuviz", "doctor", status=1, **broken)
    assert all(words in printed for words in ("`unset CXX`", "set GPUVIZ_DIR", "in history mode"))


def test_an_unknown_mode_is_refused(monkeypatch):
    monkeypatch.setenv("GPUVIZ_CAPTURE", "fast")
    with pytest.raises(gpuviz.GpuvizError, match="native or history"):
        gpuviz.record()
