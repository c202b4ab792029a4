"""Verdicts on runs that are too large, too slow or too unlucky to stage."""

import numpy as np
import pytest
from generated import MS, Rank, data_parallel

import gpuviz
from gpuviz.session import writer

S = 1000 * MS


def verdicts(folder, **options):
    return [(f["kind"], f["ranks"], f["cause"]) for f in gpuviz.open(folder).report(**options)["findings"]]


@pytest.mark.parametrize("late", [{}, {11: 40 * MS}, {2: 40 * MS, 17: 40 * MS}])
@pytest.mark.parametrize("skew", [0, 60 * MS, -3600 * S])
def test_clocks_that_differ_blame_nobody(tmp_path, late, skew):
    data_parallel(tmp_path, 24, 200, late, skew)
    assert sorted(verdicts(tmp_path)) == [("straggler", [rank], "own_code") for rank in late]
    ends = gpuviz.open(tmp_path).collectives()["ended_at"].to_numpy().reshape(24, 200)
    assert np.ptp(ends, axis=0).max() < MS // 10


def stage(folder, groups, script):
    """`script` gives each rank's last calls, after one that all have finished, and when its file ends."""
    for rank, (calls, end) in script.items():
        recording = Rank(folder, rank, {"all": range(len(script)), **groups})
        recording.calls("all", 1, MS, 2 * MS)
        for group, first, started, ended, more in calls:
            recording.calls(group, first, started, ended, **more)
        recording.writer.checkpoint(0, np.zeros(0, gpuviz.core.EVENT), 1_700_000_000 * S + end)
        recording.writer.abandon()


def waiting(group, sequence=1, **more):
    return group, sequence, S, 0, more


HANGS = {
    "waits are followed through a pipeline": (
        {"a": [0, 1], "b": [1, 2], "c": [2, 3]},
        [[waiting("a")], [waiting("b", operation="recv", peer=1)], [waiting("c")], []],
        [("hang", [3], "alive")],
    ),
    "a rank goes into the wrong group": (
        {"pair": [0, 3]},
        [[waiting("all", 2)]] * 3 + [[waiting("pair")]],
        [("hang", [3], "deadlock")],
    ),
    "two ranks both receive": (
        {},
        [[waiting("all", operation="recv", peer=1)], [waiting("all", operation="recv", peer=0)]],
        [("hang", [0, 1], "deadlock")],
    ),
    "everyone is there": ({}, [[waiting("all", 2)]] * 2, [("hang", [], "transfer")]),
    "a GPU stops inside a collective": (
        {},
        [[waiting("all", 2)], [("all", 2, S, S + MS, {}), ("all", 3, 2 * S, 0, {})]],
        [("hang", [0], "device")],
    ),
    "sizes differ": (
        {},
        [[waiting("all", 2)], [waiting("all", 2, bytes=4)], [waiting("all", 2)]],
        [("mismatch", [1], "size"), ("hang", [1], "mismatch")],
    ),
    "the absent rank comes after the timeout": (
        {},
        [[("all", 2, S, 6 * S, {"error": 6})], [("all", 2, 9 * S, 9 * S + MS, {"error": 6})]],
        [("hang", [1], "alive")],
    ),
}


@pytest.mark.parametrize(("groups", "calls", "expected"), HANGS.values(), ids=HANGS)
def test_the_root_of_a_hang(tmp_path, groups, calls, expected):
    stage(tmp_path, groups, {rank: (own, 12 * S) for rank, own in enumerate(calls)})
    assert verdicts(tmp_path) == expected


def test_a_wait_is_a_hang_only_after_a_while(tmp_path):
    stage(tmp_path, {}, {0: ([waiting("all", 2)], 5 * S), 1: ([], 5 * S)})
    assert verdicts(tmp_path) == [] and verdicts(tmp_path, hang_after=3) == [("hang", [1], "alive")]
    with pytest.raises(gpuviz.GpuvizError, match="positive"):
        verdicts(tmp_path, hang_after=0)


def test_a_file_that_is_behind_is_not_a_hang(tmp_path):
    later = [("all", sequence, sequence * S, sequence * S + MS, {}) for sequence in range(2, 30)]
    stage(tmp_path, {}, {0: ([("all", 2, 2 * S, 0, {})], 2 * S + 1), 1: (later, 30 * S)})
    assert verdicts(tmp_path) == []


@pytest.mark.parametrize(("age", "cause"), [(15 * S, "silent"), (600 * S, "dead")])
def test_a_quiet_rank_is_dead_only_once_its_file_cannot_be_on_the_way(tmp_path, monkeypatch, age, cause):
    stage(tmp_path, {}, {0: ([waiting("all", 2)], 12 * S), 1: ([], S)})
    monkeypatch.setattr("time.time_ns", lambda: 1_700_000_000 * S + age)
    assert verdicts(tmp_path) == [("hang", [1], cause)]


def test_calls_are_whole_across_chunks(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_RECORDS", 5)
    recording, follower = Rank(tmp_path, 0, {"0": [0]}), gpuviz.open(tmp_path, follow=True)
    recording.calls("0", 1, MS, 0)
    for number in range(2, 40):
        recording.calls("0", number, number * MS, number * MS + 5)
        recording.writer.end_chunk_if_full(0)
        assert follower.report()["collectives"]["count"] == number
    recording.close(50 * MS)
    for session in (follower, gpuviz.open(tmp_path)):
        assert session.collectives()["sequence"].to_pylist() == list(range(1, 40))
        middle = 1_700_000_000 * S + 20 * MS
        assert session.collectives(start=middle, end=middle + MS)["sequence"].to_pylist() == [1, 20, 21]
