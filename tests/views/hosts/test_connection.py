"""The screen over a link that is slow, is cut or goes dead, and while it exports."""

import json
import os
import random
import re
import threading
import time
from pathlib import Path

import pytest
from growing import GrowingJob
from playwright.sync_api import expect
from processes import ROOT, Python, free_port, wait_until
from proxy import Proxy
from screen import frame_number

import gpuviz
from gpuviz import api

pytestmark = pytest.mark.browser


@pytest.fixture
def running(tmp_path):
    """The folder of a job that goes on for as long as the test does."""
    job, stop = GrowingJob(folder := tmp_path / "job", random.Random(0)), threading.Event()
    job.run_cell()

    def work():
        while not stop.wait(0.3):
            job.run_cell()

    (thread := threading.Thread(target=work)).start()
    yield folder
    stop.set()
    thread.join()
    job.end()


def moves(screen):
    """It gets several frames, so each is being acknowledged. A wait gives up long before a lost frame used to."""
    for _ in range(3):
        end = wait_until(lambda: screen.column("timeline-columns", "x"))[-1]
        wait_until(lambda: screen.column("timeline-columns", "x")[-1:] > [end])  # noqa: B023


def is_zoomed(screen):
    return json.loads(screen.model("timeline-frame", "m.data.json[0]") or "{}").get("zoomed")


def test_over_a_slow_link_it_moves_at_once_and_carries_on_after_a_cut(visit, running):
    with gpuviz.serve(gpuviz.open(running, follow=True)) as dashboard, Proxy(dashboard.port, 0.2, 2e6) as proxy:
        moves(screen := visit(proxy.through(dashboard.url)))
        screen.page.reload()
        moves(screen)
        screen.drag("timeline", 0.2, 0.4)
        wait_until(lambda: is_zoomed(screen))
        with proxy.cut():
            expect(screen.page.get_by_role("status")).to_contain_text("Reconnecting")
            expect(screen.widget()).to_contain_text("disconnected")
            time.sleep(2)
        expect(screen.widget()).to_contain_text("running")
        expect(screen.widget()).not_to_contain_text(re.compile("Reconnecting|disconnected"))
        wait_until(lambda: is_zoomed(screen))
        screen.press("Show all")
        moves(screen)


@pytest.mark.release
def test_it_outlives_a_link_that_goes_dead_unannounced_and_a_new_server(visit, running):
    options = {"token": "sesame", "port": free_port()}
    with Proxy(options["port"], 0.05) as proxy:
        with gpuviz.serve(gpuviz.open(running, follow=True), **options) as dashboard:
            moves(screen := visit(proxy.through(dashboard.url)))
            proxy.stall()
            moves(screen)
        expect(screen.widget()).to_contain_text("Reconnecting")
        with gpuviz.serve(gpuviz.open(running, follow=True), **options):
            expect(screen.widget()).to_contain_text("running")
            moves(screen)


@pytest.mark.release
def test_a_users_own_app_moves_at_once_over_a_slow_link_and_after_a_cut(visit, running, tmp_path):
    with Proxy(port := free_port(), 0.4) as proxy:
        origin = f"--allow-websocket-origin={proxy.url.removeprefix('http://')}"
        app = ["serve", "--address=127.0.0.1", f"--port={port}", origin, ROOT / "examples/bokeh_app.py"]
        with Python(tmp_path, {}).start("-m", "bokeh", *app, "--args", running) as server:
            try:
                next(line for line in server.stderr if "http://" in line)
                moves(screen := visit(f"{proxy.url}/bokeh_app"))
                with proxy.cut():
                    time.sleep(2)
                moves(screen)
                with screen.page.expect_download():
                    screen.export("Recording (.gpuviz)")
            finally:
                server.kill()


def test_no_key_downloads_anything_until_the_choice_is_confirmed(visit, trained):
    with gpuviz.serve(trained) as dashboard:
        screen, downloads = visit(dashboard.url, (700, 900)), []
        screen.page.on("download", lambda download: downloads.append(download.suggested_filename))
        (menu := screen.widget().locator("select", has_text="Export")).focus()
        before = frame_number(screen)
        screen.page.keyboard.press("ArrowDown")
        wait_until(lambda: frame_number(screen) > before)  # Python has seen the choice.
        screen.page.keyboard.type("Red", delay=100)
        screen.page.keyboard.press("ArrowDown")
        expect(menu).to_have_value("Redacted: Recording (.gpuviz)")
        expect(menu).to_be_enabled()
        with screen.page.expect_download() as download:
            screen.page.keyboard.press("Tab")
            screen.page.keyboard.press("Enter")
        assert gpuviz.open(download.value.path()).report()["devices"][0]["events"]
        expect(menu).to_have_value("Export")
        expect(screen.widget().get_by_text("Download")).to_be_hidden()
        assert downloads == ["redacted.gpuviz"]


def export_when_let(run, path, *, redact):
    """The real export, with the run's lock held until the test lets it go on."""
    with run.lock:
        (run.path / ".pid").write_text(f"{os.getpid()} {path.parent}")
        path.with_name("so far").write_bytes(bytes(2048))
        while not (run.path / ".go").exists():
            time.sleep(0.05)
        return api.export_run(run, path, redact=redact)


@pytest.mark.slow
def test_an_export_shows_its_progress_to_one_viewer_and_holds_up_neither(visit, running, monkeypatch):
    monkeypatch.syspath_prepend(Path(__file__).parent)
    monkeypatch.setattr(api, "export_run", export_when_let)
    with gpuviz.serve(gpuviz.open(running, follow=True)) as dashboard, Proxy(dashboard.port) as proxy:
        exporter, other = visit(proxy.through(dashboard.url)), visit(dashboard.url)
        exporter.export("Perfetto trace (.json)")
        expect(exporter.widget()).to_contain_text(re.compile(r"Exporting job.json … \d+ s, 2 KiB written"))
        exporter.press("Cancel export")
        expect(exporter.widget()).not_to_contain_text("Exporting")
        pid, folder = (running / ".pid").read_text().split(" ", 1)
        assert not Path(f"/proc/{pid}").exists() and not Path(folder).exists()

        exporter.export("Recording (.gpuviz)")
        expect(exporter.widget()).to_contain_text("2 KiB written")
        moves(exporter)
        moves(other)
        expect(other.widget()).not_to_contain_text(re.compile("Exporting|disconnected"))
        with exporter.page.expect_download() as download, proxy.cut():
            (running / ".go").touch()
            time.sleep(1)
        assert len(gpuviz.open(download.value.path()).report()["processes"]) == 2
        expect(exporter.widget()).not_to_contain_text("Exporting")
