"""At 700 px, with a notebook's recording: nothing is cut off, the cursors line up, and keys reach everything."""

import json
import random

import pytest
import traces
from growing import GrowingJob
from playwright.sync_api import expect
from processes import wait_until

import gpuviz
from gpuviz.session.tables.rows import FrameRow, ModuleRow, SourceRow

pytestmark = pytest.mark.browser

LONG = "a_very_long_name_" * 3
_IS_WHOLE = """(cells) => cells.every((cell) => {
    const table = cell.getRootNode().host.getBoundingClientRect()
    return cell.scrollWidth <= cell.clientWidth + 1 && cell.getBoundingClientRect().right <= table.right
})"""


def frame(screen, panel):
    return json.loads(screen.model(f"{panel}-frame", "m.data.json[0]") or "{}")


def tab_to(screen, label):
    """Press Tab until the focus is on, or inside, the element with this text or label."""
    script = """(label) => {
        for (let at = document.activeElement; at; at = at.shadowRoot?.activeElement)
            if (at.ariaLabel?.startsWith(label) || (at.tagName === "BUTTON" && at.textContent === label)) return true
    }"""
    for _ in range(60):
        screen.page.keyboard.press("Tab")
        if screen.page.evaluate(script, label):
            return
    pytest.fail(f"Tab never reaches {label}")


@pytest.mark.parametrize("host", ["dashboard", pytest.param("page", marks=pytest.mark.release)])
def test_folds_cursors_the_table_and_the_keyboard(visit, tmp_path, monkeypatch, host):
    owners = range(1, traces.OWNERS + 1)
    long = [row for n in owners for row in (FrameRow(n, f"/{LONG}.py", n, "f"), ModuleRow(n, LONG), SourceRow(n, LONG))]
    monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + long)
    job = GrowingJob(tmp_path / "run", random.Random(0))
    cells = [job.run_cell(idle) for idle in (0, 600, 60)]
    job.end()
    with gpuviz.serve(session := gpuviz.open(tmp_path / "run")) as dashboard:
        screen = visit(
            dashboard.url if host == "dashboard" else session.export(tmp_path / "a.html").as_uri(), (700, 900)
        )
        key = screen.page.keyboard.press

        screen.page.mouse.click(*screen.point("timeline", 0.5, 0.03))  # on the second cell
        whole = wait_until(lambda: len(folds := screen.column("folds", "left")) == 2 and folds)
        wait_until(
            lambda: whole[0] < frame(screen, "timeline")["start"] < frame(screen, "timeline")["end"] < whole[1] + 0.01
        )
        assert 600 < frame(screen, "timeline")["elapsed"] < (cells[1][1] - cells[0][0]) / 1e9 + 0.01

        tab_to(screen, "Memory over time")
        key("Home")
        before = wait_until(lambda: not (shown := frame(screen, "timeline"))["zoomed"] and shown)
        key("Shift+ArrowLeft" if before["cursor"] > before["end"] / 2 else "Shift+ArrowRight")
        wait_until(lambda: frame(screen, "timeline")["cursor"] != before["cursor"])
        key("+")
        wait_until(lambda: frame(screen, "timeline")["zoomed"])

        tab_to(screen, "Segments at the cursor")
        key("ArrowDown")
        wait_until(lambda: frame(screen, "segments")["block"])

        tab_to(screen, "Owners")
        key("Enter")
        expect(screen.widget().locator(".owner").first).to_be_visible()
        assert screen.widget().locator(".owner td").evaluate_all(_IS_WHOLE)
        tab_to(screen, "Owners. Up")
        lit = screen.widget().locator(".owner[aria-selected=true]")
        for name, count in (("ArrowDown", 1), ("Escape", 0)):
            key(name)
            expect(lit).to_have_count(count)
        for count in (1, 0, 1):  # The same row can be chosen again after it was cleared.
            screen.widget().locator(".owner").first.click()
            expect(lit).to_have_count(count)

        for tab, plot in (("Host", "pinned-plot"), ("Collectives", "lanes-plot")):
            screen.press(tab)
            assert [screen.point(plot, x, 0)[0] for x in (0, 1)] == [screen.point("timeline", x, 0)[0] for x in (0, 1)]
        screen.press("Show all")
        tab_to(screen, "Collectives over time")
        key("ArrowDown")
        expect(screen.widget()).to_contain_text("Bus bandwidth")
        assert screen.page.evaluate("document.documentElement.scrollWidth") <= 700
