"""The rows that a driver's readings of utilisation become."""

import itertools

import pytest

from gpuviz.capture import clock
from gpuviz.capture.samplers.driver import Activity, Reading
from gpuviz.capture.samplers.utilisation import UtilisationLog
from gpuviz.units import SECOND


class Driver:
    """It has two readings for each second."""

    def activity(self, device):
        return Activity([Reading(SECOND // 2, 20), Reading(0, 60)], 0)


@pytest.fixture
def after_a_second(monkeypatch):
    log, seconds = UtilisationLog(), itertools.count(1000)

    def rows(steps):
        now = next(seconds) * SECOND
        monkeypatch.setattr(clock, "now", lambda: now)
        return log.rows(Driver(), {0: {}}, steps, urgent=False)

    return rows


def test_a_pause_writes_nothing_and_is_averaged_when_steps_resume(after_a_second):
    first = after_a_second(steps=1)
    assert [(row.time - row.start, row.percent) for row in first] == [(SECOND // 2, 20), (SECOND // 2, 60)]
    last = after_a_second(steps=1)  # These cover the end of the step.
    assert last and not any(after_a_second(steps=1) for _ in range(1000))
    rows = after_a_second(steps=2)
    assert len(rows) < 100 and rows[0].percent == 40 and rows[-1].percent == 60
    assert [row.start for row in rows] == [last[-1].time, *(row.time for row in rows[:-1])]
