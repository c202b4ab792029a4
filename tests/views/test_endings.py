"""The screen says how a job ended, and what a recording does not know."""

import json
import random
import signal
import time

import numpy as np
import pytest
import traces
from growing import GrowingJob
from processes import wait_until

import gpuviz
from gpuviz.cli import arguments
from gpuviz.core import EVENT, PINNED, Action
from gpuviz.session.status import COPIED_AFTER_A_KILL
from gpuviz.session.tables.facts import InfoRow
from gpuviz.session.tables.rows import PinnedSample
from gpuviz.units import MIB, SECOND
from gpuviz.views.screen import Screen


def shown(screen, panel="header"):
    screen.viewer.run.catch_up()
    screen.draw(everything=panel != "header")
    return json.loads(screen.root.select_one({"name": f"{panel}-frame"}).data["json"][0])


JOB = """
import gpuviz, sys, time
gpuviz.record(sys.argv[1])
print(flush=True)
exec(sys.argv[2])
"""


def test_each_way_to_end(cpu, tmp_path):
    """The jobs import no torch, so that they start quickly."""
    cases = {"ends": "pass", "fails": "int('ten')", "KILL": "time.sleep(99)", "TERM": "time.sleep(99)"}
    screens = {name: Screen(arguments.watch(str(tmp_path / name))._run) for name in cases}
    assert {shown(screen)["state"] for screen in screens.values()} == {"waiting"}
    jobs = {name: cpu.start("-c", JOB, name, code) for name, code in cases.items()}
    try:
        for name in ("KILL", "TERM"):
            jobs[name].stdout.readline()
            wait_until(lambda: shown(screens[name])["state"] == "running")  # noqa: B023
            copy = gpuviz.open(tmp_path / name).export(tmp_path / "copy.gpuviz")
            jobs[name].send_signal(getattr(signal, f"SIG{name}"))
        expected = ["finished", "failed", "killed", "killed"]
        wait_until(lambda: [shown(screen)["state"] for screen in screens.values()] == expected)
    finally:
        for job in jobs.values():
            job.kill()
            job.communicate()
    assert shown(screens["fails"])["problems"] == [
        "The job failed: ValueError: invalid literal for int() with base 10: 'ten'"
    ]
    assert shown(screens["KILL"])["problems"] == ["The job was killed."]
    assert shown(Screen(gpuviz.open(copy)._run))["state"] == "unfinished"


def test_a_silent_job_on_another_machine_is_disconnected_until_it_writes(tmp_path):
    began = time.time_ns() - 20 * SECOND
    writer = traces.Writer(tmp_path / "a.gpuviz", traces.header(time=began - SECOND))
    writer.beat(began)
    screen = Screen(gpuviz.open(writer.path, follow=True)._run)
    assert (shown(screen)["state"], shown(screen)["written_at"]) == ("disconnected", began / SECOND)
    writer.beat(began + SECOND)  # Its clock is behind ours.
    assert shown(screen)["state"] == "running"
    writer.abandon()


@pytest.mark.parametrize(
    ("lead", "said"),
    [(SECOND // 10, "Ranks 0-2 were killed."), (5 * SECOND, "Rank 1 (and then ranks 0 and 2) was killed.")],
)
def test_a_rank_is_called_the_first_to_be_killed_only_if_its_file_shows_that(tmp_path, lead, said):
    for rank in range(3):
        writer = traces.Writer(tmp_path / f"{rank}.gpuviz", traces.header(rank=rank, world_size=3))
        writer.beat(traces.START + 10 * SECOND - lead * (rank == 1))
        writer.notes([InfoRow(COPIED_AFTER_A_KILL, True)])
        writer.abandon()
    assert shown(Screen(gpuviz.open(tmp_path)._run))["problems"] == [said]


def test_a_file_that_is_overwritten_shows_the_new_job(tmp_path):
    screen = Screen(arguments.watch(str(file := tmp_path / "a.gpuviz"))._run)
    for size in (MIB, 2 * MIB):
        file.unlink(missing_ok=True)
        traces.write(file, [(1, Action.ALLOC, 512, size, 1)], pid=size)
        assert shown(screen)["totals"][0] == ["allocated", size]


def test_view_names_a_damaged_rank(tmp_path, capsys):
    GrowingJob(tmp_path, random.Random(0)).run_cell()
    (damaged := next(tmp_path.glob("rank1*"))).write_bytes(b"not a recording")
    (notice,) = shown(Screen(arguments.watch(str(tmp_path))._run))["notices"]
    assert damaged.name in notice and damaged.name in capsys.readouterr().err


def test_memory_pinned_before_the_first_gpu_tensor_is_on_the_axis(tmp_path):
    writer, pinned_at = traces.Writer(tmp_path / "a.gpuviz", traces.header()), traces.START + SECOND
    writer.checkpoint(PINNED, np.zeros(0, EVENT), pinned_at)
    writer.notes([PinnedSample(pinned_at + 1000, MIB, MIB, 1, 1, 1, MIB)])
    writer.checkpoint(0, np.zeros(0, EVENT), pinned_at + 4 * SECOND)
    writer.events(traces.as_events([(6_000_000, Action.ALLOC, 512, MIB, 1)]))
    writer.close(pinned_at + 6 * SECOND)
    assert 0.9 < shown(Screen(gpuviz.open(writer.path)._run), "pinned")["start"] <= 1


@pytest.mark.parametrize(("name", "is_whole"), [("train", True), ("varlen-wrapped", False)])
def test_a_snapshot_says_what_it_does_not_know(h100, name, is_whole):
    session = gpuviz.open(h100 / f"{name}.pickle")
    screen, (process,) = Screen(session._run, ["pinned"]), session.report()["processes"]
    assert shown(screen, "pinned") == {"empty": "pinned_unknown"} and shown(screen)["state"] == "imported"
    assert shown(screen)["notices"] == ([] if is_whole else [process["mode_notice"]])
    assert is_whole or "not the whole run" in process["mode_notice"]
