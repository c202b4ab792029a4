"""Real gloo ranks under torchrun or forked."""

import contextlib
import os
import pathlib
import time

import numpy as np
import pytest
from launcher import Torchrun
from processes import ROOT, wait_until

import gpuviz
from gpuviz.analysis.ranks.calls.matching import matched_calls
from gpuviz.analysis.ranks.grids import lateness_grid

JOBS = ROOT / "tests/support/gloo_jobs.py"
SOURCE = JOBS.read_text().splitlines()


@pytest.fixture
def torchrun(cpu, built_hooks):
    return Torchrun(cpu, JOBS)


def fork_ranks(size, job):
    """This is much quicker than torchrun, since torch has been imported already."""
    import gloo_jobs
    import torch

    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    arguments = pathlib.Path("store").absolute(), size, job
    with gpuviz.record("run"), contextlib.suppress(torch.multiprocessing.ProcessRaisedException):
        torch.multiprocessing.start_processes(gloo_jobs.forked_rank, arguments, size, start_method="fork")


@pytest.fixture
def forked(cpu, built_hooks):
    def run(size, job):
        cpu.call(fork_ranks, size, job)
        return gpuviz.open(cpu.folder / "run")

    return run


def code_at(site):
    return SOURCE[site["line"] - 1].strip()


def problems(report):
    return [finding for finding in report["findings"] if finding["severity"] == "problem"]


def of_kind(session, kind, **options):
    return [finding for finding in session.report(**options)["findings"] if finding["kind"] == kind]


@pytest.mark.slow
def test_a_healthy_job_has_no_problem(torchrun):
    session = torchrun.run_as_a_command(2, "healthy")
    report, rows = session.report(), session.collectives().to_pylist()
    assert not problems(report) and torchrun.log.replace("gpuviz: buil", "").count("gpuviz:") == 1
    assert report["collectives"]["count"] == len(rows) and [p["rank"] for p in report["processes"]] == [0, 1]
    gradients = [row for row in rows if row["operation"] == "all_reduce" and row["rank"] == 1]
    assert [(row["bytes"], row["dtype"], row["group_size"]) for row in gradients] == [(65 * 64 * 4, "float32", 2)] * 12
    assert all(row["issued_at"] <= row["started_at"] <= row["ended_at"] and not row["estimated"] for row in gradients)
    assert "backward()" in code_at(gradients[-1])
    third = gradients[2]
    assert session.collectives(rank=1, start=third["issued_at"], end=third["ended_at"]).to_pylist() == [third]


def test_every_kind_of_call_is_seen(torchrun):
    session = torchrun.run(2, "every_operation")
    rows = session.collectives(rank=0).to_pylist()
    assert [(row["operation"], row["bytes"], row["peer"]) for row in rows[:10]] == [
        *[("broadcast", 24, 1), ("all_reduce", 12, None), ("all_gather", 24, None), ("all_to_all", 24, None)],
        *[("send", 24, 1), ("recv", 24, 1), ("all_reduce", 48, None), ("barrier", 0, None)],
        *[("all_reduce", 24, None), ("all_gather", 12, None)],
    ]
    assert {"all_gather", "reduce_scatter"} == {row["operation"] for row in rows[10:]}
    assert all(row["ended_at"] and row["file"].endswith("jobs.py") for row in rows)
    assert not of_kind(session, "mismatch") + of_kind(session, "hang") and torchrun.log.count("gpuviz: Peak of") == 1


@pytest.mark.parametrize(
    ("job", "ranks", "blamed", "cause", "part"),
    [
        ("slow_with_checkpoints", 2, 1, "own_code", "between"),
        ("slow_in_backward", 2, 1, "own_code", "backward"),
        pytest.param("garbage", 2, 1, "gc", "between", marks=pytest.mark.release),
        ("slow_behind_a_group", 3, 2, "own_code", None),
    ],
)
def test_stragglers(forked, job, ranks, blamed, cause, part):
    finding = (session := forked(ranks, job)).report()["findings"][0]
    assert [finding[key] for key in ("kind", "rank", "cause", "part")] == ["straggler", blamed, cause, part]
    assert finding["site"]["file"].endswith("jobs.py") and finding["times"] >= 8
    # On a busy machine another rank can really be a little late, but it is never charged for the planted delay.
    usually_late = np.median(lateness_grid(matched_calls(session._run)).late, axis=1)
    assert all(usually_late[rank] < finding["late_ns"] / 2 for rank in finding["ranks"] if rank != blamed)


def test_a_step_that_is_mostly_communication(forked):
    session = forked(2, "mostly_communication")
    assert [(each["kind"], each["cause"]) for each in of_kind(session, "slow_step")] in (
        [("slow_step", "communication")],
        [] if of_kind(session, "straggler") else None,  # On a busy machine, one rank may really be late.
    )
    for step in session.steps(rank=0).to_pylist()[1:]:
        calls = session.collectives(rank=0, start=step["started_at"], end=step["ended_at"]).to_pylist()
        lengths = [
            min(each["ended_at"], step["ended_at"]) - max(each["started_at"], step["started_at"]) for each in calls
        ]
        assert max(lengths) <= step["communication"] <= sum(length for length in lengths if length > 0)
        assert step["waiting"] <= step["communication"] >= step["exposed"]
    assert session.report()["typical_step"]["exposed"] > 0.8 * session.report()["typical_step"]["communication"]


@pytest.mark.release
def test_a_rank_that_holds_the_gil_is_alive_and_absent(torchrun):
    os.mkfifo(pipe := torchrun.python.folder / "pipe")
    with torchrun.running(3, "hold_the_gil") as follower:
        (finding,) = wait_until(lambda: of_kind(follower, "hang"), 150)
        assert (finding["ranks"], finding["cause"], finding["waiting"]) == ([2], "gil", [0, 1])
        assert "has not reached the collective" in finding["message"] and "the last sighting" in code_at(
            finding["site"]
        )
        wait_until(lambda: "gpuviz: hang" in pipe.with_name("log").read_text(), 60)
        pipe.write_text("go")
    (line,) = [line for line in pipe.with_name("log").read_text().splitlines() if line.startswith("gpuviz: hang")]
    assert "Rank 2 is running but has not reached the collective" in line
    assert [(f["kind"], f["ranks"]) for f in follower.report()["findings"]] == [("stall", [2])]


@pytest.mark.release
def test_a_wait_that_ends_becomes_a_stall(torchrun):
    with torchrun.running(2, "wait_for_a_file") as follower:
        (finding,) = wait_until(lambda: of_kind(follower, "hang", hang_after=3), 150)
        assert (finding["ranks"], finding["cause"]) == ([0], "alive")
        assert "saving a checkpoint" in code_at(finding["site"])
        time.sleep(0.5)
        (torchrun.python.folder / "go").touch()
    assert [(f["kind"], f["ranks"]) for f in follower.report(hang_after=3)["findings"]] == [("stall", [0])]


@pytest.mark.slow
def test_a_killed_rank_keeps_its_history_and_the_restart_stands_beside_it(torchrun):
    report = torchrun.run(2, "die", restarts=1).report()
    assert not problems(report) and [(p["attempt"], p["steps"]) for p in report["processes"]] == [(1, 12)] * 2
    (earlier,) = report["earlier_attempts"]
    assert earlier["failed"] and [(f["ranks"], f["cause"]) for f in earlier["findings"]] in ([([1], "dead")], [])
    killed = gpuviz.open(next(file for file in earlier["files"] if "rank1" in file))
    assert killed.report()["processes"][0]["steps"] == 5 and len(killed.allocations()) > 20
    assert killed.collectives()["operation"].to_pylist().count("all_reduce") == 5


def test_mismatches(torchrun):
    with torchrun.running(2, "disagree") as follower:
        wait_until(lambda: len(of_kind(follower, "mismatch")) == 4, 150)
        (torchrun.python.folder / "go").touch()
    found = {finding["cause"]: finding for finding in of_kind(follower, "mismatch")}
    expected = {"size": 3, "dtype": 2, "operation": 2, "path": 5}
    assert {cause: finding["sequence"] for cause, finding in found.items()} == expected
    assert all(f"({cause})" in finding["message"] for cause, finding in found.items())
    assert [found[cause]["ranks"] for cause in expected] == [[1], [1], [0, 1], [1]]
    assert code_at(found["path"]["site"]) == "log(5.0)"


def test_a_rank_that_raised_is_not_called_dead(forked):
    (finding,) = of_kind(forked(2, "give_up"), "hang")
    assert (finding["ranks"], finding["cause"]) == ([1], "raised")
    assert "ValueError: bad sample" in finding["message"] and "raise ValueError" in code_at(finding["site"])


@pytest.mark.release
def test_a_rank_is_last_seen_where_it_was_when_the_others_timed_out(forked):
    (finding,) = of_kind(forked(2, "sleep_through_a_timeout"), "hang")
    assert finding["ranks"] == [1] and "the long sleep" in code_at(finding["site"])
