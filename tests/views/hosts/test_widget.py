"""The widget in a real JupyterLab, while a cell runs."""

import json
import re
import time
from urllib.parse import urlsplit

import pytest
import traces
from lab import NOTEBOOK, Notebook, Server
from playwright.sync_api import expect
from processes import ROOT, wait_until
from proxy import Proxy
from screen import EVIL

import gpuviz
from gpuviz.core import Action

pytestmark = [pytest.mark.browser, pytest.mark.xdist_group("lab")]  # on one worker, to start one server

START = "import gpuviz, os, pathlib, threading, time, torch\n%load_ext gpuviz\n%gpuviz"
ALLOCATE = f"""
def empty(mib, **options):
    return torch.empty(mib << 20, dtype=torch.uint8, **options)
class Layer(torch.nn.Module):
    def forward(self):
        return [torch.empty(mib << 18, device="cuda") for mib in (30, 50, 70)]  # {EVIL}
model = torch.nn.ModuleDict({{{EVIL!r}: Layer()}})
model.forward = lambda: model[{EVIL!r}]()
weights = empty(400, device="cuda")
batch = empty(3, pin_memory=True)
with gpuviz.mark({EVIL!r}):
    while not os.path.exists("stop"):
        kept = model()
        time.sleep(0.05)
        del kept
        time.sleep(0.01)
os.remove("stop")
"""
THREADS = "print(sorted(t.name for t in threading.enumerate() if t.name.startswith('gpuviz')), len(get_ipython().events.callbacks['post_run_cell']))"  # noqa: E501


def end_of(page):
    return (page.column("timeline-columns", "x") or [0])[-1]


def span_of(page):
    times = page.column("timeline-columns", "x")
    return times[-1] - times[0]


def finish(page):
    (page.path.parent / "stop").touch()
    page.wait("window.finished")


def test_everything_works_while_a_cell_runs(notebook, fake_gpus):
    page = notebook([START, ALLOCATE], fake_gpus)
    page.start(0, 1)
    widget = page.widget()
    expect(widget).to_contain_text("550 MiB peak")
    first = end_of(page)
    wait_until(lambda: end_of(page) > first + 2)
    expect(widget.locator(".legend")).to_contain_text("data and other400 MiB")
    page.press("Line")
    expect(widget).to_contain_text("cell [2], line 3")

    page.press("Pause")
    expect(widget).to_contain_text("paused")
    paused = end_of(page)
    page.page.wait_for_timeout(1500)
    assert end_of(page) == paused

    whole = span_of(page)
    page.drag("timeline", 0.7, 0.9)
    wait_until(lambda: span_of(page) < whole / 4 and page.column("timeline-singles", "block"))
    page.page.mouse.click(*page.point("timeline", 0.5, 0.97))
    times = page.column("timeline-columns", "x")
    cursor = re.compile(r"([\d.]+) s\sClick an alloc")
    wait_until(
        lambda: (
            times[0]
            < float(cursor.search(widget.locator(".items", has_text="Click an alloc").inner_text())[1])
            < times[-1]
        )
    )

    page.press("Peak")
    wait_until(lambda: sorted(page.column("segment-blocks", "state")) == [0] * 4)
    page.page.mouse.move(*page.block(400 << 20))
    expect(page.page.get_by_text("400 MiB, live, in a segment of 400 MiB")).to_be_visible()
    page.page.mouse.click(*page.block(30 << 20))
    expect(widget).to_contain_text("31,457,280")
    expect(widget.locator(".facts td", has_text=EVIL)).to_be_visible()
    expect(page.page.get_by_text("30 MiB, live, in a segment")).to_contain_text(EVIL)
    page.press("Over time")
    wait_until(lambda: page.model("addresses", "m.data.image.length"))

    page.press("Owners")
    expect(widget).to_contain_text("Other processes")
    rows = widget.locator(".owner")
    expect(rows).to_have_count(2)
    expect(rows.first).to_contain_text("400 MiB")
    widget.locator("th", has_text="Blocks").click()
    expect(rows.first).to_contain_text(EVIL)
    widget.get_by_placeholder("Search").press_sequentially("onerror")
    expect(rows).to_have_count(1)
    page.press("Flame graph")
    wait_until(lambda: max(page.column("flame", "bytes") or [0]) == 400 << 20)
    page.press("Module")
    wait_until(lambda: EVIL in page.column("legend", "name"))

    page.press("Host")
    expect(widget.locator("tr", has_text="Lost to rounding")).to_contain_text("1 MiB")
    page.press("Resume")
    expect(widget).to_contain_text("Show all makes it follow the job again")
    page.press("Show all")
    expect(widget).not_to_contain_text("The cursor is pinned")
    wait_until(lambda: end_of(page) > paused + 1)
    assert EVIL in page.column("ranges", "name") and not page.page.evaluate("window.pwned")
    assert page.busy
    finish(page)
    assert page.printed(1) == ""


@pytest.mark.slow
def test_a_second_view_takes_the_place_of_the_first(notebook):
    page = notebook([START, "x = torch.ones(1 << 20)", "%gpuviz"])
    page.run(0, 1)
    expect(page.widget()).to_contain_text(page.path.name)
    page.run(2)
    expect(page.page.get_by_text("the live view has moved")).to_be_visible()
    expect(page.page.locator(".gpuviz-drawn")).to_have_count(1)
    expect(page.widget()).to_contain_text("4 MiB allocated now")
    expect(page.page.locator(".gpuviz-picture:visible")).to_have_count(0)


@pytest.mark.release
def test_updates_go_on_without_the_control_channel(notebook, fake_gpus):
    no_control = "from gpuviz.views.sync import control\ncontrol.listen = lambda *arguments: False\n"
    page = notebook([no_control + START + ALLOCATE], fake_gpus)
    page.start(0)
    expect(page.widget()).to_contain_text("550 MiB peak")
    first = end_of(page)
    wait_until(lambda: end_of(page) > first + 1)
    page.press("Owners")
    expect(page.widget().locator(".owner").first).to_contain_text("400 MiB")
    assert page.busy
    finish(page)


@pytest.mark.release
def test_in_notebook_7(browser, tmp_path, fake_gpus):
    (folder := tmp_path / "server").mkdir()
    with Server(folder, ("notebook",)) as server:
        page = Notebook(browser, server, server.add_notebook([START, ALLOCATE], fake_gpus.environment))
        page.start(0, 1)
        expect(page.widget()).to_contain_text("550 MiB peak")
        page.press("Owners")
        expect(page.widget().locator(".owner").first).to_contain_text("400 MiB")
        assert page.busy and not [error for error in page.errors if "notebook_core" not in error]  # its own
        finish(page)
        page.close()


@pytest.mark.slow
def test_a_frozen_tab_an_interrupt_a_dead_render_process_a_reload_and_a_closed_tab(notebook, fake_gpus):
    kill = "from gpuviz.views.sync import render_client\nrender_client._process._process.kill()\n"
    kill += "more = empty(100, device='cuda')"
    unwatched = ALLOCATE + "last = empty(2000, device='cuda')\n%gpuviz export closed.gpuviz"
    page = notebook([START, ALLOCATE, kill, "del weights, more\n%gpuviz report", unwatched], fake_gpus)
    page.start(0, 1)
    expect(page.widget()).to_contain_text("550 MiB peak")
    frozen_for_three_seconds = """(widget) => {
        const [before, until] = [+widget.dataset.frame, Date.now() + 3000]
        while (Date.now() < until);
        return new Promise((done) => setTimeout(() => done(+widget.dataset.frame - before), 100))
    }"""
    wait_until(lambda: page.widget().get_attribute("data-frame"))
    assert page.widget().evaluate(frozen_for_three_seconds) <= 3  # no backlog has built up
    page.command("notebook:interrupt-kernel")
    page.wait("window.finished")
    page.run(2)
    expect(page.widget()).to_contain_text(re.compile("(500|650) MiB allocated"))
    page.command("docmanager:save")
    page.page.reload()
    page.wait_for_kernel()
    page.run(3)
    expect(page.widget()).to_contain_text(re.compile("(0 B|150 MiB) allocated"))
    assert "stopped" not in page.printed(3)
    expect(page.page.get_by_alt_text("gpuviz: memory over time")).to_be_hidden()
    page.start(4)
    expect(page.widget()).to_contain_text(re.compile("(400|550|700) MiB allocated"))
    page.page.close()
    time.sleep(1.5)  # a few frames
    (page.path.parent / "stop").touch()
    wait_until((exported := page.path.with_name("closed.gpuviz")).exists)
    (device,) = gpuviz.open(exported).report()["devices"]
    assert (device["allocated"], device["dropped"]) == (2400 << 20, 0)


@pytest.mark.slow
def test_an_oom_its_verdict_a_what_if_and_who_holds_a_block(notebook, fake_gpus):
    scatter = """torch.cuda.set_per_process_memory_fraction(2**31 / torch.cuda.mem_get_info()[1])
[torch.empty(64 << 20, device="cuda") for _ in range(7)]
kept = [torch.empty(16 << 20, device="cuda") for _ in range(28)][::4]
torch.empty(128 << 20, device="cuda")"""
    page = notebook([START, scatter, "del kept[0]"], fake_gpus)
    page.run(0, 1)
    assert page.outputs(1)[-1]["data"]["text/plain"].startswith("Out of memory in cell [2]: ")
    expect(page.widget()).to_contain_text("With expandable_segments:True this allocation succeeds")
    page.press("Show")
    expect(page.widget()).to_contain_text("192 MiB largest hole")
    page.widget().locator("select", has_text="What if").select_option(label="expandable_segments:True")
    wait_until(lambda: max(page.column("predicted", "reserved") or [0]) == 1800 << 20)
    page.press("Role")
    wait_until(lambda: page.column("legend", "name") == ["data and other"])
    page.page.mouse.click(*page.block(64 << 20))
    page.press("Who holds it?")
    expect(page.widget().locator("code", has_text="kept[")).to_be_visible()
    expect(page.widget().get_by_text("Held now by")).to_be_visible()
    page.press("Findings (1)")
    page.press("Owners")
    expect(page.widget().locator(".owner")).to_contain_text(["448 MiB"])
    page.run(2)
    expect(page.widget().get_by_text(re.compile("Held, as of|It has been freed")).filter(visible=True)).to_be_visible()
    page.press("Show all")
    expect(page.widget().locator(".owner")).to_contain_text(["384 MiB"])

    page.page.evaluate(f"{NOTEBOOK}.sessionContext.session.kernel.restart()")
    expect(page.widget()).to_contain_text("The kernel has been restarted")
    page.command("docmanager:save")
    page.page.reload()
    expect(page.page.get_by_alt_text("gpuviz: memory over time")).to_be_visible()
    expect(page.page.get_by_text("Error displaying widget")).to_be_attached()
    expect(page.page.get_by_text("Error displaying widget")).to_be_hidden()


@pytest.mark.slow
@pytest.mark.parametrize("source", ["file", pytest.param("stopped", marks=pytest.mark.release)])
def test_a_widget_says_when_its_kernel_is_restarted(notebook, evil, source):
    cells = [f"import gpuviz\ngpuviz.open({str(evil.path)!r})"]
    page = notebook(cells := cells if source == "file" else [START, "x = torch.ones(1 << 20)", "%gpuviz stop"])
    page.run(*range(len(cells)))
    expect(page.widget()).to_contain_text("■ finished")
    page.page.evaluate(f"{NOTEBOOK}.sessionContext.session.kernel.restart()")
    expect(page.widget().get_by_role("status")).to_contain_text("The kernel has been restarted")
    expect(page.widget().locator(".gpuviz-screen")).to_have_js_property("inert", True)


@pytest.mark.release
def test_a_widget_carries_on_after_its_connection_is_cut(browser, server, fake_gpus):
    with Proxy(urlsplit(server.url).port, 0.05) as proxy:
        page = Notebook(browser, server, server.add_notebook([START, ALLOCATE], fake_gpus.environment), proxy=proxy)
        page.start(0, 1)
        expect(page.widget()).to_contain_text("550 MiB peak")
        with proxy.cut():
            expect(page.widget().get_by_role("status")).to_contain_text("connection to the kernel was lost")
        expect(page.widget()).to_contain_text("running")
        first = end_of(page)
        wait_until(lambda: end_of(page) > first + 2)
        expect(page.widget()).not_to_contain_text("was lost")
        page.close()


@pytest.mark.release
def test_rerunning_leaves_nothing_behind_and_a_saved_notebook_is_small(notebook):
    work = "x = torch.ones(1 << 20)"
    one_cell = "%%gpuviz\ny = torch.ones(1 << 21)\n6 * 7"
    page = notebook(
        [START, work, THREADS, "%reload_ext gpuviz\n%gpuviz", "%unload_ext gpuviz", one_cell, "%gpuviz report"]
    )
    page.run(0, 1, 2)
    expect(page.widget()).to_contain_text("4 MiB allocated")
    running = page.printed(2)
    page.run(0, 0, 2)
    expect(page.widget()).to_contain_text("4 MiB allocated")
    assert page.printed(2) == running
    page.run(3, 1, 2)
    assert page.printed(2) == running
    expect(page.page.locator(".gpuviz-drawn")).to_have_count(1)
    page.run(5, 6)
    expect(page.widget(1)).to_contain_text("12 MiB allocated")  # the first says the same, and may say it sooner
    assert page.outputs(5)[-1]["data"]["text/plain"] == "42"
    assert re.search(r"8 MiB  cell \[\d+\], line 2 ", page.printed(6))

    page.command("docmanager:save")
    saved = wait_until(lambda: "image/png" in (text := page.path.read_text()) and text)
    assert len(saved) < 80_000
    assert len(json.loads(saved)["cells"][3]["outputs"][-1]["data"]["image/png"]) > 3000  # redrawn after later cells
    expect(page.page.locator(".gpuviz-picture")).to_have_count(3)
    expect(page.page.locator(".gpuviz-picture:visible")).to_have_count(1)  # where the first widget was closed
    page.run(4, 2)
    assert page.printed(2) == "[] 0\n"
    expect(page.page.locator(".gpuviz-picture:visible")).to_have_count(3)


@pytest.mark.release
def test_a_notebooks_own_layout_the_export_button_and_a_diff(notebook, evil, h100):
    traces.write(evil.path.with_name("oom.gpuviz"), [*traces.random_rows(0, 3000), (10**6, Action.OOM, 0, 1 << 30, 1)])
    evil = gpuviz.open(evil.path.with_name("oom.gpuviz"))
    diff = f"%load_ext gpuviz\n%gpuviz diff {h100}/train.pickle session"
    page = notebook([f"%run {ROOT}/examples/notebook_layout.py {evil.path}", diff])
    page.run(0, 1)
    expect(page.widget(0)).to_contain_text(EVIL[10:])
    expect(page.widget(1)).to_contain_text("Out of memory")
    expect(page.page.get_by_text("■ finished")).to_have_count(1)
    at_the_oom = page.column("cursor", "x", 0)
    page.press("Peak", 0)
    wait_until(lambda: page.column("cursor", "x", 0) != at_the_oom)
    page.press("Show", 1)
    wait_until(lambda: page.column("cursor", "x", 0) == at_the_oom)
    with page.page.expect_download() as download:
        page.export("Web page (.html)", 0)
    assert download.value.suggested_filename == "oom.html"
    assert gpuviz.open(download.value.path()).report()["devices"] == evil.report()["devices"]
    expect(page.page.locator(".gpuviz-diff")).to_contain_text(EVIL)
    assert not page.page.evaluate("window.pwned")


@pytest.mark.release
def test_the_demo_trains_on_the_cpu_and_shows_the_bundled_gpu(browser, tmp_path, built_tracker, monkeypatch):
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "")
    monkeypatch.setenv("OMP_NUM_THREADS", "1")
    with Server(tmp_path, ("gpuviz", "demo")) as server:
        page = Notebook(browser, server, "quickstart.ipynb", size=(900, 900))
        page.page.evaluate("() => { jupyterapp.commands.execute('notebook:run-all-cells') }")
        wait_until(lambda: page.page.locator(".gpuviz-drawn").count() == 2 and len(page.column("steps", "x")) > 3, 120)
        expect(page.widget(0)).to_contain_text("H100")
        expect(page.widget(1)).to_contain_text("running")
        expect(page.widget(1).locator(".bk-Canvas").first).to_be_in_viewport(ratio=0.9)
        assert "forward" in page.printed(5) and not page.stderr()
        assert page.errors + page.outside == []
        page.close()
