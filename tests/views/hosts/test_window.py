"""A page of its own fills its window, and spends no room on a timeline that it does not have."""

import generated
import pytest
import random_memory
from processes import wait_until

import gpuviz

pytestmark = [pytest.mark.browser, pytest.mark.slow]


def box(screen, label):
    return screen.page.locator(f'[aria-label^="{label}"]').bounding_box()


def ends_at_the_bottom(screen, label, height):
    return (found := box(screen, label)) and height - 30 < found["y"] + found["height"] <= height


def test_the_dashboard_follows_the_windows_height(visit, tmp_path):
    with gpuviz.serve(gpuviz.open(random_memory.write(tmp_path / "run", 1, count=200))) as dashboard:
        screen = visit(dashboard.url, size=(1400, 1300))
        screen.press("Owners")
        for height in (1300, 1000):
            screen.page.set_viewport_size({"width": 1400, "height": height})
            wait_until(lambda: ends_at_the_bottom(screen, "Owners. Up", height))  # noqa: B023


def test_a_page_with_no_memory_gives_the_room_to_its_tab(visit, tmp_path):
    generated.hung(tmp_path / "hung", 4, steps=5, stuck=3)
    screen = visit(gpuviz.open(tmp_path / "hung").export(tmp_path / "a.html").as_uri(), size=(1400, 900))
    wait_until(lambda: ends_at_the_bottom(screen, "Collectives over time", 900))
    assert box(screen, "Collectives over time")["y"] < 230
