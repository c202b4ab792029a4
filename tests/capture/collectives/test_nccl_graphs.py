"""CUDA graphs, direct calls and symmetric memory on two real NCCL ranks."""

import json
import sys

import pytest
from launcher import WATCHED, Torchrun
from processes import ROOT

import gpuviz

pytestmark = pytest.mark.gpu
MOST_LENGTH_ERROR_US = 50


@pytest.fixture
def ranks(gpu, built_hooks):
    return Torchrun(gpu, ROOT / "tests/support/nccl_graph_jobs.py")


def recorded(ranks, *job, plugin):
    with ranks.running(2, *job, prefix=(), around=(*WATCHED, *["--nccl"] * plugin, "--", sys.executable)):
        pass
    assert ranks.status == 0, ranks.log
    return gpuviz.open(ranks.folder)


def test_the_plugin_counts_and_times_calls_as_the_profiler_does(ranks):
    assert ranks.run_unwatched(2, "as_the_profiler_sees") == 0, ranks.log
    for rank in range(2):
        found = json.loads((ranks.python.folder / f"profiled-{rank}.json").read_text())
        assert [each["sources"] for each in found.values()] == [["call"], ["replay"], ["nccl"], ["nccl"]]
        for each in found.values():
            assert each["gpuviz"] == each["profiler"] == 40, found
            assert each["median length error"] < MOST_LENGTH_ERROR_US, found


@pytest.mark.parametrize(
    ("kind", "plugin"),
    [("replayed", False), ("direct", True), ("direct, replayed", True)],
    ids=["graph", "direct", "both"],
)
def test_a_hang_is_named(ranks, kind, plugin):
    recorded(ranks, "hang", kind, plugin=plugin)
    (finding,) = json.loads((ranks.python.folder / "findings.json").read_text())
    assert (finding["kind"], finding["cause"], finding["ranks"]) == ("hang", "alive", [1])


@pytest.mark.parametrize("plugin", [False, True])
def test_eager_calls_and_replays_in_turn(ranks, plugin):
    session = recorded(ranks, "every_kind", plugin=plugin)
    for rank in range(2):
        rows = [row for row in session.collectives(rank=rank).to_pylist() if not row["captured"]]
        sources = [row["source"] for row in rows]
        assert [sources.count(name) for name in ("call", "replay", "nccl")] == [16, 12, 21 * plugin]
        assert all(row["issued_at"] <= row["started_at"] <= row["ended_at"] and row["sequence"] for row in rows)
        assert {row["peer"] for row in rows if row["operation"] in ("send", "recv")} == {1 - rank}
    assert not [finding for finding in session.report()["findings"] if finding["kind"] in ("hang", "mismatch")]


def test_the_graphs_of_torch_compile(ranks):
    rows = recorded(ranks, "compiled", plugin=False).collectives(rank=0).to_pylist()
    ran = [(row["source"], row["sequence"]) for row in rows if not row["captured"]]
    assert ran == [("call", 1), *(("replay", sequence) for sequence in range(2, 7))]


def test_symmetric_memory(ranks):
    rows = recorded(ranks, "symmetric", plugin=False).collectives(rank=0).to_pylist()
    ran = [(row["source"], row["bytes"]) for row in rows if row["operation"] == "all_reduce" and not row["captured"]]
    assert ran == [("call", 4096), ("replay", 4096), ("replay", 4096)]
