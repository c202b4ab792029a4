"""The Code tab: each line's bytes, what a recording holds of a file, and the links that lead there."""

import json
import os
import random

import numpy as np
import pytest
import random_memory
import traces
from playwright.sync_api import expect
from processes import ROOT, Python
from screen import EVIL, frame_of
from traces import MIB, START

import gpuviz
from gpuviz.analysis.attribution.listing import listing_of
from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.analysis.finding import Finding
from gpuviz.analysis.memory import line_peaks
from gpuviz.capture.excerpts import Excerpts
from gpuviz.core import NEVER
from gpuviz.session.file import writer
from gpuviz.session.tables import rows
from gpuviz.views.screen import Screen

SCRIPT = '''\
import torch, gpuviz
far = 271828182845
#
#
#
#
#
def grow(rows):
    """It logs in with
    hunter2."""
    token = "hf_secret"  # or swordfish
    scratch = torch.ones(rows, 1024)
    return torch.ones(256, 1024, device="cpu")

with gpuviz.record("a.gpuviz"):
    kept = grow(1024)
    large = torch.ones(2048, 1024)
'''


@pytest.fixture(scope="module")
def recorded(tmp_path_factory, built_tracker):
    folder = tmp_path_factory.mktemp("code")
    (folder / "job.py").write_text(SCRIPT)
    Python(folder, {"CUDA_VISIBLE_DEVICES": ""}, device="cpu").run("job.py")
    (folder / "job.py").write_text("edited = True\n" * 30)
    return gpuviz.open(folder / "a.gpuviz")


def code(session, **choices):
    screen = Screen(session._run, ["code"])
    screen.focus.set(**choices)
    screen.draw()
    return frame_of(screen, "code")


def test_each_line_has_its_bytes_at_the_cursor_and_at_its_own_peak(recorded):
    frame = code(recorded)
    lines = {line["number"]: line for line in frame["lines"]}
    figures = {n: [line[name] // MIB for name in ("bytes", "own", "peak")] for n, line in lines.items() if line["peak"]}
    assert figures == {12: [0, 0, 4], 13: [1, 1, 1], 16: [1, 0, 5], 17: [8, 8, 8]}
    assert lines[17]["tensors"] == [["float32 [2048, 1024]", 8 * MIB]]
    assert lines[12]["peak_tensors"] == [["float32 [1024, 1024]", 4 * MIB]]
    assert [(each["name"], each["bytes"], each["was_edited"]) for each in frame["sources"]] == [
        ("job.py", 9 * MIB, False)
    ]


def test_the_text_is_what_ran_and_holds_no_other_lines_secrets(recorded):
    text = {line["number"]: line["text"] for line in code(recorded)["lines"]}
    assert text[13] == '    return torch.ones(256, 1024, device="cpu")'
    assert [text[n] for n in range(8, 12)] == ["def grow(rows):", '    """…"""', "", '    token = "…"  # …']
    notes = json.dumps(rows.encode(recorded._run.traces[0].notes.for_new_recording()))
    assert not [secret for secret in ("271828182845", "hunter2", "hf_secret", "swordfish") if secret in notes]


def test_a_redacted_copy_has_no_code(recorded, tmp_path):
    copy = gpuviz.open(recorded.export(tmp_path / "r.gpuviz", redact=True))
    assert code(copy) == {"empty": "no_text"} and not copy._run.traces[0].notes.excerpts


@pytest.mark.parametrize(
    "text",
    [
        r'a = "x\"KEY"',
        "a = 'x' 'KEY' # KEY's",
        'a = "#" + "KEY"',
        "a = '''\n\"KEY\n'''",
        'a = "x\\\nKEY"',
        'a = f"KEY{b}',
    ],
)
def test_every_kind_of_string_is_blanked_and_no_line_moves(tmp_path, text):
    (file := tmp_path / "a.py").write_text(f"{text}\nlast = 1\n")
    (row,) = Excerpts().around([rows.FrameRow(1, str(file), 1, "f")])
    assert "KEY" not in str(row.lines) and row.lines[-1] == (text.count("\n") + 2, "last = 1")


def test_an_excerpt_has_the_lines_that_open_its_blocks_once(tmp_path):
    (file := tmp_path / "a.py").write_text("class A:\n    def f(\n        x,\n    ):\n" + "        y = 1\n" * 30)
    frames = [rows.FrameRow(n, str(file), n, "f") for n in (20, 21, 20)]
    assert [[n for n, _ in row.lines] for row in Excerpts().around(frames)] == [[1, 2, *range(15, 26)], [26]]
    assert Excerpts().around([rows.FrameRow(1, os.__file__, 100, "f"), rows.FrameRow(2, np.__file__, 100, "f")]) == []


def written(path, monkeypatch, notes):
    monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + notes)
    traces.write(path, traces.random_rows(0, 300))
    return gpuviz.open(path)


def test_a_cell_is_shown_whole_with_the_editors_numbers(tmp_path, monkeypatch):
    notes = [rows.CellRow(7, "%%time\nx = f()\n# why"), rows.CellFileRow("/job.py", 7, 0), rows.SourceRow(1, "x = f()")]
    frame = code(written(tmp_path / "a.gpuviz", monkeypatch, notes), line=("cell [7]", 1))
    shown = [(line["number"], line["text"], line["peak"] > 0) for line in frame["lines"]]
    assert shown == [(1, "%%time", False), (2, "x = f()", True), (3, "# why", False)] and frame["selected"] == 1


def test_a_file_that_changed_during_the_run_keeps_both_lines_apart(tmp_path, monkeypatch):
    notes = [rows.FrameRow(2, "/job.py", 1, "f"), rows.SourceRow(1, "old()"), rows.SourceRow(2, "new()")]
    frame = code(written(tmp_path / "a.gpuviz", monkeypatch, [*notes, rows.ExcerptRow(2, START + 1, [(1, "  new()")])]))
    assert [line["text"] for line in frame["lines"]] == ["  old()", "  new()"] and frame["sources"][0]["was_edited"]


@pytest.mark.parametrize("seed", range(3))
def test_peaks_read_in_parts_equal_those_of_the_whole(tmp_path, monkeypatch, seed):
    monkeypatch.setattr(writer, "CHUNK_EVENTS", 500)
    monkeypatch.setattr(line_peaks, "MOST_CHUNKS", 1000)
    (trace,) = gpuviz.open(random_memory.write(tmp_path / "run", seed, ranks=1))._run.traces
    listing, peaks, choose = listing_of(trace), line_peaks.LinePeaks(trace, 0), random.Random(seed)
    blocks = blocks_between(trace, 0, 0, NEVER - 1)
    for end in [*sorted(choose.choices(blocks["allocated_at"].clip(trace.start + 10**6).tolist(), k=4)), trace.end]:
        peaks.read_until(end, listing)
        for key, owners in enumerate(listing.owners):
            own = blocks[np.isin(blocks["owner"], owners) & (blocks["allocated_at"] <= end)]
            times = own["allocated_at"].clip(trace.chunks(0).starts[0])[:, None]
            held = ((own["allocated_at"] <= times) & (own["free_requested_at"] > times)) @ own["size"].astype(int)
            assert (peaks.by_key[key].bytes if key in peaks.by_key else 0) == held.max(initial=0)
    assert peaks.is_complete and peaks.by_key
    monkeypatch.setattr(line_peaks, "MOST_CHUNKS", 1)
    (sampled := line_peaks.LinePeaks(trace, 0)).read_until(trace.end, listing)
    assert not sampled.is_complete


def test_it_opens_on_the_line_of_a_block_an_owner_or_a_finding(recorded):
    trace = recorded._run.traces[0]
    (block,) = [each for each in blocks_between(trace, -1, 0, NEVER - 1) if each["size"] == MIB]
    owner = Screen(recorded._run).viewer.scene().owners[int(block["owner"])]
    finding = Finding("leak", "it leaks", [0], trace.end, owner=owner)
    for choice in ({"block": block}, {"owner": int(block["owner"])}, {"wanted": finding}):
        frame = code(recorded, **choice)
        assert frame["lines"][frame["selected"]]["number"] == 13


@pytest.mark.browser
@pytest.mark.parametrize("host", ["page", pytest.param("dashboard", marks=pytest.mark.slow)])
def test_a_click_on_an_owners_line_goes_there(recorded, visit, tmp_path, host, request):
    if host == "dashboard":
        request.addfinalizer((dashboard := gpuviz.serve(recorded)).stop)
    screen = visit(recorded.export(tmp_path / "a.html").as_uri() if host == "page" else dashboard.url)
    screen.press("Owners")
    screen.page.locator(".owner", has_text="job.py:13").get_by_text("Code ›").click()
    selected = screen.page.locator('.listing [aria-selected="true"]')
    expect(selected).to_contain_text('return torch.ones(256, 1024, device="cpu")')
    screen.page.locator('[aria-label^="Code."]').press("ArrowUp")
    expect(selected).to_contain_text("scratch")
    expect(selected.locator("td").first).to_have_text("")
    screen.page.get_by_text("Move the cursor to its peak").click()
    expect(selected.locator("td").first).to_have_text("4 MiB")


@pytest.mark.browser
@pytest.mark.slow
def test_code_stays_text(evil, visit, tmp_path):
    screen = visit(evil.export(tmp_path / "a.html").as_uri())
    screen.press("Owners")
    screen.page.locator(".owner .to-code").first.click()
    expect(screen.page.locator('.listing [aria-selected="true"]')).to_contain_text(EVIL)
    assert screen.page.evaluate("window.pwned") is None and not screen.page.locator("img").count()


def test_the_line_that_ran_out_of_memory_is_marked():
    session = gpuviz.open(ROOT / "tests/data/trained/llama-x5-oom.gpuviz")
    site = session.report()["findings"][0]["site"]
    marked = [line for line in code(session, line=(site["file"], 0))["lines"] if line["problem"]]
    assert [(line["number"], line["problem"]) for line in marked] == [(site["line"], "oom")]
