"""Every control and key acts in an exported page as it does in the dashboard. Both get the same mouse and keys."""

import json

import pytest
import random_memory
from generated import MS, data_parallel
from playwright.sync_api import expect
from processes import ROOT, wait_until

import gpuviz
from gpuviz.views.hosts import page as exported
from gpuviz.views.hosts import page_panels

pytestmark = pytest.mark.browser

# What a viewer sees. A tab that is hidden is left out, since the dashboard does not draw it.
SEEN = """async () => {
    const Bokeh = await window.gpuvizLibraries.values().next().value
    const bokeh = document.querySelector(".gpuviz-drawn").gpuvizDocument
    const models = new Map([...bokeh.all_models].map((model) => [model.name, model]))
    const views = new Map([...Bokeh.index.all_views()].map((view) => [view.model, view]))
    const isShown = (name) => views.get(models.get(name))?.el.checkVisibility()
    const text = (name) => new DOMParser().parseFromString(models.get(name).text.replaceAll("<", " <"), "text/html")
    const times = (values) => Array.from(values, (seconds) => seconds.toFixed(5))
    const {start, end} = models.get("timeline").x_range
    const seen = {window: times([start, end]), cursor: times(models.get("cursor").data.x)}
    seen.marks = models.get("range-labels").data.label.filter(Boolean)
    for (const name of ["rank", "device", "what-if"]) if (isShown(name)) {
        seen[name] = [models.get(name).value, models.get(name).options]
    }
    for (const name of ["tabs", "stack-by", "segments-panes", "owners-panes", "collectives-panes"]) if (isShown(name)) {
        seen[name] = models.get(name).active
    }
    const texts = ["state", "totals", "notice", "timeline-hint", "timeline-legend", "what-if-verdict",
        "segment-summary", "segment-details",
        "owners", "owner-details", "layers", "pinned-details", "step-details"]
    for (const name of texts) if (isShown(name)) seen[name] = text(name).body.textContent.replace(/\\s+/g, " ")
    const frame = (panel) => JSON.parse(models.get(`${panel}-frame`).data.json[0])
    if (isShown("call-details") && frame("collectives").selected) {
        seen.call = [text("call-details").body.textContent, times(models.get("highlight").data.left)]
    }
    if (isShown("what-if-verdict")) seen.predicted = frame("timeline").prediction.highest
    return JSON.stringify(seen)
}"""


class Both:
    def __init__(self, screens):
        self.page, self.dashboard = self.screens = screens
        for screen in screens:
            screen.point("timeline", 0.5, 0.5)
        self.seen = None
        self.do(lambda screen: None)

    def do(self, action):
        """The action must change what the dashboard shows, and the page must come to show the same."""
        before, seen = self.seen, []

        def agree():
            seen[:] = [json.loads(screen.page.evaluate(SEEN)) for screen in self.screens]
            return seen[0] == seen[1] != before

        for screen in self.screens:
            action(screen)
        try:
            wait_until(agree, 30)
        finally:
            assert seen[0] == seen[1] != before
        self.seen = seen[0]

    def press(self, *labels):
        for label in labels:
            self.do(lambda screen: screen.press(label))  # noqa: B023

    def click(self, plot, x, y, clicks=1):
        def action(screen):
            screen.page.wait_for_timeout(350)  # Bokeh would take two quick clicks for a double one.
            screen.page.mouse.click(*screen.point(plot, x, y), click_count=clicks)

        self.do(action)

    def choose(self, menu, label):
        self.do(
            lambda screen: (
                screen.page.get_by_role("group", name=menu, exact=True).locator("select").select_option(label=label)
            )
        )

    def keys(self, label, *keys):
        for key in keys:
            self.do(lambda screen: focusable(screen, label).press(key))  # noqa: B023


def focusable(screen, label):
    group = screen.page.locator(f'[aria-label^="{label}"]')
    return group if group.get_attribute("tabindex") else group.locator("[tabindex]").first


@pytest.fixture
def both(visit, tmp_path):
    dashboards = []

    def show(path):
        dashboards.append(gpuviz.serve(session := gpuviz.open(path)))
        return Both([visit(session.export(tmp_path / "a.html").as_uri()), visit(dashboards[-1].url)])

    yield show
    for dashboard in dashboards:
        dashboard.stop()


@pytest.mark.slow
def test_a_click_on_lateness_or_memory_selects_the_rank(both, tmp_path):
    data_parallel(tmp_path / "run", 4, 60, {2: 40 * MS}, skew=70 * MS)
    screens = both(tmp_path / "run")
    screens.press("Show")
    assert screens.seen["rank"][0] == "2" and "rank 2 last" in screens.seen["call"][0]
    screens.click("lanes-plot", 0.3, 0.1)
    assert "on rank 0" in screens.seen["call"][0]
    screens.press("Show all", "Lateness")
    cursor = screens.seen["cursor"]
    screens.click("lateness-plot", 0.6, 0.35)
    assert screens.seen["rank"][0] == "1" and screens.seen["cursor"] != cursor
    screens.press("Memory")
    screens.click("rank-memory-plot", 0.3, 0.85)
    assert screens.seen["rank"][0] == "3"


@pytest.mark.slow
def test_what_if_and_the_timeline(both):
    screens = both(ROOT / "tests/data/trained/llama-x5-oom.gpuviz")
    screens.choose("What if", "half the batch")
    assert "a peak of" in screens.seen["what-if-verdict"] and screens.seen["predicted"] > 0
    screens.click("timeline", 0.5, 0.3)
    screens.keys("Memory over time", "+", "PageUp")
    screens.press("Peak")
    screens.choose("What if", "What if …")
    assert "what-if-verdict" not in screens.seen


@pytest.mark.slow
def test_one_step(both):
    screens = both(ROOT / "tests/data/trained/llama-x1.gpuviz")
    screens.press("One step")
    assert screens.seen["marks"] == ["forward", "backward", "optimizer"]
    cursor, (forward, backward, _) = float(screens.seen["cursor"][0]), screens.page.column("phases", "left")
    names = screens.page.column("range-labels", "left")
    assert forward < names[0] < backward and cursor < names[1]  # The cursor, at the peak, does not cross "backward".
    screens.press("Show all")
    assert screens.seen["marks"] == []


@pytest.mark.release
def test_the_memory_views_by_mouse(both, tmp_path):
    screens = both(random_memory.write(tmp_path / "run", 0, ranks=2))
    screens.click("timeline", 0.4, 0.3)
    screens.click("segment-map", 0.3, 0.1)
    screens.do(lambda screen: screen.drag("timeline", 0.3, 0.5))
    screens.click("timeline", 0.5, 0.45)
    screens.press("Module", "Phase", "Role", "Line", "Over time")
    screens.click("address-picture", 0.2, 0.5)
    screens.choose("Rank", "rank 1")
    screens.press("Peak", "Owners")
    screens.do(lambda screen: screen.page.locator(".owner").nth(2).click())
    screens.do(lambda screen: screen.page.locator("th", has_text="Blocks").click())
    screens.do(lambda screen: screen.page.get_by_placeholder("Search").press_sequentially("attn"))
    screens.press("Flame graph")
    screens.click("flame-graph", 0.02, 0.04)
    screens.press("Layers", "Show all", "Host")
    screens.click("pinned-plot", 0.7, 0.5)
    screens.choose("Device", screens.seen["device"][1][1][1])
    screens.press("Steps")
    screens.click("steps-plot", 0.45, 0.5)
    screens.do(
        lambda screen: (screen.page.mouse.move(*screen.point("timeline", 0.5, 0.5)), screen.page.mouse.wheel(0, -200))
    )
    screens.click("timeline", 0.5, 0.3, clicks=2)
    screens.click("timeline", 0.1, 0.03)  # A mark.


@pytest.mark.release
def test_every_key(both, tmp_path):
    screens = both(random_memory.write(tmp_path / "run", 1))
    screens.click("timeline", 0.45, 0.3)
    screens.keys("Memory over time", "ArrowLeft", "Shift+ArrowRight", "+", "PageDown", "PageUp", "-", "Enter", "Home")
    screens.keys("Segments at the cursor", "ArrowRight", "ArrowDown", "ArrowRight", "ArrowLeft", "ArrowUp", "Escape")
    screens.press("Owners")
    screens.keys("Owners.", "ArrowDown", "ArrowDown", "ArrowUp", "ArrowRight", "ArrowLeft", "Escape")
    screens.press("Collectives")
    screens.keys("Collectives over time", "ArrowDown", "Escape", "ArrowLeft")


@pytest.mark.release
def test_each_finding_leads_to_the_same_place(both, h100):
    screens = both(h100 / "fragmented_oom.pickle")
    screens.press("Over time")
    screens.click("timeline", 0.2, 0.3)
    screens.do(lambda screen: screen.page.get_by_role("button", name="Findings").click())
    screens.do(lambda screen: screen.page.get_by_role("button", name="Show", exact=True).nth(1).click())
    assert screens.seen["segments-panes"] == 0


@pytest.mark.slow
def test_a_page_says_what_it_left_out(visit, tmp_path, monkeypatch):
    monkeypatch.setattr(exported, "MOST_DEVICES", 2)
    monkeypatch.setattr(exported, "MOST_PREDICTED_EVENTS", 0)
    monkeypatch.setattr(page_panels, "MOST_PINNED_MOMENTS", 2)
    session = gpuviz.open(random_memory.write(tmp_path / "run", 0, ranks=3, count=200))
    screen = visit(session.export(tmp_path / "a.html").as_uri())
    screen.press("Host")
    moments = screen.page.evaluate("gpuviz.gpuvizPage.devices[0].pinned")
    screen.page.evaluate("(cursor) => gpuviz.gpuvizPage.set({cursor})", min({*moments["until"]} - {*moments["since"]}))
    expect(screen.widget()).to_contain_text("the last moment kept before the cursor")
    kept = json.loads(screen.page.evaluate("JSON.stringify(gpuviz.gpuvizPage.devices.map((d) => [d.rank, d.device]))"))
    screen.page.evaluate("([rank, device]) => gpuviz.gpuvizPage.choose(rank, device)", kept[1])
    screen.page.get_by_role("group", name="What if").locator("select").select_option("half the batch")
    expect(screen.widget()).to_contain_text("no predictions for this device")
    missing = min({0, 1, 2} - {rank for rank, _ in kept})
    screen.press("Collectives")
    screen.press("Memory")
    screen.page.mouse.click(*screen.point("rank-memory-plot", 0.5, (missing + 0.5) / 4))
    expect(screen.widget()).to_contain_text(f"Rank {missing}'s memory is not in this page")
