"""The exported page, the dashboard, and the views inside users' own apps."""

import contextlib
import http.client
import http.server
import io
import re
import threading
from urllib.parse import urlsplit

import interaction
import numpy as np
import pytest
import traces
from generated import MS, data_parallel
from PIL import Image
from playwright.sync_api import expect
from processes import ROOT, Python, free_port, wait_until
from proxy import Proxy
from screen import EVIL, frame_number, frame_of
from truth import H100

import gpuviz
from gpuviz.core import Action
from gpuviz.units import MIB
from gpuviz.views.hosts import page as exported
from gpuviz.views.screen import Screen

pytestmark = pytest.mark.browser


@pytest.mark.parametrize("host", ["page", "dashboard"])
def test_names_stay_text_and_every_control_works(visit, evil, tmp_path, host):
    with gpuviz.serve(evil) as dashboard:
        screen = visit(dashboard.url if host == "dashboard" else evil.export(tmp_path / "a.html").as_uri())
        wait_until(lambda: screen.column("segment-blocks", "size"))
        at_peak = sorted(screen.column("segment-blocks", "size"))
        screen.page.mouse.click(*screen.point("timeline", 0.02, 0.3))
        wait_until(lambda: sorted(screen.column("segment-blocks", "size")) != at_peak)
        screen.press("Peak")
        wait_until(lambda: sorted(screen.column("segment-blocks", "size")) == at_peak)
        blocks = zip(*(screen.column("segment-blocks", name) for name in ("state", "size")), strict=True)
        screen.page.mouse.click(*screen.block(max(size for state, size in blocks if state == 0)))
        expect(screen.widget().locator("td", has_text=EVIL).first).to_be_visible()
        screen.page.mouse.move(*screen.point("timeline", 0.5, 0.03))
        expect(screen.page.locator(".bk-tooltip-content", has_text=EVIL).first).to_be_visible()
        screen.drag("timeline", 0.4, 0.5)
        wait_until(lambda: screen.column("timeline-singles", "block"))
        screen.press("Over time")
        wait_until(lambda: screen.model("addresses", "m.data.image[0]?.some((pixel) => pixel > 2)"))
        screen.press("Owners")
        expect(screen.widget().locator(".owner").first).to_contain_text(EVIL)
        screen.press("Module")
        wait_until(lambda: EVIL in screen.column("legend", "name"))
        screen.press("Findings")
        expect(screen.widget()).to_contain_text("Nothing to report")
        assert not screen.page.evaluate("window.pwned")


def test_many_thin_allocations_keep_their_owners_colour(visit, tmp_path):
    large = [(1, Action.SEGMENT_ALLOC, MIB, 1200 * MIB, 0), (1, Action.ALLOC, 300 * MIB, 900 * MIB, 1)]
    thin = [(1 + n, Action.ALLOC, n * MIB, MIB // 2, 2) for n in range(1, 201)]
    traces.write(tmp_path / "a.gpuviz", [*large, *thin, (100_000, Action.ALLOC, 250 * MIB, MIB, 1)])
    screen = visit(gpuviz.open(tmp_path / "a.gpuviz").export(tmp_path / "a.html").as_uri())
    wait_until(lambda: screen.column("timeline-singles", "block"))
    assert len(set(screen.column("timeline-singles", "block"))) == 1  # Only the large one is outlined.
    (x, top), (_, bottom) = screen.point("timeline", 0.5, 0.1), screen.point("timeline", 0.5, 0.9)
    strip = screen.page.screenshot(clip={"x": x, "y": top, "width": 1, "height": bottom - top})
    assert np.asarray(Image.open(io.BytesIO(strip)).convert("RGB")).max(axis=-1).min() > 100


def test_a_thinned_page_says_so_and_keeps_the_peak(visit, h100, tmp_path, monkeypatch):
    monkeypatch.setattr(exported, "MOST_BLOCKS", 500)
    screen = visit(gpuviz.open(h100 / "varlen.pickle").export(tmp_path / "a.html").as_uri())
    expect(screen.widget()).to_contain_text("are left out")
    wait_until(lambda: max(screen.column("timeline-columns", "allocated") or [0]) == H100["varlen"][2])
    blocks = zip(screen.column("segment-blocks", "size"), screen.column("segment-blocks", "state"), strict=True)
    assert sum(size for size, state in blocks if state == 0) == H100["varlen"][2]


@pytest.mark.parametrize("host", [pytest.param("page", marks=pytest.mark.release), "dashboard"])
def test_a_finding_leads_to_its_collective_on_every_rank(visit, tmp_path, host):
    data_parallel(tmp_path / "run", 4, 60, {2: 40 * MS})
    with gpuviz.serve(session := gpuviz.open(tmp_path / "run")) as dashboard:
        screen = visit(dashboard.url if host == "dashboard" else session.export(tmp_path / "a.html").as_uri())
        screen.press("Show")
        expect(screen.widget().locator("tr", has_text="Arrival skew")).to_contain_text("rank 2 last")
        expect(screen.widget().locator("tr", has_text="Bus bandwidth")).to_contain_text("GB/s")
        assert len(before := screen.column("highlight", "left")) == 4
        screen.page.mouse.click(*screen.point("lanes-plot", 0.03, 0.1))
        wait_until(lambda: screen.column("highlight", "left") != before)
        screen.press("Lateness")
        wait_until(lambda: screen.model("lateness", "m.data.image[0]?.shape[0] === 4"))
        screen.press("Memory")
        wait_until(lambda: len(screen.column("rank-curves", "xs")) == 4)


def test_a_large_recording_is_drawn_first_and_judged_next(visit, tmp_path):
    data_parallel(tmp_path / "run", 40, 60, {2: 40 * MS})
    session = gpuviz.open(tmp_path / "run")
    (screen := Screen(session._run, ["findings"])).draw(more_to_come=True)
    assert frame_of(screen, "findings") == {"empty": "findings_to_come"} and screen.is_behind
    screen.draw(more_to_come=True)
    assert len(frame_of(screen, "findings")["findings"]) == 1 and not screen.is_behind
    with gpuviz.serve(session) as dashboard:
        expect(visit(dashboard.url).widget()).to_contain_text("ms late to all_reduce at train.py:7")


@pytest.mark.parametrize(("events", "drawn_first"), [(10_000, False), (200_000, True)])
def test_many_events_in_few_chunks_are_drawn_first_too(tmp_path, events, drawn_first):
    interaction.generate(path := tmp_path / "a.gpuviz", events, steady=600)
    (screen := Screen(gpuviz.open(path)._run, ["findings"])).draw(more_to_come=True)
    assert (frame_of(screen, "findings").get("empty") == "findings_to_come") is drawn_first


def test_viewers_follow_a_growing_file_each_with_their_own_zoom(visit, tmp_path):
    writer, events = (
        traces.Writer(tmp_path / "a.gpuviz", traces.header()),
        traces.as_events(traces.random_rows(0, 4000)),
    )
    writer.checkpoint(0, events[:0], traces.START)
    writer.events(events[:2000])
    with gpuviz.serve(gpuviz.open(writer.path, follow=True)) as dashboard:
        first, second = visit(dashboard.url), visit(dashboard.url)
        end = wait_until(lambda: second.column("timeline-columns", "x"))[-1]
        first.drag("timeline", 0.2, 0.4)
        writer.events(events[2000:3700])
        wait_until(
            lambda: second.column("timeline-columns", "x")[-1] > end > 2 * first.column("timeline-columns", "x")[-1]
        )
        # A browser that has stopped painting is sent one frame, however much is recorded meanwhile.
        first.press("Show all")
        wait_until(lambda: first.column("timeline-columns", "x")[-1] > end)
        first.page.evaluate("() => { window.requestAnimationFrame = () => 0 }")
        sent = frame_number(first)
        for part in range(3):
            end = second.column("timeline-columns", "x")[-1]
            writer.events(events[3700 + 100 * part :][:100])
            wait_until(lambda: second.column("timeline-columns", "x")[-1] > end)  # noqa: B023
        assert frame_number(first) <= sent + 1
        with second.page.expect_download() as download:
            second.export("Redacted: Recording (.gpuviz)")
        assert download.value.suggested_filename == "redacted.gpuviz"
        assert gpuviz.open(download.value.path()).report()["devices"][0]["events"] == 4000


def status_of(dashboard, path, **headers):
    with contextlib.closing(http.client.HTTPConnection("127.0.0.1", dashboard.port, timeout=30)) as connection:
        connection.request("GET", path, headers={name.replace("_", "-"): value for name, value in headers.items()})
        response = connection.getresponse()
        return response.status, response.read().decode() if response.status == 200 else ""


def test_the_page_and_the_websocket_want_the_token_and_the_origin(evil):
    with gpuviz.serve(evil, token="sesame", allow_origins=["friend.example:8443"]) as dashboard:
        assert urlsplit(dashboard.url).hostname == "127.0.0.1"
        for path in ("/", "/?token=", "/?token=wrong", "/ws", "/exports/a"):
            assert status_of(dashboard, path)[0] == 403
        assert status_of(dashboard, "/?token=sesame", Origin="http://other.example")[0] == 403
        assert [status_of(dashboard, f"{path}?token=sesame")[0] for path in ("/", "/exports/a", "/a")] == [
            200,
            404,
            404,
        ]

        def connect(origin, token):
            upgrade = {
                "Connection": "Upgrade",
                "Upgrade": "websocket",
                "Sec_WebSocket_Version": "13",
                "Sec_WebSocket_Key": "a" * 22 + "==",
            }
            return status_of(dashboard, f"/ws?token={token}", Origin=origin, **upgrade)[0]

        own = f"http://127.0.0.1:{dashboard.port}"
        assert [connect(own, "sesame"), connect("https://friend.example:8443", "sesame")] == [101, 101]
        assert [connect("http://other.example", "sesame"), connect(own, "sesam"), connect(own, "")] == [403] * 3
        with pytest.raises(gpuviz.GpuvizError, match="cannot listen"):
            gpuviz.serve(evil, port=dashboard.port)
    with pytest.raises(ConnectionRefusedError):
        status_of(dashboard, "/")


@contextlib.contextmanager
def site(page):
    """Serves one page."""

    class Handler(http.server.BaseHTTPRequestHandler):
        def do_GET(self):
            self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: text/html\r\n\r\n" + page().encode())

    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.release
def test_behind_a_proxy_and_in_an_allowed_frame(browser, visit, evil):
    def framing():
        return f'<iframe width=900 height=800 src="{dashboard.url}"></iframe>'

    with site(framing) as friend, site(framing) as stranger:  # noqa: SIM117
        with (
            gpuviz.serve(evil, prefix="/lab/gpu", allow_origins=[friend]) as dashboard,
            Proxy(dashboard.port) as proxy,
        ):
            expect(visit(f"{proxy.url}/lab/gpu/?{urlsplit(dashboard.url).query}").widget()).to_contain_text("allocated")
            page = browser.new_page()
            page.goto(friend)
            expect(page.frame_locator("iframe").locator("body")).to_contain_text("allocated")
            with page.expect_console_message(lambda message: "frame-ancestors" in message.text):
                page.goto(stranger)
            page.close()


@pytest.mark.parametrize(
    "tool", ["gpuviz", *(pytest.param(tool, marks=pytest.mark.release) for tool in ("bokeh", "panel"))]
)
def test_the_command_and_the_example_apps(visit, evil, tmp_path, tool):
    app = [
        "serve",
        "--address=127.0.0.1",
        f"--port={(port := free_port())}",
        f"--allow-websocket-origin=127.0.0.1:{port}",
        ROOT / f"examples/{tool}_app.py",
        "--args",
    ]
    with Python(tmp_path, {}).start(
        "-m", tool, *(["view", "--no-browser"] if tool == "gpuviz" else app), evil.path
    ) as server:
        try:
            lines = server.stdout if tool == "gpuviz" else server.stderr
            screen = visit(next(found[0] for line in lines if (found := re.search(r"http://\S+", line))))
            whole = wait_until(lambda: screen.column("timeline-columns", "x"))[-1]
            screen.drag("timeline", 0.2, 0.4)
            wait_until(lambda: screen.column("timeline-columns", "x")[-1] < whole / 2)
            if tool == "panel":  # Panel itself loads fonts and styles from its CDN.
                screen.outside[:] = [url for url in screen.outside if not re.search(r"cdn\.holoviz|fonts\.g", url)]
        finally:
            server.kill()
