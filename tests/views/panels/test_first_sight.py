"""What the header, the timeline and the segment map say with no click, on recordings from real GPUs."""

import io

import numpy as np
import pytest
import traces
from bokeh.events import ButtonClick
from PIL import Image, ImageColor
from playwright.sync_api import expect
from processes import ROOT, wait_until
from screen import frame_of
from traces import MIB

import gpuviz
from gpuviz.analysis.attribution.roles import ROLES, roles_of
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.core import Action
from gpuviz.session.tables.rows import CellRow, FatalRow, Range
from gpuviz.session.tables.step_rows import Step
from gpuviz.units import GIB, SECOND
from gpuviz.views import palette
from gpuviz.views.hosts import thumbnail
from gpuviz.views.screen import Screen
from gpuviz.views.state import viewer

HEALTHY, FAILED = (ROOT / f"tests/data/trained/llama-{name}.gpuviz" for name in ("x1", "x5-oom"))


def drawn(path, **choices):
    screen = Screen(gpuviz.open(path)._run)
    screen.focus.set(**choices)
    screen.draw()
    return screen


def legend_of(screen):
    frame = frame_of(screen, "timeline")
    return {band["name"]: size for band, size in zip(frame["bands"], frame["at_cursor"]["bands"], strict=True) if size}


def share_of_axis(scene, start, end):
    return (scene.seconds(end) - scene.seconds(start)) / (scene.seconds(scene.end) - scene.seconds(scene.start))


def test_every_role_has_a_colour_of_its_own():
    assert palette.ROLE_COLOURS.keys() == set(ROLES) and len(set(palette.ROLE_COLOURS.values())) == len(ROLES)


def test_a_model_is_stacked_by_role_with_the_bytes_at_the_cursor(h100):
    screen = drawn(HEALTHY)
    scene = screen.scene
    assert scene.stack_by == "role" and drawn(h100 / "fragmented_oom.pickle").scene.stack_by == "line"
    assert sum(legend_of(screen).values()) == scene.totals.peak_allocated
    for cursor in scene.edges(7)[1:-1].tolist():
        screen.focus.set(cursor=cursor)
        screen.draw()
        live = live_at(scene.trace, 0, cursor)
        sizes = np.bincount(roles_of(scene.trace).of_blocks(live, 0), live["size"])
        assert legend_of(screen) == {role: size for role, size in zip(ROLES, sizes, strict=False) if size}
        assert screen.scene.columns is scene.columns  # A cursor move samples nothing again.


def test_a_long_recordings_exact_roles_follow_in_the_next_frame(monkeypatch):
    monkeypatch.setattr(viewer, "_EVENTS_JUDGED_AT_ONCE", 0)
    screen = Screen(gpuviz.open(HEALTHY)._run)
    screen.draw(more_to_come=True)
    assert screen.scene.palette.is_provisional and screen.is_behind
    screen.draw(more_to_come=True)
    exact = drawn(HEALTHY)
    assert not screen.is_behind and legend_of(screen) == legend_of(exact)
    assert (screen.scene.columns.stacked == exact.scene.columns.stacked).all()
    assert (frame_of(screen, "segments")["shapes"]["slot"] == frame_of(exact, "segments")["shapes"]["slot"]).all()


def test_a_librarys_line_is_listed_by_its_code():
    captions = [band["caption"] for band in frame_of(drawn(FAILED, stack_by="line"), "timeline")["bands"]]
    assert all(captions) and any(caption.startswith("down_proj(") for caption in captions)


def test_the_work_fills_the_axis():
    scene = drawn(HEALTHY).scene
    assert share_of_axis(scene, scene.trace.notes.steps.rows["time"][0], scene.end) > 0.8
    scene = drawn(FAILED).scene
    ramp = np.diff(scene.columns.allocated) > 0
    assert ramp.mean() > 0.3 and scene.columns.allocated.max() == scene.totals.peak_allocated


@pytest.mark.parametrize("in_a_cell", [False, True])
def test_building_a_model_and_printing_a_traceback_are_folded(tmp_path, monkeypatch, in_a_cell):
    oom, end = (traces.START + seconds * SECOND for seconds in (11, 20))
    notes = [FatalRow(oom + 1), *[CellRow(1, ""), Range(1, "cell", 1, traces.START, end)] * in_a_cell]
    monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + notes)
    building = [(1 + n * 10**5, Action.ALLOC, (n + 1) * MIB, MIB, 4) for n in range(100)]
    forward = [(10**7 + n * 10**4, Action.ALLOC, (n + 200) * MIB, MIB, 1) for n in range(100)]
    failing = [(11 * 10**6, Action.OOM, 0, GIB, 1), (20 * 10**6, Action.FREE_REQUESTED, MIB, MIB, 4)]
    traces.write(tmp_path / "a.gpuviz", building + forward + failing)
    scene = drawn(tmp_path / "a.gpuviz").scene
    assert len(scene.scale.folds) == 2 and share_of_axis(scene, oom - SECOND, oom) > 0.9


def test_show_zooms_to_the_step_that_ran_out(tmp_path, monkeypatch):
    ends = [traces.START + n * SECOND for n in range(1, 101)]
    notes = [*(Step(end, end - 1) for end in ends), FatalRow(oom := ends[-1] + SECOND // 2)]
    monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + notes)
    rows = [(1, Action.SEGMENT_ALLOC, MIB, 20 * MIB, 0), (2, Action.ALLOC, MIB, MIB, 1)]
    traces.write(tmp_path / "a.gpuviz", [*rows, (100_500_000, Action.OOM, 0, GIB, 1)])
    screen = drawn(tmp_path / "a.gpuviz")
    screen.focus.go_to(screen.scene.problem)
    screen.draw()
    assert share_of_axis(screen.scene, ends[-1], oom) > 0.9 and frame_of(screen, "segments")["failed"] == GIB


def test_one_step_is_a_typical_one_with_its_phases():
    screen = drawn(HEALTHY)
    (button := screen.root.select_one({"name": "one-step"}))._trigger_event(ButtonClick(button))
    screen.draw()
    scene, frame = screen.scene, frame_of(screen, "timeline")
    ends = scene.trace.notes.steps.rows["time"]
    start, end = ends[(ends > scene.start) & (ends < scene.end)]
    assert end - start == np.sort(np.diff(ends))[(len(ends) - 2) // 2]
    names, *edges = zip(*frame["phases"], strict=True)
    assert names == ("forward", "backward", "optimizer") and (np.diff(np.ravel(edges, "F")) >= 0).all()
    assert frame["at_cursor"]["allocated"] == frame["allocated"].max()
    assert not drawn(FAILED).root.select_one({"name": "one-step"}).visible


def test_the_header_the_limit_and_the_finding_agree():
    screen = drawn(FAILED)
    header, (device,) = frame_of(screen, "header"), gpuviz.open(FAILED).report()["devices"]
    assert header["name"] == FAILED.name and len(header["problems"]) == 1
    names = "allocated", "peak_allocated", "reserved", "peak_reserved"
    assert [size for _, size in header["totals"]] == [device[name] for name in names]
    assert header["capacity"]["bytes"] == frame_of(screen, "timeline")["limit"] == screen.scene.problem.details["limit"]


def test_the_map_opens_on_the_refused_request_and_names_what_keeps_each_segment(h100):
    screen = drawn(h100 / "fragmented_oom.pickle")
    frame = frame_of(screen, "segments")
    assert (frame["failed"], frame["holes"]["largest"][0]["size"]) == (512 * MIB, 192 * MIB)
    assert [(each["size"], each["blocks"], each["place"]) for each in frame["keepers"]] == [
        (64 * MIB, 1, "record.py:59")
    ] * 7
    screen.focus.set(cursor=screen.scene.totals.peak_at)
    screen.draw()
    assert frame_of(screen, "segments")["failed"] is None and not frame_of(screen, "segments")["keepers"]


def test_a_large_block_is_named_by_its_tensor_and_its_details_give_its_role():
    screen = drawn(ROOT / "tests/data/trained/llama-x2.gpuviz")
    layout, roles = screen.scene.layout, set()
    for each in frame_of(screen, "segments")["named"]:
        screen.focus.select(block=layout.blocks[each["block"]])
        screen.draw()
        block = frame_of(screen, "segments")["block"]
        assert each["text"] == (block["tensor"] or block["owner"]["module"] or block["owner"]["place"])
        roles.add(block["role"])
    assert {"parameters", "optimizer state"} <= roles


def test_the_saved_picture_has_no_background_and_each_band_its_own_colour(h100):
    screen = drawn(h100 / "leak.pickle", width=thumbnail.RIGHT - thumbnail.LEFT)
    keys = thumbnail.legend(screen.scene, screen.scene.columns)
    assert len({key.text for key in keys}) == len({key.slot for key in keys}) == 8
    assert sum(key.at_peak for key in keys) == screen.scene.totals.peak_allocated
    image = Image.open(io.BytesIO(thumbnail.png(screen.viewer.run))).convert("RGBA")
    assert image.getpixel((0, 0))[3] == 0
    for index, key in enumerate(keys):
        swatch = image.getpixel((thumbnail.LEFT + 5, thumbnail.LEGEND_TOP + index * thumbnail.LINE_PX + 8))
        assert swatch == ImageColor.getcolor(palette.OWNERS[key.slot], "RGBA")


@pytest.mark.browser
def test_a_refused_request_is_drawn_to_scale_and_a_click_finds_it(visit, h100):
    with gpuviz.serve(gpuviz.open(h100 / "fragmented_oom.pickle")) as dashboard:
        screen = visit(dashboard.url)
        wait_until(lambda: "512 MiB requested" in screen.column("segment-labels", "text"))
        request, hole = screen.column("segment-request", "right")
        assert request / hole == pytest.approx(512 / 192) and screen.column("segment-frames", "right")[0] == (
            pytest.approx(request / 2, rel=0.01)
        )
        assert screen.column("segment-rows", "text") == ["failed allocation", "largest hole", *["256 MiB"] * 7]
        assert len(screen.column("segment-pointers", "x")) == 7
        screen.press("Peak")
        wait_until(lambda: not screen.column("segment-request", "right"))
        screen.page.mouse.click(*screen.point("timeline", 0.993, 0.5))
        expect(screen.widget().locator(".legend")).to_contain_text("At the OOM448 MiB")


@pytest.mark.browser
def test_narrow_steps_make_no_comb_and_a_zoom_keeps_the_axis_at_zero(visit, tmp_path, monkeypatch):
    steps = [Step(end, end - 1) for end in (traces.START + (n + 1) * 10**6 for n in range(170))]
    monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + steps)
    life = (100, Action.ALLOC), (300, Action.FREE_REQUESTED), (300, Action.FREE_COMPLETED)
    rows = [(n * 1000 + at, action, 900 * MIB, 100 * MIB, 1) for n in range(170) for at, action in life]
    traces.write(tmp_path / "a.gpuviz", [(1, Action.ALLOC, MIB, 400 * MIB, 4), *rows])
    screen = visit(gpuviz.open(tmp_path / "a.gpuviz").export(tmp_path / "a.html").as_uri())
    screen.point("timeline", 0.5, 0.5)
    wait_until(lambda: set(screen.column("timeline-columns", "allocated")[10:-10]) == {500 * MIB})
    screen.drag("timeline", 0.5, 0.55)
    wait_until(lambda: set(screen.column("timeline-columns", "allocated")) == {400 * MIB, 500 * MIB})
    assert screen.column("timeline-singles", "block") and screen.model("timeline", "[m.y_range.start]") == [0]
