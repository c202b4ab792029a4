"""The Steps tab in a browser, on four ranks of a real GPU job in which rank 2 loads its data slowly."""

import pytest
from playwright.sync_api import expect
from processes import ROOT

import gpuviz

pytestmark = pytest.mark.browser


def test_all_ranks_gives_each_ranks_parts_and_its_time_in_collectives(visit):
    with gpuviz.serve(gpuviz.open(ROOT / "examples/guide/recordings/late")) as dashboard:
        screen = visit(dashboard.url)
        screen.press("Steps")
        screen.press("All ranks")
        table = screen.page.locator(".rank-steps")
        expect(table.locator(".bar")).to_have_count(4)
        figures = table.locator(".figure").all_inner_texts()
        assert figures[:3] == ["length", "in collectives", "waiting for ranks"]
        times = [float(figure.removesuffix(" ms")) for figure in figures[3:]]
        rows = list(zip(times[::3], times[1::3], times[2::3], strict=True))
        assert all(length > in_collectives > waiting for length, in_collectives, waiting in rows)
        assert [waiting > length / 2 for length, _, waiting in rows] == [True, True, False, True]
        widest = [
            max(bar.locator("i").all(), key=lambda part: part.bounding_box()["width"]).get_attribute("title")
            for bar in table.locator(".bar").all()
        ]
        assert [title.partition(" ms ")[2] for title in widest] == [
            "backward",
            "backward",
            "in a DataLoader",
            "backward",
        ]
