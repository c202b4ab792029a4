"""Collectives in CUDA graphs, and those of symmetric memory, through PyTorch's real NCCL backend on the stand-in."""

import pytest
import standin

import gpuviz
from gpuviz.units import MILLISECOND as MS

COLLECTIVE_MS, COMPUTE_MS = 5, 20


def graphed_step():
    import torch
    import torch.distributed as dist

    x, whole = torch.empty(256, device="cuda"), torch.empty(512, device="cuda")
    dist.all_reduce(x)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        standin.launch(COMPUTE_MS)
        dist.all_reduce(x)
        dist.all_gather_into_tensor(whole, x)
    return graph, x


def replay_twice():
    import torch
    import torch.distributed as dist

    with gpuviz.record("a.gpuviz"):
        standin.join_nccl_group(COLLECTIVE_MS)
        graph, x = graphed_step()
        with torch.cuda.graph(no_collective := torch.cuda.CUDAGraph()):
            standin.launch(1)
        graph.replay(), no_collective.replay(), dist.all_reduce(x), graph.replay()
        torch.cuda.synchronize()
    graph.replay()
    return "replay" in vars(torch.cuda.CUDAGraph) and not hasattr(torch.cuda.CUDAGraph.replay, "__wrapped__")


def test_each_replay_has_rows_in_the_order_in_which_calls_run(fake_gpus, built_hooks):
    assert fake_gpus.call(replay_twice), "the wrapper was left in place"
    session = gpuviz.open(fake_gpus.folder / "a.gpuviz")
    rows = session.collectives().to_pylist()
    assert [(row["source"], row["operation"], row["sequence"]) for row in rows] == [
        ("call", "all_reduce", 1),
        ("call", "all_reduce", None),
        ("call", "all_gather", None),
        ("replay", "all_reduce", 2),
        ("replay", "all_gather", 3),
        ("call", "all_reduce", 4),
        ("replay", "all_reduce", 5),
        ("replay", "all_gather", 6),
    ]
    for captured, replayed in zip(rows[1:3], rows[6:], strict=True):
        assert all(captured[key] == replayed[key] for key in ("bytes", "output_bytes", "dtype", "group", "line"))
        assert captured["captured"] and not replayed["captured"] and replayed["estimated"]
        assert replayed["ended_at"] - replayed["started_at"] >= (COMPUTE_MS + 2 * COLLECTIVE_MS - 1) * MS
        assert replayed["bus_bandwidth"] is None
    assert session.report()["collectives"]["unseen"] == []


@pytest.mark.parametrize("name", ["graph_replays", "graph_capture"])
def test_a_report_says_that_replays_were_switched_off(fake_gpus, built_hooks, monkeypatch, name):
    monkeypatch.setenv("GPUVIZ_OFF", name)
    fake_gpus.call(replay_twice)
    session = gpuviz.open(fake_gpus.folder / "a.gpuviz")
    assert set(session.collectives()["source"].to_pylist()) == {"call"}
    (unseen,) = session.report()["collectives"]["unseen"]
    assert unseen["kind"] == "graphs" and name in unseen["message"]


def replay_an_older_graph():
    standin.join_nccl_group(1)
    graph, _ = graphed_step()
    with gpuviz.record("a.gpuviz") as session:
        graph.replay()
    return session.report()["collectives"]


def test_a_graph_that_is_older_than_the_recording_is_said_to_be_unseen(fake_gpus, built_hooks):
    found = fake_gpus.call(replay_an_older_graph)
    assert found["count"] == 0 and "before the recording began" in found["unseen"][0]["message"]


def capture_again():
    import torch
    import torch.distributed as dist

    with gpuviz.record("a.gpuviz") as session:
        standin.join_nccl_group(1)
        graph, x = graphed_step()
        graph.reset()
        with pytest.raises(RuntimeError):
            graph.replay()
        with torch.cuda.graph(graph):
            dist.broadcast(x, 0)
        graph.replay()
        del graph
        torch.cuda.synchronize()
    return [(row["operation"], row["error"]) for row in session.collectives().to_pylist() if row["source"] == "replay"]


def test_a_replay_that_raises_has_no_rows_and_a_new_capture_replaces_the_old(fake_gpus, built_hooks):
    assert fake_gpus.call(capture_again) == [["broadcast", None]]


def train_in_a_graph():
    import torch

    with gpuviz.record("a.gpuviz") as session:
        standin.join_nccl_group(COLLECTIVE_MS)
        graph, _ = graphed_step()
        for _ in range(4):
            graph.replay()
            torch.cuda.synchronize()
            gpuviz.step()
    return session.steps().to_pylist()[-1]


def test_a_graphs_compute_does_not_count_as_communication(fake_gpus, built_hooks):
    step = fake_gpus.call(train_in_a_graph)
    assert step["communication"] is None and step["exposed"] is None


def use_symmetric_memory():
    """Its kernels need a real GPU, so the operators get others here. The dispatcher and the schemas are torch's own."""
    import warnings

    import torch
    import torch.distributed as dist

    with gpuviz.record("a.gpuviz") as session:
        standin.join_nccl_group(1)
        import torch.distributed._symmetric_memory  # It defines the fused operators only now.

        ops, kernels = torch.ops.symm_mem, torch.library.Library("symm_mem", "IMPL")
        with warnings.catch_warnings(action="ignore"):
            kernels.impl("one_shot_all_reduce", lambda x, *_: (standin.launch(COMPUTE_MS), x.clone())[1], "CUDA")
            kernels.impl("multimem_all_gather_out", lambda x, _, out: out, "CUDA")
            kernels = torch.library.Library("symm_mem", "IMPL"), kernels
            torch.library._impls.discard("symm_mem/fused_all_gather_matmul/CUDA")
            kernels[0].impl("fused_all_gather_matmul", lambda a, *_, **__: (dist.all_reduce(a), (a, []))[1], "CUDA")
        x, name = torch.empty(256, device="cuda"), dist.group.WORLD.group_name
        dist.all_reduce(x)
        ops.one_shot_all_reduce(x, "sum", name)
        ops.multimem_all_gather_out(x, name, torch.empty(512, device="cuda"))
        ops.fused_all_gather_matmul(x, [x], 0, name)
        ops.one_shot_all_reduce(x.to("meta"), "sum", name)
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            ops.one_shot_all_reduce(x, "sum", name)
        graph.replay()
        torch.cuda.synchronize()
    return [row for row in session.collectives().to_pylist() if not row["captured"]]


def test_symmetric_memory_is_seen_at_the_dispatcher(fake_gpus, built_hooks):
    rows = fake_gpus.call(use_symmetric_memory)
    assert [(row["sequence"], row["operation"], row["output_bytes"], row["estimated"]) for row in rows] == [
        (1, "all_reduce", 1024, False),
        (2, "all_reduce", 1024, False),
        (3, "all_gather", 2048, False),
        (4, "all_gather", 2048, True),
        (5, "all_reduce", 1024, True),
    ]
    assert {(row["group"], row["bytes"]) for row in rows} == {("0", 1024)} and rows[-1]["source"] == "replay"
    assert rows[1]["ended_at"] - rows[1]["started_at"] >= (COMPUTE_MS - 1) * MS


def test_symmetric_memory_has_a_switch(fake_gpus, built_hooks, monkeypatch):
    monkeypatch.setenv("GPUVIZ_OFF", "symm_mem_kernels")
    rows = fake_gpus.call(use_symmetric_memory)
    assert [row["operation"] for row in rows] == ["all_reduce"] * 2  # The second is inside the fused operator.
