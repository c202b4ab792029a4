"""The Variables tab says how old its list is, and has the job renew it only while it is open."""

import pytest
import traces
from playwright.sync_api import expect
from screen import EVIL, frame_of
from traces import MIB, START

import gpuviz
from gpuviz.core import Action
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.rows import CellRow, Range
from gpuviz.session.tables.variable_rows import Variable, VariablePart, VariablesRow
from gpuviz.units import SECOND
from gpuviz.views.screen import Screen

EVENTS = [(1, Action.SEGMENT_ALLOC, 100 * MIB, 64 * MIB, 0), (2, Action.ALLOC, 100 * MIB, 8 * MIB, 1)]
LATER = (5_000_000, Action.ALLOC, 120 * MIB, MIB, 1)


def listed(moment, mib=8, name="x"):
    parts = [VariablePart(name, name, mib * MIB, 1)]
    here = Variable(name, "variable", name, 0, mib * MIB, mib * MIB, 1, f"del {name}\nmore", parts)
    return VariablesRow(moment, START + SECOND, [here, here._replace(name="elsewhere", device=1)])


@pytest.fixture
def written(tmp_path, monkeypatch):
    def write(notes, events=EVENTS, **options):
        monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + notes)
        traces.write(tmp_path / "a.gpuviz", events, **options)
        return gpuviz.open(tmp_path / "a.gpuviz")

    return write


def shown(session):
    screen = Screen(session._run, ["variables"])
    screen.draw()
    return frame_of(screen, "variables")


@pytest.mark.parametrize(("events", "age"), [(EVENTS, None), ([*EVENTS, LATER], 4)])
def test_a_saved_list_has_its_devices_rows_and_its_age(written, events, age):
    frame = shown(written([listed("oom"), Range(1, "cell", 7, START, START + 2 * SECOND)], events))
    assert [(row["name"], row["retained"]) for row in frame["variables"]] == [("x", 8 * MIB)]
    assert (frame["moment"], frame["cell"], frame["age"], frame["is_watched"]) == ("oom", 7, age, False)


@pytest.mark.parametrize(
    ("notes", "options", "reason"),
    [
        ([], {}, "none_saved"),
        ([], {"imported": True}, "imported"),
        (info_rows(left_out={"holder_search": "variables"}), {}, "switched_off"),
    ],
)
def test_an_empty_tab_says_why(written, notes, options, reason):
    assert shown(written(list(notes), **options)) == {"empty": reason}


@pytest.mark.parametrize(("note", "tab"), [(listed("start"), 1), (listed("start", 1), 0), (listed("end"), 0)])
def test_the_screen_opens_on_it_if_the_memory_is_older_than_the_recording(written, note, tab):
    (screen := Screen(written([note])._run, ["segments", "variables"])).draw()
    assert screen.root.select_one({"name": "tabs"}).active == tab


def test_the_job_is_asked_only_while_the_tab_is_open(written):
    class Job:
        is_open = False

        def watch_variables(self, viewer, is_open):
            assert is_open != self.is_open
            self.is_open = is_open

    run = written([CellRow(1, "x")], finish=False)._run
    run.job, run.own_file, screen = Job(), run.traces[0].path, Screen(run, ["segments", "variables"])
    for change, is_open in [
        ({}, False),
        ({"tabs": ("variables",)}, True),
        ({"cursor": START}, True),
        ({"paused_at": START + 10}, False),
        ({"paused_at": None}, True),
        ({"tabs": ("segments",)}, False),
        ({"tabs": ("variables",)}, True),
    ]:
        screen.focus.set(**change)
        screen.draw(everything=True, more_to_come=True)
        assert run.job.is_open == is_open
    assert frame_of(screen, "variables") == {"empty": "after_the_cell"}
    screen.close()
    assert not run.job.is_open


@pytest.mark.browser
def test_in_a_page_rows_open_and_copy_their_line_and_names_stay_text(written, visit, tmp_path):
    screen = visit(written([listed("start", name=EVIL)]).export(tmp_path / "a.html").as_uri())
    page = screen.page
    expect(screen.widget()).to_contain_text("Listed when the recording began")
    page.context.grant_permissions(["clipboard-read", "clipboard-write"])
    for way in ("", "navigator.clipboard.writeText('').then(() => { navigator.clipboard.writeText = null })"):
        page.evaluate(way or "0")
        page.get_by_role("button", name="Copy", exact=True).click()
        expect(page.get_by_role("button", name="Copied")).to_be_visible()
        assert page.evaluate("navigator.clipboard.readText()") == f"del {EVIL}\nmore"
    expect(page.locator(".part")).to_be_hidden()
    page.locator(".variable summary").press("Enter")
    expect(page.locator(".part")).to_be_visible()
    assert page.evaluate("window.pwned") is None and not page.locator("img").count()


FULL = """import torch
model = torch.nn.Linear(4096, 4096, bias=False).cuda()
large = torch.empty(200 << 20, dtype=torch.uint8, device="cuda")"""
WAITS = """import os, time
del large
while not os.path.exists({!r}): time.sleep(0.05)"""


@pytest.mark.browser
@pytest.mark.slow
def test_with_a_full_gpu_and_no_recording_in_jupyterlab(notebook, fake_gpus, tmp_path):
    page = notebook([FULL, "%load_ext gpuviz\n%gpuviz", WAITS.format(str(tmp_path / "go"))], fake_gpus)
    page.run(0, 1)
    widget, rows = page.widget(), page.widget().locator(".variable")
    expect(rows).to_contain_text(["200 MiB200 MiBdel large", "64 MiB64 MiBdel model"])
    expect(widget).to_contain_text("Listed after cell [2]")
    rows.last.locator("summary b").click()
    page.start(2)
    expect(widget).to_contain_text("refreshes when cell [3] ends")
    expect(rows).to_have_count(2)
    (tmp_path / "go").touch()
    expect(widget).to_contain_text("Listed after cell [3]")
    expect(rows).to_have_count(1)
    expect(rows.locator(".part")).to_be_visible()
    page.press("Code")
    expect(widget).to_contain_text("The Variables tab names what is older")
