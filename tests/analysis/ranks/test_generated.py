"""Verdicts on runs that are too large, too slow or too unlucky to stage."""

import sys

import numpy as np
import pytest
from generated import MS, START, Rank, data_parallel, hung

import gpuviz
from gpuviz.analysis.ranks import lanes
from gpuviz.analysis.ranks.calls.matching import matched_calls
from gpuviz.formats.read import progress
from gpuviz.session.file import writer
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.group_rows import DestroyedRow

S = 1000 * MS


def verdicts(folder, **options):
    return [(f["kind"], f["ranks"], f["cause"]) for f in gpuviz.open(folder).report(**options)["findings"]]


@pytest.mark.parametrize("late", [{}, {11: 40 * MS}, {2: 40 * MS, 17: 40 * MS}])
@pytest.mark.parametrize("skew", [0, 60 * MS, -3600 * S])
def test_clocks_that_differ_blame_nobody(tmp_path, late, skew):
    data_parallel(tmp_path, 24, 200, late, skew)
    assert sorted(verdicts(tmp_path)) == [("straggler", list(late), "own_code")] * bool(late)
    ends = gpuviz.open(tmp_path).collectives()["ended_at"].to_numpy().reshape(24, 200)
    assert np.ptp(ends, axis=0).max() < MS // 10


def stage(folder, groups, script, notes=None, finished=(), per_host=8):
    """`script` gives each rank's last calls, after one that all have finished, and when its file ends."""
    for rank, (calls, end) in script.items():
        recording = Rank(folder, rank, {"all": range(len(script)), **groups}, host=f"node{rank // per_host}")
        recording.calls("all", 1, MS, 2 * MS)
        for group, first, started, ended, more in calls:
            recording.calls(group, first, started, ended, **more)
        recording.writer.notes((notes or {}).get(rank, []))
        (recording.close if rank in finished else recording.break_off)(end)


def only_finding(folder):
    (finding,) = gpuviz.open(folder).report()["findings"]
    return finding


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
    "a transfer stops, and holds up another group": (
        {"a": [0, 1], "b": [1, 2]},
        [[waiting("a")], [waiting("a")], [waiting("b")]],
        [("hang", [], "transfer")],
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


def test_ranks_in_a_barrier_are_not_put_in_another_ranks_broadcast(tmp_path):
    broadcasts = [waiting("all", sequence, operation="broadcast") for sequence in (2, 3)]
    barrier = [waiting("all", 2, operation="barrier")]
    stage(tmp_path, {}, {0: (broadcasts, 12 * S), 1: (barrier, 12 * S), 2: (barrier, 12 * S)})
    mismatch, hang = gpuviz.open(tmp_path).report()["findings"]
    assert (mismatch["ranks"], hang["ranks"], hang["operation"]) == ([0], [0], "barrier") and "GPU" not in hang[
        "message"
    ]
    assert [note.partition(" of ")[0] for note in hang["notes"][:2]] == [
        "Ranks 1 and 2: in barrier #2",
        "Rank 0: in broadcast #2",
    ]


LOST = ("all", 2, S, 2 * S, {"error": 7})
LEFT = DestroyedRow("all", START + 2 * S - MS)
ENDINGS = {
    "raised, and exited": (info_rows(succeeded=False, error="ValueError: x"), 2 * S - MS, "raised"),
    "left, and raised later": ([LEFT, *info_rows(succeeded=False, error="ValueError: x")], 9 * S, "raised"),
    "left, and was killed": ([LEFT], None, "left"),
    "was killed as it cleaned up": ([LEFT, *info_rows(raised=(START + S, "ValueError: x"))], None, "raised"),
    "had recovered, and was killed": (info_rows(raised=(START, "ValueError: x")), None, "dead"),
}


@pytest.mark.parametrize(("notes", "end", "cause"), ENDINGS.values(), ids=ENDINGS)
def test_the_rank_that_went_first_is_blamed_for_a_lost_connection(tmp_path, notes, end, cause):
    """Rank 2 comes to the call after it has failed. Rank 3 is slower still, and the launcher kills it."""
    script = {0: ([LOST], 3 * S), 1: ([], end or 2 * S), 2: ([("all", 2, 2 * S + MS, 2 * S + MS, LOST[-1])], 3 * S)}
    stage(tmp_path, {}, script | {3: ([], 2 * S + 600 * MS)}, {1: notes}, finished=[1] if end else [])
    finding = only_finding(tmp_path)
    assert (finding["ranks"], finding["cause"]) == ([1], cause)
    assert ("ValueError: x" in finding["message"]) == (cause == "raised")


def test_a_rank_with_a_batch_too_many_is_blamed_and_not_those_that_finished(tmp_path):
    notes = dict.fromkeys([1, 2], info_rows(succeeded=True))
    stage(tmp_path, {}, {0: ([LOST], 3 * S), 1: ([], S), 2: ([], S)}, notes, finished=[1, 2])
    assert verdicts(tmp_path) == [("hang", [0], "extra_call")]


@pytest.mark.parametrize(
    ("notes", "line"),
    [
        (info_rows(where=(START + 30 * S, [("/train.py", 21, "f")]), where_since=START + S), 21),
        (info_rows(stays=[(START + S, START + 20 * S, [("/train.py", 21, "f")])]), 21),
        (info_rows(where=(START + 30 * S, [("/train.py", 40, "f")]), where_since=START + 10 * S), 7),
    ],
)
def test_last_seen_is_from_before_the_timeout(tmp_path, notes, line):
    stage(tmp_path, {}, {0: ([("all", 2, S, 9 * S, {"error": 6})], 30 * S), 1: ([], 30 * S)}, {1: notes})
    finding = only_finding(tmp_path)
    assert finding["site"]["line"] == line and ("after its previous" in finding["message"]) == (line == 7)


@pytest.mark.parametrize(("guilty_end", "expected"), [(12 * S, [2]), (6 * S, [2]), (S, [])])
def test_a_rank_whose_file_is_held_back_is_not_called_absent(tmp_path, monkeypatch, guilty_end, expected):
    stage(tmp_path, {}, {0: ([waiting("all", 2)], 12 * S), 1: ([], S), 2: ([], guilty_end)}, per_host=1)
    monkeypatch.setattr("time.time_ns", lambda: START + 13 * S)
    finding = only_finding(tmp_path)
    assert finding["ranks"] == expected and "too early to tell" in finding["message"]
    matched = matched_calls(gpuviz.api.run_of(gpuviz.open(tmp_path)))
    assert lanes.absent_ranks(matched.groups[0], 2) == set(expected or [1, 2])


def test_a_file_that_lacks_calls_which_others_finished_is_behind_however_old(tmp_path):
    met = ("all", 2, 5 * S, 5 * S + MS, {})
    stage(tmp_path, {}, {0: ([met, ("all", 3, 6 * S, 0, {})], 20 * S), 1: ([], S), 2: ([met], 20 * S)})
    assert verdicts(tmp_path) == [("hang", [2], "alive")]


def test_a_launcher_is_not_a_rank(tmp_path):
    data_parallel(tmp_path, 3, 10, {})
    Rank(tmp_path, None, {}, host="node0").close(S)
    assert gpuviz.api.report_text(gpuviz.open(tmp_path)).splitlines()[0].endswith(", 3 ranks")


def test_a_long_analysis_shows_progress(tmp_path, monkeypatch, capsys):
    hung(tmp_path, 24, steps=3, stuck=13)
    session = gpuviz.open(tmp_path)
    monkeypatch.setattr(progress, "QUIET_S", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)  # Another test may have imported it.
    (finding,) = session.report()["findings"]
    assert (finding["ranks"], finding["hosts"]) == ([13], ["node1"]) and "collectives" in capsys.readouterr().err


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
