"""The host's figures against /proc's own, the cgroups' limits, and the errors that are recognised."""

import os
import time

import pytest

import gpuviz
from gpuviz.capture.host import pages
from gpuviz.capture.host.errors import host_errors
from gpuviz.capture.host.mappings import Mappings
from gpuviz.cgroups import Limits, kills_in
from gpuviz.session.tables.host_rows import HostFailure
from gpuviz.units import MIB


def with_eight_workers(largest_read_whole):
    import host_memory
    import torch  # noqa: F401 (sampling begins once it is imported)

    pages.LARGEST_READ_WHOLE = largest_read_whole
    memory = host_memory.touched(512 * MIB)
    pids = host_memory.fork_workers(memory, 48 * MIB)
    try:
        with gpuviz.record() as session:
            return host_memory.against_proc(session, pids), session.report()["host"], session.metrics()
    finally:
        host_memory.end(pids)


@pytest.mark.parametrize(
    "largest_read_whole", [pages.LARGEST_READ_WHOLE, pytest.param(0, marks=pytest.mark.slow)], ids=["counted", "probed"]
)
def test_figures_are_within_5_percent_of_procs_with_8_forked_workers(cpu, largest_read_whole):
    # A forked job would share its heap with the process that it came from.
    pairs, (entry,), metrics = cpu.call(with_eight_workers, largest_read_whole, torch_imported=False)
    for name, (ours, truth) in pairs.items():
        assert ours == pytest.approx(truth, rel=0.05), name
        assert entry[f"peak_{name}"] >= ours
    assert entry["limit"] == Limits().memory().total
    assert metrics["host_children"] == pytest.approx(pairs["children"][1], rel=0.05)


def share_a_tensor():
    import torch

    with gpuviz.record() as session:
        kept = torch.empty(32 * MIB, dtype=torch.uint8).share_memory_()
        time.sleep(0.2)
        return session.host().to_pylist()[-1], pages.shared_mappings()[kept.data_ptr()]


def test_shared_memory_and_its_size(cpu):
    (row, mapped), folder = cpu.call(share_a_tensor), os.statvfs("/dev/shm")
    assert row["shared"] >= mapped == 32 * MIB and row["shared_limit"] == folder.f_blocks * folder.f_frsize
    assert (row["children"], row["pinned"], row["total"]) == (0, 0, row["resident"])


def count_while_sharing_more():
    import torch

    def count():
        return mappings.bytes(pages.resident("self").address_space)

    mappings, kept = Mappings(), []
    counts = [count()]
    for size in (32, 32, 64):
        kept.append(torch.empty(size * MIB, dtype=torch.uint8).share_memory_())
        counts.append(count())
    spent = mappings.spent
    kept.append(torch.empty(64 * MIB, dtype=torch.uint8))
    return counts, count(), mappings.spent - spent


def test_mappings_are_counted_at_each_new_high_and_not_for_the_heap(cpu):
    assert cpu.call(count_while_sharing_more) == [[0, 32 * MIB, 64 * MIB, 128 * MIB], 128 * MIB, 0]


def limits_with(root, line, files):
    for name, text in {"proc/self/cgroup": line, **{f"sys/fs/cgroup/{k}": v for k, v in files.items()}}.items():
        (root / name).parent.mkdir(parents=True, exist_ok=True)
        (root / name).write_text(f"{text}\n")
    return Limits(root)


def test_a_v2_ancestor_with_less_free_memory_counts(tmp_path):
    own = {"job/task/memory.max": 64 * MIB, "job/task/memory.current": 8 * MIB}
    above = {"job/memory.max": 96 * MIB, "job/memory.current": 90 * MIB, "job/memory.stat": f"active_file {MIB}"}
    events = {"job/task/memory.events": "oom 7\noom_kill 2\noom_group_kill 0"}
    limits = limits_with(tmp_path, "0::/job/task", own | above | events)
    assert (limits.memory(), limits.kills()) == ((7 * MIB, 64 * MIB), 2)


def test_a_v1_container_sees_the_limit_of_a_hidden_ancestor(tmp_path):
    files = {
        "limit_in_bytes": 2**63 - 4096,
        "usage_in_bytes": 16 * MIB,
        "oom_control": "oom_kill_disable 1\noom_kill 3",
    }
    files["stat"] = f"hierarchical_memory_limit {48 * MIB}"
    limits = limits_with(tmp_path, "4:memory:/hidden/job", {f"memory/memory.{k}": v for k, v in files.items()})
    assert (limits.memory(), limits.kills()) == ((32 * MIB, 48 * MIB), 3)


def test_a_recording_can_name_only_the_kernels_counters(tmp_path):
    (file := tmp_path / "memory.events").write_text("oom_kill 5\n")
    assert kills_in(str(file)) is None and kills_in(f"/sys/fs/cgroup/../../..{file}") is None


@pytest.mark.parametrize(
    ("texts", "expected"),
    [
        (["DataLoader worker (pid 12) is killed by signal: Killed. "], (HostFailure.WORKER_KILLED, 12)),
        (["DataLoader worker (pid(s) 12, 13) exited unexpectedly"], (HostFailure.WORKER_KILLED, 12)),
        (["DataLoader worker (pid 12) is killed by signal: Bus error. It is possible"], (HostFailure.BUS_ERROR, 12)),
        (["Caught\nunable to write to file </torch_1>: No space left on device"], (HostFailure.SHARED_FULL, None)),
        (["DefaultCPUAllocator: can't allocate memory: you tried"], (HostFailure.ALLOCATION, None)),
        (["worker is killed by signal: Aborted", "DataLoader worker (pid(s) 1) exited unexpectedly"], None),
        (["No space left on device"], None),
    ],
)  # fmt: skip
def test_torchs_errors_are_recognised(texts, expected):
    error = None
    for text in texts:
        cause, error = error, RuntimeError(text)
        error.__cause__ = cause
    assert [note[1:] for note in host_errors(error)] == ([expected] if expected else [])
