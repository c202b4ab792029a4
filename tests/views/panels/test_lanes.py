"""The Collectives tab: who is red, what lanes are called, and how steps are numbered."""

import numpy as np
import pytest
from generated import MS, START, Rank, data_parallel, hung
from processes import wait_until
from screen import frame_of

import gpuviz
from gpuviz.analysis.ranks import lanes, marks
from gpuviz.analysis.ranks.calls.group_names import short_names
from gpuviz.core import EVENT, Action
from gpuviz.session.file.collectives import Flag
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.rows import Thinned
from gpuviz.session.tables.step_rows import Pause, Step
from gpuviz.views.screen import Screen


def drawn(folder, pane=0):
    screen = Screen(gpuviz.open(folder)._run, ["collectives"])
    screen.focus.set(panes={"collectives": pane})
    screen.draw()
    return screen


def data(screen, name):
    return screen.root.select_one({"name": name}).data


def test_only_the_guilty_rank_is_red_and_the_others_point_to_it(tmp_path):
    hung(tmp_path, 16, steps=3, stuck=13)
    screen = drawn(tmp_path)
    labels, found = screen.root.select_one({"name": "lanes-plot"}).yaxis[0].formatter.args["labels"], {}
    for top, kind, text in zip(*map(data(screen, "lane-marks").get, ("top", "kind", "text")), strict=True):
        found.setdefault((kind, text), []).append(int(labels[round(top)].split()[0]))
    assert found.pop((marks.GUILTY_ABSENT, "absent from all_reduce")) == [13, 13]
    assert sorted(found.pop((marks.WAITING, "all_reduce 16 MiB · waits for rank 13"))) == [8, 9, 10, 11, 12, 14, 15]
    assert sorted(found.pop((marks.WAITING, "all_reduce 16 MiB · waits for ranks 8-15"))) == list(range(8))
    assert list(found) == [(marks.HELD_UP_ABSENT, "held up by rank 13")]
    assert screen.root.select_one({"name": "show-all-calls"}).visible


def test_short_names_stay_apart():
    names = ["EXPERT_MODEL_PARALLEL_GROUP", "EXPERT_DATA_PARALLEL_GROUP", "TENSOR_MODEL_PARALLEL_GROUP", "dp_shard"]
    names += ["dp_replicate", "embeddings_a", "embeddings_b"]
    short = short_names(names, 8)
    assert [short[name] for name in names[:5]] == ["emp", "edp", "tensor", "dp_shard", "dp_repl…"]
    assert len(set(short.values())) == len(names) and max(map(len, short.values())) == 8


def slow_in_step_5(folder, *notes):
    """Rank 1's host is 150 ms ahead of its GPU, and it is late at start-up too, to a broadcast."""
    ends = (10 + np.arange(12)) * 100 * MS
    for rank in range(2):
        recording = Rank(folder, rank, {"0": range(2)})
        recording.calls("0", 1, MS, 2 * MS, "broadcast")
        recording.calls("0", 2, 3 * MS + 700 * MS * rank, 704 * MS, "broadcast")
        starts = ends - 95 * MS + rank * np.where(np.arange(12) == 5, 90, 40) * MS
        recording.calls("0", 3, starts, ends, issued_at=START + ends - 151 * MS)
        recording.writer.notes([*notes, *(Step(end, end - 9) for end in (START + ends - 150 * MS).tolist())])
        recording.close(int(ends[-1]))


def test_a_straggler_is_named_with_the_call_that_it_is_usually_late_to(tmp_path):
    slow_in_step_5(tmp_path, Pause(START + MS // 2, START + 9), Pause(START + 1500 * MS, START + 1499 * MS))
    (finding,) = gpuviz.open(tmp_path).report()["findings"]
    assert "late to all_reduce at train.py:7, 13 times" in finding["message"]
    assert len(data(drawn(tmp_path), "pauses")["left"]) == 2  # One for each rank, and none from start-up.


@pytest.mark.parametrize("left_out", [0, 100])
def test_the_lateness_map_numbers_steps_as_the_table_does(tmp_path, left_out):
    slow_in_step_5(tmp_path, *[Thinned(START + 1050 * MS, "steps", left_out)] * bool(left_out))
    screen, steps = drawn(tmp_path, pane=1), gpuviz.open(tmp_path).steps(rank=1)["step"].to_pylist()
    cells = {name: column[0] for name, column in data(screen, "lateness").items()}
    column = 1 + int(cells["image"][1, 1:].argmax())
    assert (cells["numbers"][column] if left_out else cells["x"] + column + 0.5) == steps[-7] == 5 + left_out
    summary = frame_of(screen, "collectives")["lateness"]
    assert (summary["first"], summary["last"], summary["is_zoomed"]) == (0, steps[-1], False)
    screen.focus.set(window=(START + 1310 * MS, START + 1540 * MS))
    screen.draw()
    summary = frame_of(screen, "collectives")["lateness"]
    assert (summary["first"], summary["last"], summary["is_zoomed"]) == (4 + left_out, 6 + left_out, True)


@pytest.mark.parametrize("host", ["dashboard", pytest.param("page", marks=pytest.mark.slow)])
def test_labels_follow_the_zoom_and_a_click_on_memory_opens_the_device_shown(visit, tmp_path, host):
    data_parallel(tmp_path / "run", 3, 300, {2: 40 * MS})
    recording, events = Rank(tmp_path / "run", 3, {}), np.zeros(2, EVENT)
    events["time"], events["address"], events["action"], events["device"] = START + MS, 512, Action.ALLOC, [1, 2]
    events["requested"] = events["size"] = [4 << 30, 5 << 30]
    for device in (1, 2):
        recording.writer.checkpoint(device, events[:0], START)
    recording.writer.events(events)
    recording.close(4000 * MS)
    with gpuviz.serve(session := gpuviz.open(tmp_path / "run")) as dashboard:
        screen = visit(dashboard.url if host == "dashboard" else session.export(tmp_path / "a.html").as_uri())
        screen.press("Show")
        waiting = {"all_reduce 16 MiB · waits for rank 2", "all_reduce 16 MiB → rank 2"}
        wait_until(lambda: waiting.intersection(screen.column("lane-labels", "label")))
        assert any(label.endswith(" ms late") for label in screen.column("lane-labels", "label"))
        screen.press("Show all")
        wait_until(lambda: not screen.column("lane-labels", "label"))
        screen.press("Memory")
        wait_until(lambda: len(screen.column("rank-curves", "xs")) == 4)
        screen.page.mouse.click(*screen.point("rank-memory-plot", 0.5, 0.85))
        wait_until(lambda: [screen.model(name, "m.value") for name in ("rank", "device")] == ["3", "2"])


IN_A_GRAPH = Flag.REPLAY | Flag.ESTIMATED


@pytest.mark.parametrize(("flags", "blamed"), [(IN_A_GRAPH, []), (Flag.REPLAY, [[1]])], ids=["estimated", "measured"])
def test_a_graph_that_starts_later_accuses_nobody(tmp_path, flags, blamed):
    ends = (1 + np.arange(20)) * 100 * MS
    for rank in range(2):
        recording = Rank(tmp_path, rank, {"0": range(2)})
        recording.calls("0", 1, ends - (90 - 60 * rank) * MS, ends, flags=flags)
        recording.close(int(ends[-1]))
    assert [finding["ranks"] for finding in gpuviz.open(tmp_path).report()["findings"]] == blamed
    screen = drawn(tmp_path)
    assert frame_of(screen, "collectives")["has_graphs"] == (not blamed)
    if not blamed:
        assert set(data(screen, "lanes")["state"]) == {lanes.IN_A_GRAPH} and not len(data(screen, "lane-marks")["kind"])
        assert set(data(screen, "calls")["awaited"]) == {-1}


def test_a_rank_that_waited_inside_a_graph_is_not_blamed_for_its_next_call(tmp_path):
    """Rank 2 launches its graph 60 ms late. Rank 1 waits for it there, and then keeps rank 0 waiting."""
    begins = (1 + np.arange(20)) * 100 * MS
    for rank in range(3):
        recording = Rank(tmp_path, rank, {"tp": [1, 2], "dp": [0, 1]})
        for number, begin in enumerate(begins.tolist(), 1):
            if rank:
                recording.calls("tp", number, begin + 60 * MS * (rank == 2), begin + 70 * MS, flags=IN_A_GRAPH)
            if rank < 2:
                recording.calls("dp", number, begin + (10 + 61 * rank) * MS, begin + 75 * MS)
        recording.close(2200 * MS)
    assert gpuviz.open(tmp_path).report()["findings"] == []


@pytest.mark.parametrize("calls", [0, 3])
def test_collectives_that_are_not_seen_are_named_above_the_lanes(tmp_path, calls):
    for rank in range(2):
        recording = Rank(tmp_path, rank, {"0": range(2)})
        for number in range(1, 1 + calls):
            recording.calls("0", number, number * MS, number * MS + 9)
        recording.writer.notes(info_rows(bypassing_libraries=["vllm_nccl"]))
        recording.close(9 * MS)
    frame = frame_of(drawn(tmp_path), "collectives")
    (notice,) = frame["unseen"]
    assert "vLLM" in notice and "--nccl" in notice and frame["why_none"] == (None if calls else "none_seen")
