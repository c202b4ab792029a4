"""A notebook's idle time is folded, and nothing else is."""

import random

import numpy as np
import pytest
import traces
from growing import GrowingJob
from hypothesis import given
from hypothesis import strategies as st

import gpuviz
from gpuviz.analysis.blocks.folds import TimeScale
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.core import Action
from gpuviz.session.tables.rows import CellRow, Range
from gpuviz.units import MIB, SECOND
from gpuviz.views.state.viewer import Viewer


def scene_of(path):
    return Viewer(gpuviz.open(path)._run).scene()


@pytest.mark.parametrize("finished", [False, True])
def test_the_work_fills_the_axis_and_keeps_its_detail(tmp_path, finished):
    job = GrowingJob(tmp_path, random.Random(1), ranks=1)
    cells = [job.run_cell(idle) for idle in (0, 600, 0, 3600, 45)]
    if finished:
        job.end()
    scene = scene_of(tmp_path)
    assert scene.scale.folds == tuple((cells[n - 1][1], cells[n][0]) for n in (1, 3, 4))
    work = sum(scene.seconds(end) - scene.seconds(start) for start, end in cells)
    assert work > 0.85 * (scene.seconds(scene.end) - scene.seconds(scene.start))
    columns, edges = scene.columns, scene.edges(len(scene.columns.time))
    assert len(set(columns.allocated)) > 100 and columns.allocated.max() == scene.totals.peak_allocated
    for time, allocated, right in zip(columns.time, columns.allocated, edges[1:], strict=True):
        assert not time or (time <= right and allocated == live_at(scene.trace, 0, time)["size"].sum())


@pytest.mark.parametrize("case", ["a script", "a thread that works between cells"])
def test_a_silence_that_is_not_idleness_is_not_folded(tmp_path, monkeypatch, case):
    seconds = [0, 100] if case == "a script" else range(101)
    cells = [
        CellRow(1, ""),
        *(Range(n, "cell", n, *(traces.START + (99 * n + edge) * SECOND for edge in (0, 1))) for n in (0, 1)),
    ]
    monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + cells * (case != "a script"))
    traces.write(tmp_path / "a.gpuviz", [(1 + n * 10**6, Action.ALLOC, (n + 1) * MIB, MIB, 1) for n in seconds])
    assert scene_of(tmp_path / "a.gpuviz").scale.folds == ()


def test_an_overview_resolves_short_bursts(tmp_path):
    rows = [(time + 10**9 * (index // 1000), *rest) for index, (time, *rest) in enumerate(traces.random_rows(0, 3000))]
    traces.write(tmp_path / "a.gpuviz", rows)
    (trace,) = gpuviz.open(tmp_path / "a.gpuviz")._run.traces
    assert 32 <= len(trace.all_chunks()[0].overviews[0].levels) <= 256


@given(st.lists(st.integers(2 * SECOND, 10**13), min_size=2, max_size=8), st.integers(-SECOND, 10**14))
def test_positions_and_times_convert_both_ways(lengths, elapsed):
    edges = (traces.START + np.cumsum(lengths)).tolist()
    scale = TimeScale(traces.START, tuple(zip(edges[::2], edges[1::2], strict=False)), SECOND)
    assert abs(scale.time(scale.position(traces.START + elapsed)) - traces.START - elapsed) < 1000
    assert all(scale.position(end) - scale.position(start) == SECOND for start, end in scale.folds)
