"""An exported page shows the same figures as the dashboard, though it works out its frames without Python."""

import json
import random
import typing

import pytest
import traces
from generated import MS, data_parallel
from processes import ROOT, wait_until

import gpuviz
from gpuviz.session.tables.rows import DriverSample
from gpuviz.units import MIB, SECOND, format_duration, format_size
from gpuviz.views import frames
from gpuviz.views.drawing import style

pytestmark = pytest.mark.browser

TEXT = "Object.assign(document.createElement('div'), {innerHTML: m.text.replaceAll('<', ' <')}).textContent"
# For each tab: the panel, the side panels to compare, and the columns of the plotted sources to compare.
TABS = {
    "Segments": (
        "segments",
        ["segment-summary", "segment-details"],
        {"segment-blocks": ["left", "right", "top", "size", "state"], "segment-headings": ["text"]},
    ),
    "Owners": (
        "owners",
        ["owner-details", "owners"],
        {"flame": ["name", "bytes", "left", "top"]},
    ),
    "Steps": ("steps", ["step-details"], {"step-bars": ["top"]}),
    "Pinned host": ("pinned", ["pinned-details"], {}),
}


def frame(screen, panel):
    return json.loads(screen.model(f"{panel}-frame", "m.data.json[0]") or "{}")


def figures(screen, tab):
    panel, texts, sources = TABS[tab]
    if reason := frame(screen, panel).get("empty"):
        return reason
    found = {name: " ".join((screen.model(name, TEXT) or "").split()) for name in [*texts, "timeline-hint", "totals"]}
    found["keys"] = sorted(frame(screen, panel))
    return found | {(source, name): screen.column(source, name) for source, names in sources.items() for name in names}


def assert_same(screens, read):
    try:
        wait_until(lambda: read(screens[0]) == read(screens[1]), 10)
    finally:
        assert read(screens[0]) == read(screens[1])


def click(screens, plot, x, y):
    """Clicks by the plot's own coordinates, so that the cursor is the same to the nanosecond."""
    script = f"""(async () => {{
        const Bokeh = await (window.gpuvizLibraries?.values().next().value ?? window.Bokeh)
        const at = (range, share) => range.start + share * (range.end - range.start)
        const {{Tap}} = Bokeh.require("core/bokeh_events")
        m.trigger_event(new Tap(0, 0, at(m.x_range, {x}), at(m.y_range, {1 - y}), {{}}))
    }})()"""
    for screen in screens:
        screen.model(plot, script)


@pytest.fixture
def both(visit, tmp_path):
    """Opens a session as a page and as a dashboard."""
    dashboards = []

    def show(session):
        dashboards.append(gpuviz.serve(session))
        screens = visit(session.export(tmp_path / "a.html").as_uri()), visit(dashboards[-1].url)
        for screen in screens:
            screen.point("timeline", 0.5, 0.5)
        return screens

    yield show
    for dashboard in dashboards:
        dashboard.stop()


def with_other_processes(tmp_path, monkeypatch):
    samples = [
        DriverSample(0, traces.START + n * 10 * MS, 1000 * MIB, (564 + n) * MIB, 64 * MIB, None, 7 * n * MIB, 900 * MIB)
        for n in range(30)
    ]
    monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + samples)
    traces.write(tmp_path / "a.gpuviz", traces.random_rows(4, 3000))
    return tmp_path / "a.gpuviz"


@pytest.mark.parametrize(
    "source",
    ["gpt2", *(pytest.param(name, marks=pytest.mark.release) for name in ("shapes", "snapshot", "shared GPU"))],
)
def test_every_panel_agrees_at_several_cursors(both, h100, tmp_path, monkeypatch, small_chunks, source, request):
    paths = {"gpt2": ROOT / "notebooks/gpt2-h100.gpuviz", "snapshot": h100 / "fragmented_oom-expandable.pickle"}
    if source == "shapes":
        paths[source] = request.getfixturevalue("trained").path
    screens = both(gpuviz.open(paths.get(source) or with_other_processes(tmp_path, monkeypatch)))
    assert_same(screens, lambda screen: (sorted(frame(screen, "timeline")), frame(screen, "timeline")["limit"]))
    assert_same(screens, lambda screen: [max(screen.column("timeline-columns", n)) for n in ("allocated", "outside")])
    for screen in screens:
        screen.press("Role")
    for tab, (panel, _, _) in TABS.items():
        for screen in screens:
            screen.press(tab)
            screen.press("Peak")
        for share in (None, 0.31, 0.83):
            if share:
                click(screens, "timeline", share, 0.2)
                wait_until(lambda: abs(cursor_share(screens[1]) - share) < 1e-3)  # noqa: B023
            assert_same(screens, lambda screen: figures(screen, tab))  # noqa: B023
        plot = {"segments": "segment-map", "owners": "flame-graph"}.get(panel)
        if plot and not frame(screens[1], panel).get("empty"):
            click(screens, plot, 0.01, 0.04 if panel == "owners" else 0.15)
            wait_until(lambda: any(frame(screens[1], panel).get(name) for name in ("block", "owner")))  # noqa: B023
            assert_same(screens, lambda screen: figures(screen, tab))  # noqa: B023
    for screen in screens:
        screen.press("Owners")
        screen.press("Layers")
    wait_until(lambda: frame(screens[1], "owners")["layers"] is not None)
    assert_same(screens, lambda screen: screen.model("layers", TEXT))
    for panel, kind in (("timeline", frames.TimelineFrame), ("owners", frames.OwnersFrame)):
        assert frame(screens[0], panel).keys() == typing.get_type_hints(kind).keys()


def cursor_share(screen):
    shown = frame(screen, "timeline")
    return (shown["cursor"] - shown["start"]) / (shown["end"] - shown["start"])


def test_the_ledger_adds_up_and_follows_the_cursor(visit, tmp_path, monkeypatch):
    screen = visit(gpuviz.open(with_other_processes(tmp_path, monkeypatch)).export(tmp_path / "a.html").as_uri())
    screen.point("timeline", 0.5, 0.5)
    click([screen], "timeline", 0.5, 0.2)
    wait_until(lambda: abs(cursor_share(screen) - 0.5) < 1e-3)
    sample = int(frame(screen, "timeline")["cursor"] * SECOND) // (10 * MS)
    expected = f"Device 1,000 MiB Free {436 - sample} MiB Other processes {7 * sample} MiB "
    expected += f"Outside PyTorch {500 - 6 * sample} MiB Reserved 64 MiB"
    assert sample and expected in figures(screen, "Owners")["owner-details"]


@pytest.mark.release
def test_a_selected_collective_agrees(both, tmp_path):
    data_parallel(tmp_path / "run", 4, 60, {2: 40 * MS})
    screens = both(gpuviz.open(tmp_path / "run"))
    for screen in screens:
        screen.press("Show")
    seen = set()

    def details(screen):
        return screen.model("call-details", TEXT) or ""

    for place in (None, (0.2, 0.1), (0.7, 0.6)):
        if place:
            click(screens, "lanes-plot", *place)
        wait_until(lambda: "skew " in details(screens[1]) and details(screens[1]) not in seen)
        assert_same(screens, lambda screen: (details(screen), len(screen.column("highlight", "top"))))
        seen.add(details(screens[1]))


def test_the_browser_writes_numbers_as_python_does(browser):
    choose = random.Random(0)
    values = [0, 1023, 1152, 102_912, 102_359, 1 << 30, 1_005_000, 119 * SECOND]
    values += [int(2 ** choose.uniform(0, 46)) for _ in range(2000)]
    page = browser.new_page()
    script = f"(values) => {{ {style.asset('format.js')}\nreturn values.map((v) => [size(v), duration(v / 1e9)]) }}"
    assert page.evaluate(script, values) == [[format_size(value), format_duration(value)] for value in values]
    page.close()
