"""gpuviz's NCCL profiler plugin, driven by the stand-in's NCCL through both versions of the interface."""

import ctypes
import json
import os
import subprocess
import sys

import pytest
import standin
from launcher import WATCHED, Torchrun
from processes import ROOT, wait_until

import gpuviz
from gpuviz.capture.collectives.library import PLUGIN_NAME
from gpuviz.capture.collectives.site_plugin import VARIABLE, site_plugin
from gpuviz.units import MILLISECOND as MS

COLLECTIVE_MS = 6
KERNEL_NS = (COLLECTIVE_MS - 1) * MS  # The stand-in's kernels start 1 ms after the events around them.


@pytest.fixture(params=["5", "4"])
def interface(request, monkeypatch, built_hooks):
    monkeypatch.setenv("STANDIN_NCCL_INTERFACE", request.param)
    return int(request.param)


def settled(session):
    """The rows of the calls that ran, once all have ended."""
    import torch

    def rows():
        found = [row for row in session.collectives().to_pylist() if not row["captured"]]
        return all(row["ended_at"] for row in found) and found

    torch.cuda.synchronize()
    return wait_until(rows)


def call_in_every_way():
    import torch
    import torch.distributed as dist
    from nccl_plugin import Direct, captured

    with gpuviz.record("a.gpuviz", nccl=True) as session:
        standin.join_nccl_group(COLLECTIVE_MS)
        x, whole = torch.empty(256, device="cuda"), torch.empty(512, device="cuda")
        dist.all_reduce(x)
        direct = Direct()

        def work():
            dist.all_reduce(x)
            direct.all_gather(whole, x)
            direct.exchange(x, x, 1)

        work()
        graph = captured(work)
        graph.replay(), graph.replay()
        return settled(session)


def test_each_call_has_one_row(fake_gpus, interface):
    rows = fake_gpus.call(call_in_every_way)
    own, direct = ([row for row in rows if (row["source"] == "nccl") == is_direct] for is_direct in (False, True))
    assert [(row["source"], row["sequence"]) for row in own] == [("call", 1), ("call", 2), ("replay", 3), ("replay", 4)]
    assert [(row["operation"], row["sequence"], row["peer"], row["output_bytes"]) for row in direct] == [
        each for n in (1, 2, 3) for each in [("all_gather", n, None, 2048), ("send", n, 1, 1024), ("recv", n, 1, 1024)]
    ]
    assert {(row["group"], row["group_size"], row["dtype"], row["device"], row["bytes"]) for row in direct} == {
        ("nccl:00000000c0de0002", 2, "float32", "cuda:0", 1024)
    }
    assert direct[0]["file"].endswith("nccl_plugin.py") and "call_in_every_way" in direct[0]["stack"]
    # On a loaded machine the stand-in's thread reports some kernels too late, and those keep their events' times.
    timed = [row for row in rows if row["ended_at"] - row["started_at"] == KERNEL_NS and not row["estimated"]]
    assert {row["source"] for row in timed} >= {"nccl"} and not [row for row in timed if interface == 4 and row in own]
    assert all(row["issued_at"] <= row["started_at"] <= row["ended_at"] for row in rows)


def replay_with_good_times_and_then_stale_ones():
    import torch
    import torch.distributed as dist
    from nccl_plugin import captured

    with gpuviz.record("a.gpuviz", nccl=True) as session:
        standin.join_nccl_group(COLLECTIVE_MS)
        dist.all_reduce(x := torch.empty(256, device="cuda"))
        graph = captured(lambda: (standin.launch(20), dist.all_reduce(x), dist.all_reduce(x)))
        good = wait_until(lambda: (graph.replay(), rows := settled(session)[-2:]) and not rows[1]["estimated"] and rows)
        ctypes.CDLL(None).standin_set_stale_kernel_times(25_000)
        graph.replay()
        return good, settled(session)[-2:]


def test_a_replays_calls_get_their_kernels_times_unless_nccl_has_lost_count(fake_gpus, built_hooks):
    good, stale = fake_gpus.call(replay_with_good_times_and_then_stale_ones)
    assert [row["ended_at"] - row["started_at"] for row in good] == [KERNEL_NS] * 2
    assert good[0]["started_at"] >= good[0]["issued_at"] + 20 * MS and good[0]["ended_at"] < good[1]["started_at"]
    assert all(row["estimated"] and row["ended_at"] - row["started_at"] > 30 * MS for row in stale)


def stop_fork_and_record_again():
    import torch
    from nccl_plugin import Direct, captured

    x, mask = torch.empty(256, device="cuda"), ctypes.CDLL(None).standin_nccl_mask
    with gpuviz.record("a.gpuviz", nccl=True):
        standin.join_nccl_group(COLLECTIVE_MS)
        direct = Direct()
        graph = captured(lambda: direct.all_reduce(x))
        assert mask() and os.environ[VARIABLE] == PLUGIN_NAME
        for _ in range(20):  # NCCL's thread is still reporting on these after the stop.
            direct.all_reduce(x)
        if not (child := os.fork()):
            direct.destroy()
            os._exit(int(VARIABLE in os.environ))
        assert os.waitpid(child, 0)[1] == 0
    assert not mask() and VARIABLE not in os.environ
    graph.replay(), direct.all_reduce(x), torch.cuda.synchronize()
    with gpuviz.record("b.gpuviz", nccl=True) as session:
        direct.all_reduce(x)
        rows = settled(session)
        for _ in range(50):  # And on these at exit.
            direct.all_reduce(x)
    return [(row["source"], row["group_size"]) for row in rows]


def test_nccl_goes_on_after_a_stop_a_fork_and_at_exit(fake_gpus, interface):
    assert fake_gpus.call(stop_fork_and_record_again) == [["nccl", 2]]
    assert not fake_gpus.notices


def start_after(first):
    import torch
    import torch.distributed as dist
    from nccl_plugin import Direct

    standin.join_nccl_group(1)
    x = torch.empty(256, device="cuda")
    {"torch": lambda: dist.all_reduce(x), "direct": Direct, "nothing": lambda: None}[first]()
    before = os.environ.get(VARIABLE)
    with gpuviz.record("a.gpuviz", nccl=True) as session:
        assert before is None or os.environ[VARIABLE] == before
        dist.all_reduce(x), Direct().all_reduce(x)
        sources = [row["source"] for row in settled(session)]
    assert os.environ.get(VARIABLE) == before
    return sources, [each["message"] for each in session.report()["collectives"]["unseen"]]


@pytest.mark.parametrize(
    ("first", "environment", "words"),
    [
        ("torch", {}, "had already created a communicator"),
        ("direct", {}, "had already created a communicator"),
        ("nothing", {VARIABLE: "libsite.so"}, "another profiler plugin is set"),
        ("nothing", {"GPUVIZ_OFF": "nccl_plugin"}, "GPUVIZ_OFF leaves out nccl_plugin"),
    ],
)
def test_it_says_why_it_is_not_loaded(fake_gpus, built_hooks, monkeypatch, first, environment, words):
    for name, value in environment.items():
        monkeypatch.setenv(name, value)
    sources, (message,) = fake_gpus.call(start_after, first)
    assert sources == ["call"] and words in message and fake_gpus.stderr.count(words) == 1


@pytest.mark.usefixtures("old_nccl_backend")  # The new one creates its communicator at once.
def test_a_group_that_has_made_no_call_yet_is_no_obstacle(fake_gpus, built_hooks):
    assert fake_gpus.call(start_after, "nothing") == [["call", "nccl"], []]


def inherit_the_setting_on_a_host_with_a_plugin():
    with gpuviz.record("a.gpuviz", nccl=True):
        return os.environ.get(VARIABLE)


def test_a_parents_setting_gives_way_to_the_hosts_own_plugin(fake_gpus, monkeypatch):
    (conf := fake_gpus.folder / "nccl.conf").write_text(f"{VARIABLE}=inspector\n")
    monkeypatch.setenv("NCCL_CONF_FILE", str(conf))
    monkeypatch.setenv(VARIABLE, PLUGIN_NAME)
    assert fake_gpus.call(inherit_the_setting_on_a_host_with_a_plugin) is None and "inspector" in fake_gpus.stderr


def watch_with_hooks():
    import torch
    from nccl_plugin import Direct

    from gpuviz import hooks

    calls, groups = [], []
    with (
        gpuviz.record("a.gpuviz", nccl=True) as session,
        hooks.register_collective_end_hook(calls.append),
        hooks.register_process_group_hook(groups.append),
    ):
        standin.join_nccl_group(1)
        (direct := Direct()).all_reduce(torch.empty(256, device="cuda"))
        settled(session), direct.destroy(), session.report()
        wait_until(lambda: calls and groups)
    return [(call.source, call.group_size) for call in calls], [group.group for group in groups]


def test_hooks_get_direct_calls_but_take_no_communicator_for_a_process_group(fake_gpus, built_hooks):
    assert fake_gpus.call(watch_with_hooks) == [[["nccl", 2]], ["0"]] and not fake_gpus.notices


def record_with_no_gpu():
    with gpuviz.record("a.gpuviz", nccl=True) as session:
        assert VARIABLE not in os.environ
    return session.report()["collectives"]["unseen"]


def test_with_no_gpu_it_only_says_so(cpu):
    assert cpu.call(record_with_no_gpu) == [] and "has no GPU" in cpu.stderr


def test_a_sites_plugin_is_found_wherever_nccl_would_look(tmp_path, monkeypatch):
    for name in (VARIABLE, "NCCL_NET_PLUGIN"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setenv("NCCL_CONF_FILE", str(conf := tmp_path / "nccl.conf"))
    monkeypatch.setenv("LD_LIBRARY_PATH", str(tmp_path))
    conf.write_bytes(f"# {VARIABLE}=old\nNCCL_NET_PLUGIN=fast\n\xff\n".encode("latin1"))
    (network := tmp_path / "libnccl-net-fast.so").write_bytes(b"\0ncclNetPlugin_v10\0")
    monkeypatch.setenv(VARIABLE, PLUGIN_NAME)  # A recording parent leaves this.
    assert site_plugin(is_rocm=False) is None
    network.write_bytes(b"\0ncclNetPlugin_v10\0ncclProfiler_v4\0")
    assert str(network) in site_plugin(is_rocm=False)
    (tmp_path / "libnccl-profiler.so").touch()
    assert "libnccl-profiler.so by default" in site_plugin(is_rocm=False)
    (tmp_path / "librccl-profiler.so").touch()
    assert "librccl-profiler.so by default" in site_plugin(is_rocm=True)
    conf.write_text(f"{VARIABLE}=inspector\n")
    assert site_plugin(is_rocm=False) == f"{conf} sets {VARIABLE} to inspector"
    monkeypatch.setenv(VARIABLE, "none")
    assert site_plugin(is_rocm=False) == f"the environment sets {VARIABLE} to none"


def test_a_child_that_does_not_record_cannot_load_the_plugin(built_hooks):
    loading = subprocess.run(
        [sys.executable, "-c", f"import ctypes; ctypes.CDLL({PLUGIN_NAME!r})"], capture_output=True
    )
    assert b"No such file" in loading.stderr


@pytest.mark.slow
@pytest.mark.parametrize(("kind", "options"), [("replayed", ()), ("direct", ("--nccl",))])
def test_a_hang_between_two_ranks(fake_gpus, built_hooks, kind, options):
    ranks = Torchrun(fake_gpus, ROOT / "tests/support/nccl_graph_jobs.py")
    with ranks.running(2, "hang_after_a_late_start", kind, prefix=(*WATCHED, *options)):
        pass
    assert ranks.status == 0, ranks.log
    (finding,) = json.loads((fake_gpus.folder / "findings.json").read_text())
    assert (finding["kind"], finding["cause"], finding["ranks"]) == ("hang", "alive", [1]), finding["message"]
