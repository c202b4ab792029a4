"""What the views draw, against the slow and obvious way."""

import random

import numpy as np
import pytest
import traces
from bokeh.events import ButtonClick
from hypothesis import given
from hypothesis import strategies as st
from processes import wait_until
from screen import frame_of

import gpuviz
from gpuviz.analysis.attribution.module_names import fold
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.blocks import addresses, timeline
from gpuviz.analysis.blocks.lifetimes import LIVE, layout_at
from gpuviz.api import export_run
from gpuviz.core import Action
from gpuviz.session.trace import Trace
from gpuviz.units import format_size, parse_size
from gpuviz.views.panels import download
from gpuviz.views.panels.memory.timeline import STACKINGS
from gpuviz.views.screen import Screen


@pytest.fixture
def recording(tmp_path, small_chunks):
    events = traces.write(tmp_path / "a.gpuviz", traces.random_rows(4, 6000), finish=False)
    return Trace(tmp_path / "a.gpuviz"), events, *traces.levels(events)


@given(st.integers(0, 5998), st.integers(1, 6000), st.sampled_from([50, 400, 900]))
def test_every_column_is_a_real_moment_and_no_spike_is_lost(recording, first, length, count):
    trace, _, times, by_owner = recording
    last = min(first + length, len(times) - 1)
    grouping = owners_of(trace).grouping("line")
    columns = timeline.columns(trace, 0, grouping, int(times[first]), int(times[last]), count, 7)
    true = by_owner[np.maximum(np.searchsorted(times, columns.time, "right") - 1, 0)]
    assert (columns.allocated == true.sum(axis=1)).all()
    owners = [int(grouping.names[group].partition(":")[2]) for group in columns.groups]
    assert (columns.stacked == true[:, owners]).all()
    inside = by_owner[first : last + 1].sum(axis=1)
    replayed = timeline.chunks_spanned(trace, 0, int(times[first]), int(times[last])) == 1 and count > 200
    # An overview's bin may straddle the window's edge; one bin is 1/64 of a chunk.
    assert columns.allocated.max() >= (inside.max() if replayed else inside[60:-60].max(initial=0))


def test_the_whole_run_shows_its_exact_peak(recording):
    trace, _, times, by_owner = recording
    columns = timeline.columns(trace, 0, owners_of(trace).grouping("phase"), trace.start, int(times[-1]), 30, 7)
    assert columns.allocated.max() == by_owner.sum(axis=1).max()
    assert (columns.stacked.sum(axis=1) == columns.allocated).all()


def test_chunks_that_share_a_column_are_drawn_from_their_peaks(recording):
    trace, _, times, by_owner = recording
    columns = timeline.columns(
        trace, 0, grouping := owners_of(trace).grouping("line"), trace.start, int(times[-1]), 5, 7
    )
    true = by_owner[np.searchsorted(times, columns.time, "right") - 1]
    owners = [int(grouping.names[group].partition(":")[2]) for group in columns.groups]
    assert (columns.stacked == true[:, owners]).all() and columns.allocated.max() == by_owner.sum(axis=1).max()


def test_a_close_zoom_across_two_chunks_is_exact_on_both_sides(recording):
    trace, _, times, by_owner = recording
    edge = int(np.searchsorted(times, trace.chunks(0)[0][3]))
    start, end = int(times[edge - 8]), int(times[edge + 25])
    columns = timeline.columns(trace, 0, owners_of(trace).grouping("line"), start, end, 400, 7)
    column_of = (times - start) * 400 // (end - start + 1)
    for index in range(edge - 8, edge + 25):
        assert (
            columns.allocated[column_of[index] :][:2].max()
            >= by_owner[np.searchsorted(times, times[index], "right") - 1].sum()
        )


def test_damage_in_a_large_file_is_found_when_that_part_is_needed(recording, monkeypatch):
    monkeypatch.setattr("gpuviz.session.trace.CHECKED_AT_ONCE", 0)
    (starts, chunks), data = recording[0].chunks(0), bytearray(recording[0].path.read_bytes())
    data[chunks[5].end - 20] ^= 1
    (path := recording[0].path.with_name("damaged.gpuviz")).write_bytes(data)
    assert "is damaged" in gpuviz.open(path).report()["warnings"][0]
    screen = Screen(gpuviz.open(path)._run, ["segments"])
    screen.focus.set(cursor=starts[5] + 1)
    screen.draw()
    assert "is damaged" in frame_of(screen, "header")["notices"][0]


def test_the_address_picture_agrees_with_the_map(recording):
    trace, _, times, _ = recording
    start, end = int(times[1000]), int(times[1500])
    picture = addresses.picture(trace, 0, start, end, start, (200, 40), lambda blocks: np.zeros(len(blocks), int))
    for column in range(40):
        layout = layout_at(trace, 0, start + int((column + 0.5) * (end - start) / 40))
        states = layout.state[np.searchsorted(layout.blocks["address"], picture.addresses, "right") - 1]
        assert (
            picture.pixels[:, column] == np.array([addresses.FIRST_COLOUR, addresses.PENDING, addresses.FREE])[states]
        ).all()


def test_a_frame_is_bounded_however_many_blocks_are_live(tmp_path):
    rows = [(1, Action.SEGMENT_ALLOC, n << 21, 1 << 21, 0) for n in range(1, 40)]
    rows += [(2 + n, Action.ALLOC, (1 << 21) + n * 1024, 512, n % 12 + 1) for n in range(60_000)]
    traces.write(tmp_path / "a.gpuviz", rows, batch=20_000)
    screen = Screen(gpuviz.open(tmp_path / "a.gpuviz")._run)
    screen.draw(everything=True)
    shapes = frame_of(screen, "segments")["shapes"]
    assert len(shapes["size"]) <= 4000 and shapes["size"].sum() == 39 << 21


def test_the_map_is_drawn_again_only_when_it_must_be(recording):
    trace, _, times, _ = recording
    screen, choose, redrawn = Screen(gpuviz.open(trace.path)._run), random.Random(0), set()
    screen.draw()
    source = screen.root.select_one({"name": "segments-frame"})
    for _ in range(40):
        window = tuple(sorted(choose.sample(times.tolist(), 2)))
        name, value = choose.choice([("window", window), ("cursor", window[0]), ("stack_by", choose.choice(STACKINGS))])
        before = source.data
        screen.focus.set(**{name: value})
        screen.draw()
        redrawn.add((name, source.data is not before))
        shapes, layout = frame_of(screen, "segments")["shapes"], layout_at(trace, 0, screen.scene.cursor)
        assert shapes["size"].tolist() == layout.blocks["size"].tolist()
        assert (shapes["slot"] == screen.scene.slots(layout.blocks))[layout.state == LIVE].all()
    assert ("window", False) in redrawn


def test_in_a_notebook_a_large_export_is_saved_and_not_sent(recording, tmp_path, monkeypatch):
    monkeypatch.setattr(download, "LARGEST_IN_A_NOTEBOOK", 1000)
    screen = Screen(gpuviz.open(recording[0].path)._run, ["findings"], export_run)
    screen.save_large_exports_in(tmp_path)
    (menu := screen.root.select_one({"name": "export"})).value = ".gpuviz"
    (button := screen.root.select_one({"name": "download"}))._trigger_event(ButtonClick(button))
    wait_until(lambda: screen.draw() or not screen.can_change)
    assert (
        f"saved as {tmp_path}/a-1.gpuviz" in frame_of(screen, "header")["notices"][0] and not menu.tags[0].data["name"]
    )
    assert gpuviz.open(tmp_path / "a-1.gpuviz").report()["devices"][0]["events"] == 6000


def test_unknown_views_are_refused(recording):
    with pytest.raises(gpuviz.GpuvizError, match="timeline"):
        gpuviz.show(gpuviz.open(recording[0].path), views=["timelines"])


def test_names_and_sizes():
    assert [fold(name) for name in ("h.3.mlp", "layers.10.experts.2.w1", "net.0", "conv2.bn")] == [
        "h.*.mlp", "layers.*.experts.*.w1", "net.0", "conv2.bn",
    ]  # fmt: skip
    assert [parse_size(size) for size in ("20GiB", "1.5 GB", "2m", 77, 1e9)] == [
        20 << 30,
        1_500_000_000,
        2 << 20,
        77,
        10**9,
    ]
    assert [format_size(size) for size in (0, 1536, 700 << 20, None)] == ["0 B", "1.5 KiB", "700 MiB", "unknown"]
