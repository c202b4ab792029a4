"""Real gloo ranks: each cause is named, and goes away when its advice is followed."""

import pytest
from processes import ROOT

import gpuviz
from gpuviz.analysis.ranks.calls.matching import matched_calls
from gpuviz.views.panels.ranks.lane_choice import chosen_lanes, lane_labels

SOURCE = (ROOT / "tests/support/uneven_jobs.py").read_text().splitlines()


def record(job, advised):
    import uneven_jobs

    uneven_jobs.record(job, advised)


@pytest.fixture
def run(cpu, built_hooks):
    def run(job, advised=False):
        cpu.call(record, job, advised)
        return gpuviz.open(cpu.folder / f"run-{advised}")

    return run


def found(session, kind, cause=None):
    return [each for each in session.report()["findings"] if each["kind"] == kind and cause in (None, each["cause"])]


def test_ranks_that_get_more_tokens_in_turn(run):
    (hint,) = found(run("tokens_in_turn"), "slow_step")
    assert (hint["cause"], hint["ranks"]) == ("imbalance", []) and "in turn" in hint["message"]
    assert "24,000 elements (shape [3000, 8])" in hint["notes"][0] and "(shape [200, 8])" in hint["notes"][0]


@pytest.mark.slow
def test_a_rank_that_receives_more(run):
    (hint,) = found(session := run("busy_expert"), "slow_step", "imbalance")
    assert hint["ranks"] == [1] and "# dispatch" in SOURCE[hint["site"]["line"] - 1]
    assert "receives about 188 KiB" in hint["message"] and "12.5 KiB each" in hint["message"]
    assert "receives the most data" in found(session, "straggler")[0]["message"]


@pytest.mark.parametrize(
    ("job", "part", "advice"),
    [
        ("slow_forward", "forward", "although the inputs of rank 1 are no larger"),
        pytest.param("more_tokens", "forward", "rank 1 gets 15.0 times as many input", marks=pytest.mark.slow),
        pytest.param("slow_loader", "between", "longer for its DataLoader. Raise num_workers", marks=pytest.mark.slow),
        pytest.param(
            "slow_logging", "between", "outside the DataLoader, most often at uneven_jobs.py", marks=pytest.mark.slow
        ),
    ],
)
def test_advice_follows_the_part_of_the_step(run, job, part, advice):
    finding, *_ = found(session := run(job), "straggler")
    assert (finding["rank"], finding["part"]) == (1, part) and advice in finding["message"]
    assert ("num_workers" in finding["message"]) == (job == "slow_loader")
    assert [hint["ranks"] for hint in found(session, "slow_step", "imbalance")] == [[1]] * (job == "more_tokens")


@pytest.mark.slow
def test_a_rank_that_skips_a_sharded_module(run):
    (finding,) = found(run("skipped_tower"), "mismatch")
    assert (finding["ranks"], finding["cause"], finding["module"]) == ([1], "path", "vision")
    assert "# the tower" in SOURCE[finding["site"]["line"] - 1]
    assert not found(session := run("skipped_tower", advised=True), "mismatch") + found(session, "hang")


@pytest.mark.release
@pytest.mark.parametrize("job", ["tokens_in_turn", "more_tokens", "busy_expert", "slow_loader"])
def test_the_advice_works(run, job):
    assert not found(session := run(job, advised=True), "slow_step", "imbalance")
    assert all(finding["late_ns"] < 70e6 for finding in found(session, "straggler"))  # It was 140 ms or more.


def test_lanes_have_the_names_that_the_job_gave(run):
    matched = matched_calls(run("mesh_groups")._run)
    labels = lane_labels(matched, chosen_lanes(matched, [], [], 0, None)[0])
    assert sorted(labels) == [f"{rank} · {name}" for rank in (0, 1) for name in ("default", "dp", "embedding")]
    assert "mesh dimension dp (rank 1)" in [group.title for group in matched.groups]
