"""Uneven work is told from noise, and from delays that the work does not explain."""

import numpy as np
import pytest
from generated import MS, START, Rank

import gpuviz
from gpuviz.analysis.report.gate import Gate
from gpuviz.session.tables.step_rows import Call, Step


def hints(folder):
    return [finding for finding in gpuviz.open(folder).report()["findings"] if finding["cause"] == "imbalance"]


def train(folder, tokens, lengths, host_ahead=0):
    """Both have a row for each rank and a column for each step. Lengths are in milliseconds."""
    lengths = (lengths * MS).astype(np.int64)
    ends = 1000 * MS + np.cumsum(lengths.max(axis=0) + MS)
    begins = ends - lengths.max(axis=0) - MS
    for rank, own in enumerate(lengths):
        recording, host = Rank(folder, rank, {"0": range(len(lengths))}), START + ends - host_ahead * MS
        recording.calls("0", 1, begins + own, ends, issued_at=host - MS)
        for end, count in zip(host.tolist(), tokens[rank].tolist(), strict=True):
            recording.writer.notes([Call(end - 2 * MS, 1, None, count, 1, 0, 1), Step(end, end - 9)])
        recording.close(int(ends[-1]) + MS)
    return hints(folder)


@pytest.mark.parametrize("ranks", [2, 8])
@pytest.mark.parametrize("host_ahead", [0, 400])
def test_ranks_wait_for_the_largest_input(tmp_path, ranks, host_ahead):
    random = np.random.default_rng(ranks)
    tokens = random.integers(500, 4000, (ranks, 60))
    lengths = 20 + tokens / 20 + random.uniform(0, 10, tokens.shape)
    lost = (lengths.max(axis=0) - lengths)[:, 1:].mean(axis=0).sum() * MS
    lengths[0, 30] += 5000  # A checkpoint.
    (hint,) = train(tmp_path, tokens, lengths, host_ahead)
    assert hint["ranks"] == [] and hint["cost_ns"] == pytest.approx(lost, rel=0.15)
    assert "found slow_step" in Gate(["slow_step"], None).objections(gpuviz.api.run_of(gpuviz.open(tmp_path)), 8)


def test_delays_that_the_inputs_do_not_explain(tmp_path):
    for seed in range(30):
        random = np.random.default_rng(seed)
        shape = random.choice([2, 3, 8]), random.choice([7, 12, 50])
        assert not train(tmp_path / str(seed), random.integers(500, 4000, shape), random.uniform(20, 200, shape))
    # A slow rank that happens to have slightly larger inputs, and uneven inputs that cost next to nothing.
    assert not train(tmp_path / "slow", np.array([[1000], [1020]]).repeat(30, 1), np.array([[50], [200]]).repeat(30, 1))
    tokens = np.random.default_rng(0).integers(500, 4000, (4, 30))
    assert not train(tmp_path / "cheap", tokens, 200 + tokens / 200)


@pytest.mark.parametrize(("most", "transfer", "expected"), [(8, 80, [[2]]), (8, 1, []), (1.3, 80, [])])
def test_a_rank_that_receives_far_more_makes_the_exchange_slow(tmp_path, most, transfer, expected):
    starts = (1 + np.arange(20)) * 100 * MS
    for rank in range(4):
        recording, size = Rank(tmp_path, rank, {"0": range(4)}), int((most if rank == 2 else 1) * 2**20)
        recording.calls("0", 1, starts, starts + transfer * MS, "all_to_all", output_bytes=size)
        recording.close(2200 * MS)
    assert [hint["ranks"] for hint in hints(tmp_path)] == expected
