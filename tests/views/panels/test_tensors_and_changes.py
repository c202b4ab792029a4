"""The screen says what blocks hold, which findings are problems, and what a change to the job would do."""

import pytest
import traces
from screen import frame_of
from truth import MIB

import gpuviz
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.core import Action
from gpuviz.session.tables import facts, rows
from gpuviz.views.screen import Screen
from gpuviz.views.state import forecasts


def drawn(session, **choices):
    screen = Screen(session._run)
    screen.focus.set(**choices)
    screen.draw(everything=True)
    return screen


def test_owners_blocks_and_layers_agree_with_the_tables(trained):
    screen = drawn(trained, panes={"owners": 2})
    at, frame = screen.scene.cursor, frame_of(screen, "owners")
    live = [row for row in trained.allocations(start=at, end=at).to_pylist() if row["freed_at"] != at]
    largest = max(live, key=lambda row: row["size"])
    form = f"{largest['dtype']} {largest['shape']}"
    alike = sum(row["size"] for row in live if f"{row['dtype']} {row['shape']}" == form)
    assert sum(owner["tensors"].get(form, 0) for owner in frame["owners"]) == alike
    parameters = sum(row["size"] for row in live if row["role"] == "parameters")
    assert sum(size for _, role, size in frame["layers"] if role == "parameters") == parameters

    blocks = live_at(screen.scene.trace, screen.scene.device, at)
    screen.focus.select(block=blocks[blocks["address"] == largest["address"]][0])
    screen.draw(everything=True)
    assert [frame_of(screen, "owners")["block"][key] for key in ("tensor", "operator")] == [form, largest["operator"]]


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("twice the batch", {"batch_scale": 2}),
        ("SGD", {"optimizer": "sgd"}),
        ("checkpoint the layers", {"checkpoint": "blocks.*"}),
    ],
)
def test_the_menu_draws_what_the_api_predicts(trained, name, change):
    screen, expected = drawn(trained, what_if=name), trained.what_if(**change)
    assert frame_of(screen, "timeline")["prediction"]["peak_allocated"] == [expected["low"], expected["high"]]
    assert max(screen.root.select_one({"name": "predicted"}).data["reserved"]) == expected["peak_allocated"]


def test_a_change_that_does_not_apply_says_why(tmp_path):
    traces.write(tmp_path / "a.gpuviz", [(1, Action.SEGMENT_ALLOC, MIB, 2 * MIB, 0), (2, Action.ALLOC, MIB, 512, 4)])
    (trace,) = gpuviz.open(tmp_path / "a.gpuviz")._run.traces
    assert forecasts.forecast(trace, 0, "checkpoint the layers").startswith("No repeated layers")
    assert "SGD" not in forecasts.choices(trace, 0)


def test_the_screen_opens_on_the_rank_that_ran_out(tmp_path):
    for rank, refused in enumerate([[], [(10**6, Action.OOM, 0, 1 << 30, 2)]]):
        traces.write(tmp_path / f"{rank}.gpuviz", [*traces.random_rows(rank, 50), *refused], rank=rank)
    screen = drawn(gpuviz.open(tmp_path))
    assert screen.scene.trace.rank == 1 and "out of memory" in frame_of(screen, "header")["problems"][0].lower()


def test_a_hint_stays_out_of_the_banner(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "names", lambda names=traces.names: [*names(), *facts.info_rows(succeeded=True)])
    traces.write(tmp_path / "a.gpuviz", [*traces.random_rows(0, 50), (10**6, Action.OOM, 0, 1 << 30, 2)])
    screen = drawn(gpuviz.open(tmp_path / "a.gpuviz"))
    assert frame_of(screen, "header")["problems"] == []
    assert {each["is_problem"] for each in frame_of(screen, "findings")["findings"]} == {False}


def test_a_graphs_pool_is_not_counted_as_cache(tmp_path, monkeypatch):
    monkeypatch.setattr(traces, "names", lambda names=traces.names: [*names(), rows.Origin(1, 7, 0, 1, 0)])
    traces.write(tmp_path / "a.gpuviz", [(1, Action.SEGMENT_ALLOC, MIB, 2 * MIB, 0), (2, Action.ALLOC, MIB, 512, 4)])
    ledger = frame_of(drawn(gpuviz.open(tmp_path / "a.gpuviz")), "owners")["ledger"]
    assert ledger["pooled"] == ledger["cached"] == 2 * MIB - 512
