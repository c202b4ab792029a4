"""Hangs in CUDA graphs and in direct NCCL calls: on recordings from a real GPU, and on generated ones."""

import numpy as np
import pytest
from generated import MS, Rank
from processes import ROOT

import gpuviz
from gpuviz.session.file.collectives import Flag
from gpuviz.session.tables.communicators import CommunicatorRow
from gpuviz.session.tables.group_rows import LabelRow

DATA, REPLAYED, LONG = ROOT / "tests/data/nccl", int(Flag.REPLAY | Flag.ESTIMATED), 20_000 * MS


def problems(path, **options):
    return [each for each in gpuviz.open(path).report(**options)["findings"] if each["severity"] == "problem"]


@pytest.mark.parametrize(("name", "sequence", "source"), [("graph-hang", 19, "replay"), ("direct-hang", 7, "nccl")])
def test_a_real_hang(name, sequence, source):
    (hang,) = problems(DATA / f"{name}.gpuviz", hang_after=1)
    assert (hang["kind"], hang["cause"], hang["ranks"], hang["sequence"]) == ("hang", "alive", [1], sequence)
    assert gpuviz.open(DATA / f"{name}.gpuviz").collectives(rank=0)["source"].to_pylist()[-1] == source


def test_a_real_job_with_every_kind_of_call():
    session = gpuviz.open(DATA / "every-kind.gpuviz")
    assert not problems(DATA / "every-kind.gpuviz")
    assert [group["members"] for group in session.report()["collectives"]["groups"]] == [[0, 1]] * 2
    direct = [row for row in session.collectives(rank=1).to_pylist() if row["source"] == "nccl" and not row["captured"]]
    assert len(direct) == 21 and {(row["group_size"], row["peer"]) for row in direct} == {(2, None), (2, 0)}
    assert all((row["bus_bandwidth"] is None) == row["estimated"] for row in direct)


def test_a_real_job_with_symmetric_memory():
    rows = gpuviz.open(DATA / "symmetric.gpuviz").collectives(rank=1).to_pylist()
    ran = [(row["source"], row["sequence"], bool(row["bus_bandwidth"])) for row in rows if not row["captured"]]
    assert ran == [("call", 1, True), ("replay", 2, False), ("replay", 3, False)]
    assert not problems(DATA / "symmetric.gpuviz")


def replay(rank, count, *, ended, group="0", first=1, **more):
    rank.calls(group, first, np.full(count, 10 * MS), np.full(count, ended), flags=REPLAYED, **more)


def test_a_graph_with_a_call_too_few_hangs_the_others_in_their_last(tmp_path):
    for number in range(3):
        rank = Rank(tmp_path, number, {"0": range(3)})
        replay(rank, 29, ended=20 * MS) if number == 2 else replay(rank, 30, ended=0)
        rank.break_off(LONG)
    (hang,) = problems(tmp_path)
    assert (hang["ranks"], hang["sequence"], hang["inside"]) == ([2], 30, [0, 1])


def test_a_mismatch_inside_a_graph_is_the_cause_of_its_hang(tmp_path):
    for number in range(3):
        rank = Rank(tmp_path, number, {"0": range(3)})
        replay(rank, 30, ended=0, bytes=np.where((np.arange(30) == 20) & (number == 1), 64, 128))
        rank.break_off(LONG)
    found = {each["kind"]: (each["cause"], each["ranks"], each["sequence"]) for each in problems(tmp_path)}
    assert found == {"mismatch": ("size", [1], 21), "hang": ("mismatch", [1], 21)}


def test_a_rank_that_is_held_up_in_its_graph_by_another_group_is_not_blamed(tmp_path):
    """Rank 1 calls with rank 0, then with rank 2, which is absent, and then with rank 0 again."""
    groups = {"a": [0, 1], "b": [1, 2]}
    zero, one, two = (Rank(tmp_path, number, groups) for number in range(3))
    replay(zero, 2, ended=0, group="a")
    replay(one, 3, ended=0, group=["a", "b", "a"], first=np.array([1, 1, 2]))
    for rank in (zero, one, two):
        rank.break_off(LONG)
    (hang,) = problems(tmp_path)
    assert (hang["ranks"], hang["group"], hang["waiting"]) == ([2], "b", [0, 1])


def test_with_every_rank_in_the_same_graph_nobody_is_blamed(tmp_path):
    for number in range(2):
        replay(rank := Rank(tmp_path, number, {"0": range(2)}), 30, ended=0)
        rank.break_off(LONG)
    (hang,) = problems(tmp_path)
    assert (hang["cause"], hang["ranks"]) == ("transfer", [])


def test_a_send_that_was_answered_is_not_where_a_graph_hangs(tmp_path):
    zero, one, two = (Rank(tmp_path, number, {"0": range(3)}) for number in range(3))
    replay(zero, 2, ended=0, first=np.array([1, 1]), operation=["send", "recv"], peer=[1, 2])
    one.calls("0", 1, 10 * MS, 11 * MS, "recv", peer=0)
    for rank in (zero, one, two):
        rank.break_off(LONG)
    (hang,) = problems(tmp_path)
    assert (hang["ranks"], hang["operation"]) == ([2], "recv")


def direct_sender(folder, number, name, size, position):
    rank = Rank(folder, number, {}, world_size=4)
    rank.writer.notes([CommunicatorRow(name, size, position, ""), LabelRow(99, name)])
    rank._labels[name] = 99
    rank.calls(name, 1, 10 * MS, 11 * MS, "send", peer=0)
    rank.close(20 * MS)


def test_communicators_are_matched_by_hash_and_ordered_by_position(tmp_path):
    for number, name, position in [(0, "nccl:a", 1), (2, "nccl:a", 0), (3, "nccl:b", 1)]:
        direct_sender(tmp_path, number, name, 2, position)
    session = gpuviz.open(tmp_path)
    groups = {group["group"]: group["members"] for group in session.report()["collectives"]["groups"]}
    assert groups == {"nccl:a": [2, 0], "nccl:b": [3]}
    # Rank 3's peer has no recording, so its rank in the job is unknown.
    rows = session.collectives().to_pylist()
    assert [(row["rank"], row["peer"], row["group_size"]) for row in rows] == [(0, 2, 2), (2, 2, 2), (3, None, 2)]
