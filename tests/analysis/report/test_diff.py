"""Two runs' lines are matched by what they mean, however the script was edited."""

import pickle
import random

import pytest
import traces
from traces import MIB, START

import gpuviz
from gpuviz.analysis.report import diff
from gpuviz.core import Action
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables.rows import FrameRow, OwnerRow, ShapeRow, SourceRow, StackRow

BEFORE = {1: ("weights = torch.ones(100*M)", 100), 2: ("cache = torch.ones(400*M)", 400)}


def recording(path, script, lines, function="main"):
    writer, rows = Writer(path, traces.header()), [(1, Action.SEGMENT_ALLOC, 1 << 40, 1 << 34, 0)]
    for n, (text, mib) in lines.items():
        writer.notes([FrameRow(n, script, n, function), SourceRow(n, text), StackRow(n, 0, n), OwnerRow(n, n, 0, 0)])
        writer.notes([ShapeRow(n, n, 0, mib * MIB, "aten::ones", "int8", [mib, MIB])])
        rows.append((n + 1, Action.ALLOC, (1 << 40) + (n << 30), mib * MIB, n))
    writer.checkpoint(0, (events := traces.as_events(rows))[:0], START)
    writer.events(events)
    writer.close(START + 10**6)
    return path


@pytest.mark.parametrize(
    ("script", "after", "changes"),
    [
        ("/new/renamed.py", BEFORE, []),
        ("/a.py", {5: BEFORE[1], 6: ("cache = torch.ones(440*M)", 440)}, [(6, 40)]),
        ("/b.py", {1: ("cache = torch.zeros(size)", 440), 2: BEFORE[1]}, [(1, 40)]),
        ("/a.py", {1: BEFORE[1], 2: ("keep(torch.ones(size))", 440)}, [(2, 40)]),
        ("/a.py", {1: BEFORE[1], 7: ("logits = model(x)", 440)}, [(7, 440), (2, -400)]),
    ],
    ids=["renamed", "a number and its place", "the same variable", "the same place", "unrelated"],
)
def test_an_edit_shows_as_its_own_change(tmp_path, script, after, changes):
    rows = gpuviz.diff(
        recording(tmp_path / "a.gpuviz", "/a.py", BEFORE), recording(tmp_path / "b.gpuviz", script, after)
    )
    assert [(row["line"], row["change"] // MIB) for row in rows.to_pylist() if row["change"]] == changes


def test_the_change_of_shape_is_shown(tmp_path):
    after = {1: BEFORE[1], 2: ("cache = torch.ones(440*M)", 440)}
    rows = gpuviz.diff(
        recording(tmp_path / "a.gpuviz", "/a.py", BEFORE), recording(tmp_path / "b.gpuviz", "/a.py", after)
    )
    assert "int8 [400, 1048576] → int8 [440, 1048576]" in diff.render(rows)


def snapshot(path, lines, script="/a.py"):
    """`lines` are a function, a line's number and its MiB. As in any snapshot, there is no source text."""
    blocks = [
        {"size": mib * MIB, "state": "active_allocated", "frames": [{"filename": script, "name": name, "line": n}]}
        for name, n, mib in lines
    ]
    segment = {"device": 0, "address": 1 << 40, "total_size": sum(each["size"] for each in blocks), "blocks": blocks}
    path.write_bytes(pickle.dumps({"segments": [segment]}))
    return path


def in_a_row(function, first, *sizes):
    return [(function, first + index, mib) for index, mib in enumerate(sizes)]


def changed(a, b):
    return [(row["line"], row["change"] // MIB) for row in gpuviz.diff(a, b).to_pylist() if row["change"]]


@pytest.mark.parametrize(
    ("after", "changes"),
    [
        (in_a_row("main", 5, 100, 20, 30, 60, 120), [(6, 20)]),
        (in_a_row("main", 5, 100, 30, 60, 20, 120), [(8, 20)]),
        (in_a_row("main", 5, 100, 60, 120), [(6, -30)]),
        (in_a_row("main", 9, 100, 30, 64, 120), [(11, 4)]),
        (in_a_row("main", 5, 100, 60, 120, 240), [(8, 120), (7, 60), (6, 30)]),
        (in_a_row("train", 5, 100, 30, 60, 120, 16), [(9, 16)]),
        (in_a_row("train", 5, 100, 46, 60, 120), [(6, 16)]),
        (in_a_row("load", 2, 16) + in_a_row("train", 8, 100, 30, 60, 120), [(2, 16)]),
    ],
    ids=["inserted", "inserted late", "deleted", "moved", "doubled", "renamed", "renamed in place", "a new function"],
)
@pytest.mark.parametrize("script", ["/a.py", "/copy.py"])
def test_snapshots_have_no_text_to_match(tmp_path, script, after, changes):
    before = snapshot(tmp_path / "a", in_a_row("main", 5, 100, 30, 60, 120))
    assert changed(before, snapshot(tmp_path / "b", after, script)) == changes


@pytest.mark.parametrize("seed", range(10))
def test_an_inserted_line_is_one_row_wherever_it_goes(tmp_path, seed):
    choose = random.Random(seed)
    sizes, at = choose.choices([8, 30, 100], k=12), choose.randrange(13)
    before = snapshot(tmp_path / "a", in_a_row("main", 1, *sizes))
    after = snapshot(tmp_path / "b", in_a_row("main", 1, *sizes[:at], 20, *sizes[at:]))
    assert changed(before, after) == [(at + 1, 20)]


def test_a_renamed_function_keeps_its_lines(tmp_path):
    after = {3: BEFORE[1], 4: ("extra = torch.ones(16*M)", 16), 5: BEFORE[2]}
    before = recording(tmp_path / "a.gpuviz", "/a.py", BEFORE)
    assert changed(before, recording(tmp_path / "b.gpuviz", "/a.py", after, "train")) == [(4, 16)]
