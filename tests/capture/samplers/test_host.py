"""Pinned memory, CPU tensors and the driver's totals."""

import pytest
import standin
from truth import MIB, empty, next_line

import gpuviz


def pin(size):
    return empty(size, "cpu", pin_memory=True)


def pin_and_release():
    import torch

    torch.cuda.init()
    with gpuviz.record() as session:
        blocks = [pin(size * MIB) for size in (33, 33, 65, 129)]
        assert blocks[0].data_ptr() in session.allocations(device="pinned")["address"].to_pylist()
        rows = [session.pinned().to_pylist()[-1]]
        del blocks[2:]
        rows.append(session.pinned().to_pylist()[-1])
        pin(500 * MIB)  # a peak that falls between two samples
        torch._C._host_emptyCache()
    assert rows[0]["pin_ns"] == rows[1]["pin_ns"] > 0
    blocks = session.allocations(device="pinned").to_pylist()
    assert all("in pin_and_release" in block["stack"] for block in blocks)
    return (
        [[row[key] // MIB for key in ("held", "in_use", "cached")] + [row["blocks"], row["pin_calls"]] for row in rows],
        [[block["requested"] // MIB, block["size"] // MIB, block["freed_at"] is None] for block in blocks[:4]],
        session.report()["pinned"],
    )


def test_pinned_counters_and_blocks(cuda):
    rows, blocks, report = cuda.call(pin_and_release)
    assert rows == [[512, 512, 0, 4, 4], [512, 128, 384, 4, 4]]
    assert blocks == [[33, 64, True], [33, 64, True], [65, 128, False], [129, 256, False]]
    assert report == [{"rank": 0, "held": 128 * MIB, "peak_held": 1024 * MIB}]


def pin_before_recording():
    import torch

    torch.cuda.init()
    earlier = [pin(MIB), pin(MIB)]
    with gpuviz.record() as session:
        earlier.pop()
    return session.pinned().to_pylist()[-1], torch.__version__ >= "2.14"


def test_in_use_is_null_where_it_cannot_be_known(cuda):
    row, counter_is_right = cuda.call(pin_before_recording)
    assert (row["held"], row["in_use"]) == (2 * MIB, MIB if counter_is_right else None)


def load_pinned_batches():
    import torch

    data = torch.arange(64_000.0).reshape(64, 1000)
    with gpuviz.record() as session:
        loader = torch.utils.data.DataLoader(data, batch_size=8, pin_memory=True, num_workers=2)
        copied = [batch.to("cuda", non_blocking=True) for batch in loader if batch.is_pinned()]
    assert torch.equal(torch.cat(copied).cpu(), data)
    return session.allocations(device="pinned")["requested"].to_pylist()


@pytest.mark.gpu
def test_a_pinning_data_loader(gpu):
    assert gpu.call(load_pinned_batches) == [32_000] * 8


def allocate_on_the_cpu(option):
    import torch

    older = torch.ones(1000)
    with gpuviz.record(cpu=option) as session:
        line = next_line()
        kept = torch.empty(250)
        torch.empty(500)
        del older
    del kept  # its deleter is still ours
    assert len(session.segments()) == 0
    assert {row["line"] for row in session.allocations().to_pylist()} <= {line, line + 1}
    return [
        [device[key] for key in ("device", "allocated", "peak_allocated")] for device in session.report()["devices"]
    ]


def test_cpu_tensors_are_the_default_only_without_a_gpu(cpu, fake_gpus):
    assert cpu.call(allocate_on_the_cpu, None) == fake_gpus.call(allocate_on_the_cpu, True) == [["cpu", 1000, 3000]]
    assert fake_gpus.call(allocate_on_the_cpu, None) == cpu.call(allocate_on_the_cpu, False) == []


def nest_cpu_recordings():
    import torch

    found = []
    with gpuviz.record(cpu=False) as outer:
        for size in (100, 200):
            with gpuviz.record(cpu=True) as first, gpuviz.record(cpu=True) as second:
                kept = torch.empty(size, dtype=torch.uint8)
            found += [session.allocations()["size"].to_pylist() for session in (first, second)]
            del kept
    return found, outer.report()["devices"]


def test_recordings_choose_the_cpu_each_for_itself(cpu):
    assert cpu.call(nest_cpu_recordings) == [[[100], [100], [200], [200]], []]


def ask_the_driver():
    import torch

    with gpuviz.record() as session:
        kept = empty(100 * MIB)
        free, total = torch.cuda.mem_get_info()
    assert kept.is_cuda
    assert torch.cuda.get_device_name() != "Stand-in GPU" or standin.devices_touched() == [0]
    return session.report(), total - free, total, torch.cuda.get_device_name(), torch.__version__


@pytest.mark.whole_gpu
def test_driver_totals_and_versions(cuda):
    report, used, total, name, version = cuda.call(ask_the_driver)
    (device,) = report["devices"]
    assert (device["total"], device["used"]) == pytest.approx((total, used), abs=4 * MIB)
    assert (device["name"], device["limit"]) == (name, None)
    assert device["outside_torch"] == device["used"] - 100 * MIB
    assert name != "Stand-in GPU" or device["other_processes"] == 100 * MIB
    assert report["processes"][0]["versions"]["torch"] == version


def room_on_the_device():
    import psutil
    import torch

    from gpuviz.analysis.prediction.allocator import limits
    from gpuviz.session.run import Run

    torch.cuda.init()
    with gpuviz.record() as session:
        kept = empty(100 * MIB)
    return limits.of_run(Run.open(session.path).traces[0], 0).bytes - kept.nbytes, psutil.virtual_memory().available


def test_a_gpu_that_shares_the_hosts_memory_has_only_the_room_that_the_host_has(fake_gpus):
    room, available = fake_gpus.call(room_on_the_device, STANDIN_SHARES_HOST_MEMORY="1", STANDIN_MIB=str(1 << 24))
    assert room == pytest.approx(available, rel=0.5)  # Other processes come and go. The device claims 16 TiB.


def test_a_gpu_that_shares_the_hosts_memory_still_has_each_processs_share(fake_gpus):
    (device,) = fake_gpus.call(ask_the_driver, STANDIN_SHARES_HOST_MEMORY="1")[0]["devices"]
    assert (device["used"], device["other_processes"]) == (500 * MIB, 100 * MIB) and not fake_gpus.notices
