"""The bandwidths in the collectives table, as nccl-tests defines them."""

import pytest
from generated import MS, Rank

import gpuviz
from gpuviz.session.file.collectives import Flag

MB, GB = 10**6, 10**9


def record(folder, sizes, ranks=range(4), **more):
    """Rank 3 comes 50 ms late, and the transfer then takes 1 ms."""
    for rank in ranks:
        recording, (given, got) = Rank(folder, rank, {"0": range(4)}), sizes[min(rank, len(sizes) - 1)]
        recording.calls("0", 1, MS + 50 * MS * (rank == 3), 52 * MS, bytes=given * MB, output_bytes=got * MB, **more)
        recording.close(60 * MS)
    rows = gpuviz.open(folder).collectives().to_pylist()
    return {(row["algorithm_bandwidth"], row["bus_bandwidth"]) for row in rows}


@pytest.mark.parametrize(
    ("operation", "sizes", "factor"),
    [
        ("all_reduce", [(8, 8)], 1.5),
        ("all_gather", [(2, 8)], 0.75),
        ("reduce_scatter", [(8, 2)], 0.75),
        ("all_to_all", [(8, 8)], 0.75),
        ("gather", [(2, 8), (2, 0)], 0.75),
        ("scatter", [(2, 2)], 0.75),
        ("broadcast", [(8, 8)], 1),
        ("reduce", [(8, 8)], 1),
    ],
)
def test_each_operation(tmp_path, operation, sizes, factor):
    assert record(tmp_path, sizes, operation=operation) == {(8 * GB, 8 * GB * factor)}


@pytest.mark.parametrize(
    "more", [{"operation": "barrier"}, {"ranks": range(3)}, {"error": 6}, {"flags": Flag.ESTIMATED}, {"ended_at": 0}]
)
def test_unknown_is_null(tmp_path, more):
    assert record(tmp_path, [(8, 8)], **more) == {(None, None)}


def test_messages_and_coalesced_calls(tmp_path):
    for rank, operation in enumerate(["send", "recv"]):
        recording = Rank(tmp_path, rank, {"0": range(2)})
        recording.calls("0", 1, [MS] * 2, [3 * MS] * 2, bytes=[2 * MB, 6 * MB])
        recording.calls("0", 1, (10 + 20 * rank) * MS, 31 * MS, operation, bytes=5 * MB, peer=1 - rank)
        recording.close(60 * MS)
    assert gpuviz.open(tmp_path).collectives()["bus_bandwidth"].to_pylist() == [4 * GB, 4 * GB, 5 * GB] * 2
