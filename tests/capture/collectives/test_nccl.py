import json

import pytest
from launcher import Torchrun
from processes import ROOT

pytestmark = pytest.mark.gpu
JOBS = ROOT / "tests/support/nccl_jobs.py"


@pytest.fixture
def ranks(gpu, built_hooks):
    return Torchrun(gpu, JOBS)


@pytest.mark.parametrize("kind", ["ddp", "ddp-hook", "fsdp"])
def test_as_many_collectives_as_the_profiler_sees(ranks, kind):
    assert ranks.run_unwatched(2, "as_many_as_the_profiler_sees", kind) == 0, ranks.log


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_a_steps_parts_and_exposed_time_are_the_profilers(ranks, kind):
    assert ranks.run_unwatched(2, "parts_as_the_profiler_sees", kind) == 0, ranks.log


@pytest.mark.parametrize("kind", ["ddp", "fsdp"])
def test_the_same_allocations_and_losses(ranks, kind):
    for watched in ("on", "off"):
        assert ranks.run_unwatched(2, "write_history", kind, watched) == 0, ranks.log
    for rank in range(2):
        on, off = (json.loads((ranks.python.folder / f"{name}-{rank}.json").read_text()) for name in ("on", "off"))
        assert on == off and len(on[1]) > 100


@pytest.mark.parametrize("nonblocking", ["0", "1"])
def test_messages_coalescing_and_graph_capture(ranks, nonblocking):
    ranks.python.environment["TORCH_NCCL_USE_COMM_NONBLOCKING"] = nonblocking
    assert ranks.run_unwatched(2, "odd_calls") == 0, ranks.log


def test_a_hang_is_logged_and_an_abort_hangs_nobody(ranks):
    session = ranks.run(2, "hang_then_abort")
    assert ranks.log.count("gpuviz: hang: Rank 1 is running but has not reached the collective") == 1, ranks.log
    last = session.collectives(rank=0).to_pylist()[-1]
    assert last["error"] and last["ended_at"] - last["started_at"] > 10**10


def test_a_straggler(ranks):
    (finding,) = ranks.run(2, "straggle").report()["findings"]
    assert (finding["kind"], finding["ranks"]) == ("straggler", [1])
