"""Collectives in other tools' files."""

import json
import pickle

import pytest

import gpuviz
from gpuviz.analysis.findings import between_ranks
from gpuviz.analysis.ranks import lanes, marks
from gpuviz.analysis.ranks.calls.matching import matched_calls

HOST = {"ph": "X", "pid": 1, "tid": 1}


def kernel(time=130, **facts):
    name = "ncclKernel_SendRecv_RING_SIMPLE_Sum_int8_t"
    return {"ph": "X", "pid": 0, "tid": 20, "cat": "kernel", "name": name, "ts": time, "dur": 400, "args": facts}


def profiled(folder, events, rank=0, groups=(), **more):
    information = {"backend": "nccl", "rank": rank, "pg_config": list(groups)}
    (folder / "trace.json").write_text(json.dumps({"distributedInfo": information, "traceEvents": events, **more}))
    return gpuviz.open(folder / "trace.json")


@pytest.mark.parametrize(
    ("name", "inputs", "expected"),
    [
        ("nccl:all_to_all", {}, ("all_to_all", None, None)),
        ("nccl:all_to_all", {"Input Dims": [[4, 8]], "Input type": ["float"]}, ("all_to_all", 128, None)),
        ("nccl:coalesced", {}, ("send_recv", None, None)),
    ],
)
def test_an_old_trace_names_the_operation_only_above_the_launch(tmp_path, name, inputs, expected):
    events = [
        {**HOST, "cat": "user_annotation", "name": name, "ts": 100, "dur": 50, "args": inputs},
        {**HOST, "cat": "cuda_runtime", "name": "cudaLaunchKernel", "ts": 110, "dur": 10, "args": {"correlation": 9}},
        kernel(correlation=9),
    ]
    (row,) = profiled(tmp_path, events).collectives().to_pylist()
    assert (row["operation"], row["bytes"], row["output_bytes"]) == expected


def test_kinetos_peers_are_global_ranks(tmp_path):
    group = {"Process Group Name": "5", "Process Group Ranks": "[1, 3, 5, 7]"}
    events = [
        kernel(2000, **group, **{"Collective name": "send", "Dst Rank": 3}),
        kernel(3000, **group, **{"Collective name": "recv", "Src Rank": 7}),
    ]
    session = profiled(tmp_path, events, rank=1)
    assert session.collectives()["peer"].to_pylist() == [3, 7]
    assert gpuviz.open(session.export(tmp_path / "again.json")).collectives()["peer"].to_pylist() == [3, 7]


def test_the_first_exports_gave_a_peers_place_in_its_group(tmp_path):
    facts = {"Process Group Name": "5", "Process Group Ranks": "[1, 3, 5, 7]", "Dst Rank": 3}
    event = kernel(**facts) | {"pid": 2, "cat": "collective", "name": "send"}
    assert profiled(tmp_path, [event], gpuviz=1).collectives()["peer"].to_pylist() == [7]


@pytest.mark.parametrize(
    ("ranks", "size", "members"),
    [
        ("[0, 1, 2, ...]", 64, range(64)),
        ("[0, 8, 16, ..., 504]", 64, range(0, 512, 8)),
        ("[0, 8, 16, ..., 504]", None, range(0, 512, 8)),
        ("[0, 1, 2, ..., 95]", 64, [0]),  # It has a gap somewhere, so only the rank that used it is known.
        ("[0, 1, 4, ...]", 64, [0]),
    ],
)
@pytest.mark.parametrize("listed_first", [False, True])
def test_a_list_of_ranks_that_kineto_cut(tmp_path, ranks, size, members, listed_first):
    events = [kernel(**{"Process Group Name": "5", "Process Group Ranks": ranks, "Group size": size})]
    groups = [{"pg_name": "5", "pg_size": size, "ranks": ranks}] * listed_first
    (group,) = profiled(tmp_path, events, groups=groups).report()["collectives"]["groups"]
    assert group["members"] == list(members)


def test_the_screen_and_the_finding_agree_on_dumps_with_no_start_times(tmp_path):
    """Rank 1's dump is empty, and rank 2 is stuck in an earlier call. Ranks 0 and 3 wait for them."""
    for rank, pending in enumerate([[8, 9], [], [7, 8], [8, 9]]):
        entries = [
            {"process_group": ("1", "undefined"), "collective_seq_id": sequence, "profiling_name": "nccl:all_reduce"}
            | {"record_id": sequence, "time_created_ns": 10**18 + sequence, "state": "scheduled"}
            for sequence in pending
        ]
        status = {"0": {"last_enqueued_collective": 7, "last_completed_collective": 7}}
        groups = {"1": {"ranks": "[0, 1, 2, 3]", "desc": "undefined"}}
        dump = {"version": "2.9", "pg_config": groups, "pg_status": status, "entries": entries}
        (tmp_path / f"rank{rank}").write_bytes(pickle.dumps(dump))
    session = gpuviz.open(tmp_path)
    run, (finding,) = gpuviz.api.run_of(session), session.report()["findings"]
    (group,) = (matched := matched_calls(run)).groups
    assert finding["ranks"] == sorted(lanes.absent_ranks(group, finding["sequence"])) == [1, 2]
    assert "group 1 (ranks 0-3)" in finding["message"] and group.description is None
    assert run.end - run.start < 10**9
    assert {rank for rank, _ in lanes.every_lane(matched)} == {0, 1, 2, 3}
    assert {mark.rank for mark in marks.hang_marks(matched, between_ranks(run)) if mark.is_guilty} == {1, 2}
