"""When a rank uploads, and what a reader makes of files that are so far behind."""

import random
import socket

import pytest
from generated import MS, START, Rank

import gpuviz
from gpuviz.recording.upload.activity import Activity
from gpuviz.recording.upload.schedule import LONGEST_LAG, Schedule
from gpuviz.session.run import Run
from gpuviz.session.status import process_statuses
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.step_rows import Step

S = 1000 * MS
UNUSED_PID = 1 << 23  # Linux gives none this high.


def uploads(works_at, seconds=300, *, succeeded=True):
    schedule, times = Schedule(), []
    for now in range(seconds):
        if works_at(now):
            schedule.note_work()
        if schedule.is_due(now):
            schedule.note_attempt(now, succeeded=succeeded)
            times.append(now)
    return times


def test_uploads_follow_the_work():
    assert uploads(lambda now: True, 20) == [0, 6, 12, 18]
    assert uploads(lambda now: now in (3, 100), 150) == [0, 6, 18, 48, 78, 100, 112, 142]
    assert uploads(lambda now: True, 125, succeeded=False) == [0, 6, 18, 36, 60, 90, 120]


def test_heartbeats_samples_and_the_end_of_a_chunk_are_not_work(tmp_path):
    rank = Rank(tmp_path, 0, {"all": [0, 1]})
    activity = Activity(rank.writer.path)
    rank.calls("all", 1, MS, 0)
    assert activity.has_new_work() and not activity.has_new_work()
    for second in range(1000):
        rank.writer.beat(START + second * S)
        rank.writer.notes(info_rows(where_since=second))
        rank.writer.end_chunk_if_full(START + second * S)
    assert not activity.has_new_work()
    rank.writer.notes([Step(START, START, 1)])
    assert activity.has_new_work()


def at(monkeypatch, second):
    monkeypatch.setattr("time.time_ns", lambda: START + int(second * S))


def status(folder):
    return process_statuses(Run.open(folder, follow=True))[0].state


@pytest.mark.parametrize(("host", "in_the_end"), [("elsewhere", "disconnected"), (socket.gethostname(), "killed")])
def test_an_idle_rank_is_running_until_its_upload_is_overdue(tmp_path, monkeypatch, host, in_the_end):
    Rank(tmp_path, 0, {}, host=host, pid=UNUSED_PID, upload_lag=LONGEST_LAG).break_off(5 * S)
    for second, expected in ((40, "running"), (60, in_the_end)):
        at(monkeypatch, second)
        assert status(tmp_path) == expected


@pytest.mark.parametrize(("ending", "expected"), [("break_off", "killed"), ("close", "finished")])
def test_the_uploader_notes_a_kill(tmp_path, monkeypatch, ending, expected):
    getattr(Rank(tmp_path, 0, {}, upload_lag=LONGEST_LAG), ending)(5 * S)
    Activity(tmp_path / "rank0.gpuviz").note_a_kill()
    at(monkeypatch, 6)
    assert status(tmp_path) == expected


def hangs_seen(folder, monkeypatch, second, *, files_end, arrivals):
    """Ranks on one host meet once at the start, and then at `arrivals`. Each file is as its last upload left it."""
    folder.mkdir()
    over = max(arrivals)
    for rank, (end, came) in enumerate(zip(files_end, arrivals, strict=True)):
        recording = Rank(folder, rank, {"all": range(len(arrivals))}, upload_lag=LONGEST_LAG)
        recording.calls("all", 1, MS, 2 * MS)
        if came <= end:
            recording.calls("all", 2, int(came * S), int(over * S) + MS if over < end else 0)
        recording.break_off(int(end * S))
    at(monkeypatch, second)
    return [
        (each["ranks"], each["cause"]) for each in gpuviz.open(folder).report()["findings"] if each["kind"] == "hang"
    ]


@pytest.mark.parametrize("seed", range(6))
def test_only_the_absent_rank_is_blamed_whenever_the_ranks_upload(tmp_path, monkeypatch, seed):
    choose = random.Random(seed)
    arrivals = [40, 40 + choose.randrange(7), 40 + choose.randrange(7), 10**6]
    earlier = [choose.randrange(1, 40) for _ in arrivals]
    times = [uploads(lambda now, moments=moments: now in moments) for moments in zip(arrivals, earlier, strict=True)]
    for second in range(40, 130, 3):
        files_end = [max(time for time in own if time <= second) + 0.5 for own in times]
        found = hangs_seen(tmp_path / str(second), monkeypatch, second + 1, files_end=files_end, arrivals=arrivals)
        assert found == [([3], "alive")] or (not found and second < 40 + 8 + 30), (second, files_end)


@pytest.mark.parametrize(("second", "expected"), [(75, []), (90, [([1], "silent")]), (150, [([1], "dead")])])
def test_a_rank_whose_uploads_stop_is_named_once_they_are_overdue(tmp_path, monkeypatch, second, expected):
    found = hangs_seen(tmp_path / "run", monkeypatch, second, files_end=[second, 38], arrivals=[40, 10**6])
    assert found == expected
