"""What GPUVIZ_OFF takes from the collective hooks, on PyTorch's real NCCL backend and on gloo."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import standin
from processes import wait_until

import gpuviz


def reduce_on_nccl():
    """Returns whether NCCL's timing is on."""
    import torch
    import torch.distributed as dist

    with gpuviz.record("a.gpuviz"):
        standin.join_nccl_group(1)
        x = torch.empty(256, device="cuda")
        for _ in range(2):
            dist.all_reduce(x)
            (work := dist.all_reduce(x, async_op=True)).wait()
        torch.cuda.synchronize()
        try:
            is_timed = work._get_duration() is not None
        except RuntimeError:
            is_timed = False
        dist.destroy_process_group()
    return is_timed


@pytest.mark.parametrize(
    ("name", "measured"),
    [
        ("", [True, True]),
        ("nccl_timing", [True, False]),
        ("nccl_internals", [True, False]),
        ("cuda_events", [False, False]),
        ("graph_capture", [False, False]),
    ],
)
@pytest.mark.usefixtures("old_nccl_backend")
def test_a_time_that_cannot_be_measured_is_marked_as_estimated(fake_gpus, built_hooks, monkeypatch, name, measured):
    """`measured` is for a blocking call and for an asynchronous one."""
    monkeypatch.setenv("GPUVIZ_OFF", name)
    assert fake_gpus.call(reduce_on_nccl) == (not name)
    calls = gpuviz.open(fake_gpus.folder / "a.gpuviz").collectives().to_pylist()
    assert len(calls) == 4 and all(call["ended_at"] for call in calls)
    assert [not call["estimated"] for call in calls[2:]] == measured


def lose_the_other_rank():
    import torch
    import torch.distributed as dist

    with gpuviz.record("a.gpuviz") as session:
        standin.join_nccl_group(1)
        standin.set_busy(True)
        dist.all_reduce(torch.empty(256, device="cuda"), async_op=True)
        ctypes.CDLL(None).standin_set_nccl_error(6)
        error = wait_until(lambda: session.collectives()["error"].to_pylist()[-1])
    ctypes.CDLL(None).standin_set_nccl_error(0)
    standin.set_busy(False)
    dist.destroy_process_group()
    return error


@pytest.mark.parametrize(("name", "error"), [("", "ncclRemoteError"), ("nccl_internals", "communicator error")])
@pytest.mark.usefixtures("old_nccl_backend")
def test_an_error_has_nccls_name_if_that_may_be_read(fake_gpus, built_hooks, monkeypatch, name, error):
    monkeypatch.setenv("GPUVIZ_OFF", name)
    monkeypatch.setenv("TORCH_NCCL_ASYNC_ERROR_HANDLING", "0")  # Otherwise the watchdog ends the process.
    monkeypatch.setenv("TORCH_NCCL_WAIT_TIMEOUT_DUMP_MILSEC", "1")  # Otherwise it sleeps for a minute.
    monkeypatch.setenv("TORCH_FR_BUFFER_SIZE", "0")
    assert fake_gpus.call(lose_the_other_rank) == error


def receive_before_the_send():
    """Both ranks are in this process. Returns the call as it stood while there was nothing to receive."""
    import torch
    import torch.distributed as dist

    store = dist.HashStore()

    def join(rank):
        group = dist.ProcessGroup(store, rank, 2)
        group._register_backend(torch.device("cpu"), group.BackendType.GLOO, dist.ProcessGroupGloo(store, rank, 2))
        return group

    with ThreadPoolExecutor(2) as pool:
        sender, receiver = pool.map(join, range(2))
    with gpuviz.record("a.gpuviz") as session:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        receiving = receiver.recv([received := torch.zeros(3)], 0, 0)
        (call,) = session.collectives().to_pylist()
        sender.send([torch.ones(3)], 1, 0).wait()
        receiving.wait()
    assert received.sum() == 3
    return {key: call[key] for key in ("ended_at", "estimated")}


@pytest.mark.parametrize("name", ["", "work_wrapper"])
def test_only_the_wrapper_sees_that_a_receive_is_unfinished(cpu, built_hooks, monkeypatch, name):
    monkeypatch.setenv("GPUVIZ_OFF", name)
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    call = cpu.call(receive_before_the_send)
    assert call["estimated"] and (call["ended_at"] is None) == (not name)


DTYPES = [
    "bool",
    "uint8",
    "int8",
    "int32",
    "int64",
    "float16",
    "bfloat16",
    "float32",
    "float64",
    "complex64",
    "float8_e4m3fn",
]


def broadcast_each_dtype():
    import torch
    import torch.distributed as dist

    with gpuviz.record("a.gpuviz") as session:
        dist.init_process_group("gloo", store=dist.HashStore(), rank=0, world_size=1)
        for name in DTYPES:
            with contextlib.suppress(RuntimeError):  # A call that gloo refuses is recorded too.
                dist.group.WORLD.broadcast([torch.zeros(2, dtype=getattr(torch, name))]).wait()
    return session.collectives()["dtype"].to_pylist()


def test_dtypes_have_torchs_own_names(cpu, built_hooks, monkeypatch):
    monkeypatch.setenv("GLOO_SOCKET_IFNAME", "lo")
    assert cpu.call(broadcast_each_dtype) == DTYPES


def which_nccl():
    import torch
    import torch.distributed as dist

    from gpuviz.capture.torch_internals import is_the_new_nccl

    standin.join_nccl_group(1)
    kind = type(dist.group.WORLD._get_backend(torch.device("cuda"))).__name__
    dist.destroy_process_group()
    return is_the_new_nccl(torch, "nccl"), kind


def test_the_default_nccl_backend_is_known(fake_gpus):
    is_new, kind = fake_gpus.call(which_nccl)
    assert is_new == (kind != "ProcessGroupNCCL"), kind
