"""The figures that an exported page shows are right, and are written as Python writes them."""

import json
import random

import pytest
import traces
from generated import MS
from processes import wait_until

import gpuviz
from gpuviz.session.tables.rows import DriverSample
from gpuviz.units import MIB, SECOND, format_duration, format_size, format_sizes
from gpuviz.views.drawing import style

pytestmark = pytest.mark.browser

TEXT = "Object.assign(document.createElement('div'), {innerHTML: m.text.replaceAll('<', ' <')}).textContent"


def frame(screen, panel):
    return json.loads(screen.model(f"{panel}-frame", "m.data.json[0]") or "{}")


def with_other_processes(tmp_path, monkeypatch):
    samples = [
        DriverSample(0, traces.START + n * 10 * MS, 1000 * MIB, (564 + n) * MIB, 64 * MIB, None, 7 * n * MIB, 900 * MIB)
        for n in range(30)
    ]
    monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + samples)
    traces.write(tmp_path / "a.gpuviz", traces.random_rows(4, 3000))
    return tmp_path / "a.gpuviz"


def cursor_share(screen):
    shown = frame(screen, "timeline")
    return (shown["cursor"] - shown["start"]) / (shown["end"] - shown["start"])


def test_the_ledger_adds_up_and_follows_the_cursor(visit, tmp_path, monkeypatch):
    screen = visit(gpuviz.open(with_other_processes(tmp_path, monkeypatch)).export(tmp_path / "a.html").as_uri())
    screen.page.mouse.click(*screen.point("timeline", 0.5, 0.2))
    wait_until(lambda: abs(cursor_share(screen) - 0.5) < 2e-3)
    sample = int(frame(screen, "timeline")["cursor"] * SECOND) // (10 * MS)
    expected = f"Device 1,000 MiB Free {436 - sample} MiB Other processes {7 * sample} MiB "
    expected += f"Outside PyTorch {500 - 6 * sample} MiB Reserved 64 MiB"
    assert sample and expected in " ".join(screen.model("owner-details", TEXT).split())


def test_the_browser_writes_numbers_as_python_does(browser):
    choose = random.Random(0)
    values = [0, 1023, 1152, 102_912, 102_359, 1 << 30, 1_005_000, 119 * SECOND]
    values += [int(2 ** choose.uniform(0, 46)) for _ in range(2000)]
    page = browser.new_page()
    script = f"(values) => {{ {style.asset('format.js')}\nreturn values.map((v) => [size(v), duration(v / 1e9)]) }}"
    assert page.evaluate(script, values) == [[format_size(value), format_duration(value)] for value in values]
    pairs = [[value, value + int(2 ** choose.uniform(0, 30))] for value in values]
    script = f"(pairs) => {{ {style.asset('format.js')}\nreturn pairs.map((pair) => distinctSizes(...pair)) }}"
    assert page.evaluate(script, pairs) == [format_sizes(*pair) for pair in pairs]
    page.close()


def test_a_trimmed_recording_keeps_its_curve(visit, tmp_path):
    events = traces.write(tmp_path / "a.gpuviz", traces.random_rows(0, 40_000), max_disk=200_000)
    screen = visit(gpuviz.open(tmp_path / "a.gpuviz").export(tmp_path / "a.html").as_uri())
    screen.page.mouse.click(*screen.point("timeline", 0.05, 0.2))
    wait_until(lambda: frame(screen, "segments") == {"empty": "trimmed"})
    assert max(screen.column("timeline-columns", "allocated")) == traces.levels(events)[1].sum(axis=1).max()
    assert set(screen.column("timeline-columns", "reserved")[20:-20]) == {64 * MIB}
