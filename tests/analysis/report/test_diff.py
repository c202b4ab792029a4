"""Two runs' lines are matched by what they mean, however the script was edited."""

import pytest
import traces
from traces import MIB, START

import gpuviz
from gpuviz.analysis.report import diff
from gpuviz.core import Action
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables.rows import FrameRow, OwnerRow, ShapeRow, SourceRow, StackRow

BEFORE = {1: ("weights = torch.ones(100*M)", 100), 2: ("cache = torch.ones(400*M)", 400)}


def recording(path, script, lines):
    writer, rows = Writer(path, traces.header()), [(1, Action.SEGMENT_ALLOC, 1 << 40, 1 << 34, 0)]
    for n, (text, mib) in lines.items():
        writer.notes([FrameRow(n, script, n, "main"), SourceRow(n, text), StackRow(n, 0, n), OwnerRow(n, n, 0, 0)])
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
