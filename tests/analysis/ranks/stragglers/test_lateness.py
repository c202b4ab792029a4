"""Stragglers, what they cost, and the figures that the screen shows beside them."""

import numpy as np
import pytest
from generated import MS, START, Rank, data_parallel

import gpuviz
from gpuviz.analysis.ranks import grids
from gpuviz.analysis.ranks.calls.matching import matched_calls
from gpuviz.analysis.selection import main_device
from gpuviz.core import EVENT, Action
from gpuviz.session.file.collectives import Flag
from gpuviz.session.tables.rows import OwnerRow
from gpuviz.session.tables.step_rows import Pause, Step

S = 1000 * MS


def train(folder, delays, lines=None, pauses=False):
    """`delays` has a row for each rank and a column for each step, in milliseconds. A barrier comes first."""
    delays = (np.pad(delays, [(0, 0), (1, 0)]) * MS).astype(np.int64)
    ends = np.cumsum(delays.max(axis=0) + 52 * MS)
    for rank, own in enumerate(delays):
        recording, starts = Rank(folder, rank, {"0": range(len(delays))}), ends - delays.max(axis=0) - 2 * MS + own
        owners = [recording.line(line) for line in lines[rank]] if lines else 1
        recording.calls("0", 1, starts, ends, owner=owners)
        collections = zip((START + starts[own > 0]).tolist(), own[own > 0].tolist(), strict=True)
        recording.writer.notes([Pause(end, end - length) for end, length in collections if pauses])
        recording.close(int(ends[-1]))
    session = gpuviz.open(folder)
    return session.report()["findings"], grids.lateness_grid(matched_calls(gpuviz.api.run_of(session)))


def steady(*late):
    return np.array(late, float)[:, None].repeat(40, axis=1)


@pytest.mark.parametrize("others", [0, 1])
@pytest.mark.parametrize("saving", [1500, 90_000])
def test_checkpoints_hide_no_straggler_and_wash_out_no_map(tmp_path, saving, others):
    delays = steady(0, 100, *[0] * others)
    delays[0, [19, 39]] = saving
    (finding, *stalls), grid = train(tmp_path, delays)
    assert finding["ranks"] == [1] and 3.8 * S <= finding["cost_ns"] <= 4 * S
    assert [(stall["ranks"], stall["times"]) for stall in stalls] == [([0], 2)] * (saving > 8000)
    assert grid.late[1].sum() == finding["cost_ns"] and grids.colour_limit(grid.late) == 100 * MS


@pytest.mark.parametrize("late", [(0, 200, 200), (0, 150, 200), (0, 30, 200, 200, 200), (0, *[200] * 15)])
def test_most_ranks_are_slow(tmp_path, late):
    (finding,), grid = train(tmp_path, steady(*late))
    assert (finding["ranks"], finding["cost_ns"], finding["times"]) == (list(range(1, len(late))), 8 * S, 40)
    assert "Rank 0 lost 8 s" in finding["message"] and grid.late.sum(axis=1).tolist() == [40 * MS * n for n in late]


def test_two_slow_hosts_are_one_finding_with_one_cost(tmp_path):
    data_parallel(tmp_path, 64, 100, dict.fromkeys(range(16, 32), 40 * MS))
    (finding,) = gpuviz.open(tmp_path).report()["findings"]
    assert finding["ranks"] == list(range(16, 32)) and finding["cost_ns"] == pytest.approx(9 * 40 * MS, rel=0.05)
    assert finding["hosts"] == ["node2", "node3"] and "all the ranks on hosts node2 and node3" in finding["message"]


def test_two_findings_never_share_a_wait(tmp_path):
    delays = steady(0, 100, 0)
    delays[0, 9::10] = 1500
    findings, grid = train(tmp_path, delays)
    assert [(f["ranks"], f["cost_ns"]) for f in findings] == [([0], grid.late[0].sum()), ([1], grid.late[1].sum())]
    assert sum(finding["cost_ns"] for finding in findings) == delays.max(axis=0).sum() * MS


@pytest.mark.parametrize("ranks", [2, 3, 16])
def test_noise_blames_nobody_and_hides_nobody(tmp_path, ranks):
    for seed in range(4):
        random = np.random.default_rng(seed)
        delays = random.exponential(25, (ranks, 100)) if seed % 2 else random.uniform(0, 80, (ranks, 100))
        assert train(tmp_path / f"healthy {seed}", delays)[0] == []
    delays[1] += 120
    assert [finding["ranks"] for finding in train(tmp_path / "slow", delays)[0]] == [[1]]


def test_ranks_that_collect_garbage_in_turn_are_one_finding(tmp_path):
    (finding,), _ = train(tmp_path, np.tile(np.eye(4) * 100, 5), pauses=True)
    assert (finding["ranks"], finding["cause"], finding["cost_ns"]) == ([0, 1, 2, 3], "gc", 2 * S)


@pytest.mark.parametrize(
    "lines",
    [
        [[10, 12] * 20, [11, 12] * 20, [11, 12] * 20],
        [[10, 11] * 20, [11, 10] * 20],
        [[10, 11, 11, 12] * 10, [11, 10, 11, 12] * 10, [11, 11, 10, 12] * 10],
        [[12, 11, 12, 10] * 10, [12, 11, 12, 11] * 10],
    ],
    ids=["a root has its own line", "two take turns", "three take turns", "now and then"],
)
def test_ranks_may_make_one_call_from_different_lines(tmp_path, lines):
    assert train(tmp_path, np.zeros((len(lines), 39)), lines)[0] == []


@pytest.mark.parametrize("line", [12, 99])
def test_one_call_from_another_line_does_not_explain_a_later_hang(tmp_path, line):
    """Rank 0 once makes a call from another line, and stays in step. Later it waits for rank 1."""
    for rank, count in enumerate([60, 59]):
        recording, lines, times = Rank(tmp_path, rank, {"0": range(2)}), ([11] * 14 + [12]) * 4, np.arange(1, count + 1)
        lines[17] = 11 if rank else line
        recording.calls("0", 1, times * MS, times * MS * (times < 60), owner=[*map(recording.line, lines[:count])])
        recording.break_off(12 * S)
    (finding,) = gpuviz.open(tmp_path).report()["findings"]
    assert (finding["ranks"], finding["cause"]) == ([1], "alive")


def test_an_extra_call_is_found_before_it_hangs_the_job(tmp_path):
    usual = [10, 11, 12] * 14
    lines = [usual[:40], [*usual[:7], 99, *usual[7:39]], usual[:40]]
    (finding,), _ = train(tmp_path, np.zeros((3, 39)), lines)
    assert (finding["cause"], finding["ranks"], finding["sequence"], finding["site"]["line"]) == ("path", [1], 8, 99)


def test_a_delay_counts_once_though_it_shows_in_a_broadcast_and_in_every_bucket(tmp_path):
    """Rank 1 loads its data 100 ms late. Rank 0 is the root, and it stops only for the last bucket."""
    steps = np.arange(10)[:, None] * S
    for rank in range(2):
        recording, starts = Rank(tmp_path, rank, {"0": range(2)}), steps + (np.arange(1, 5) * 200 + rank * 100) * MS
        ends = np.maximum(starts, steps + np.array([0, 500, 700, 900]) * MS) + MS
        recording.writer.notes([OwnerRow(2, 1, 0, 2), *(Step(START + n * S, START + n * S - MS) for n in range(1, 11))])
        operations, owners = ["broadcast", *["all_reduce"] * 3] * 10, [1, 2, 2, 2] * 10
        recording.calls("0", 1, starts.ravel(), ends.ravel(), operations, owner=owners, flags=Flag.ASYNC)
        recording.close(10 * S)
    (finding,) = gpuviz.open(tmp_path).report()["findings"]
    assert (finding["ranks"], finding["times"], finding["late_ns"], finding["cost_ns"]) == ([1], 10, 100 * MS, S)


def test_a_rank_is_shown_by_its_fullest_gpu(tmp_path):
    recording, events = Rank(tmp_path, 0, {}), np.zeros(3, EVENT)
    events["time"], events["address"], events["action"], events["device"] = START + MS, 512, Action.ALLOC, [-1, 0, 3]
    events["requested"] = events["size"] = [1 << 34, 1 << 20, 3 << 30]
    for device in events["device"].tolist():
        recording.writer.checkpoint(device, events[:0], START)
    recording.writer.events(events)
    recording.close(S)
    assert main_device(gpuviz.api.run_of(gpuviz.open(tmp_path)).traces[0]) == 3
