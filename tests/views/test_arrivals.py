"""`gpuviz view FOLDER` shows what `gpuviz report FOLDER` does, whenever the files come, and a rank that is starting."""

import gzip
import json
import random
import shutil
import socket
import time

import pytest
import traces
from generated import MS, START, Rank
from growing import GrowingJob
from processes import wait_until
from screen import frame_of

import gpuviz
from gpuviz import api
from gpuviz.cli import arguments
from gpuviz.formats.read import opening
from gpuviz.session.status import LONGEST_START
from gpuviz.units import SECOND
from gpuviz.views.export_process import ExportProcess
from gpuviz.views.screen import Screen


def header(screen):
    """As a host draws it, which never waits for a search."""
    screen.viewer.run.catch_up(urgent=False)
    screen.draw()
    return frame_of(screen, "header")


def names(run):
    return [(trace.rank, trace.name) for trace in run.traces], run.known_warnings


def finished_job(folder):
    (job := GrowingJob(folder, random.Random(0))).run_cell()
    job.end()
    return gpuviz.open(folder)


def compressed(folder, job):
    for file in job.path.iterdir():
        (folder / f"{file.name}.gz").write_bytes(gzip.compress(file.read_bytes()))


FILLINGS = {
    "export": lambda folder, job, h100: job.export(folder / "all.gpuviz"),
    "beside its export": lambda folder, job, h100: (
        shutil.copytree(job.path, folder, dirs_exist_ok=True) and job.export(folder / "all.gpuviz")
    ),
    "nested": lambda folder, job, h100: shutil.copytree(job.path, folder / "outputs/run"),
    "compressed": lambda folder, job, h100: compressed(folder, job),
    "snapshot": lambda folder, job, h100: shutil.copy(h100 / "train.pickle", folder),
}


@pytest.mark.parametrize("filling", FILLINGS)
def test_view_opens_what_report_opens_now_or_later(tmp_path, h100, filling):
    folder, job = tmp_path / "folder", finished_job(tmp_path / "job")
    early = Screen(arguments.watch(str(folder))._run)
    assert header(early)["state"] == "waiting"
    folder.mkdir()
    (folder / "train.log").write_text("step 1")
    FILLINGS[filling](folder, job, h100)
    reported, late = gpuviz.open(folder), arguments.watch(str(folder))
    assert names(late._run) == names(reported._run) and not late._run.known_warnings
    assert late.report()["devices"] == reported.report()["devices"]
    wait_until(lambda: header(early)["totals"] and names(early.viewer.run) == names(reported._run))


def test_more_files_join_a_half_written_one_is_read_again_and_a_log_changes_nothing(tmp_path, h100, monkeypatch):
    whole = (h100 / "train.pickle").read_bytes()
    (tmp_path / "rank0.pickle").write_bytes(whole)
    (tmp_path / "rank1.pickle").write_bytes(whole[: len(whole) // 2])
    screen = Screen(run := arguments.watch(str(tmp_path))._run)
    assert len(run.traces) == 1 and "rank1.pickle" in header(screen)["notices"][0]
    (tmp_path / "rank1.pickle").write_bytes(whole)
    wait_until(lambda: not header(screen)["notices"] and len(run.traces) == 2)
    with monkeypatch.context() as patch:
        patch.delattr(opening, "_search")
        (tmp_path / "metrics.json").write_text(json.dumps({"loss": 1}))
        assert not run.catch_up()
    GrowingJob(tmp_path, random.Random(0)).run_cell()
    wait_until(lambda: header(screen)["state"] == "running" and names(run) == names(gpuviz.open(tmp_path)._run))


def test_a_running_job_is_followed_past_its_own_export(tmp_path):
    (job := GrowingJob(tmp_path / "nested", random.Random(0))).run_cell()
    run = arguments.watch(str(tmp_path))._run
    job.run_cell()
    gpuviz.open(tmp_path).export(tmp_path / "a.gpuviz")
    for _ in range(2):
        run.catch_up()
        assert run.end == job.now and not run.other_jobs and not run.generation
        job.run_cell()


@pytest.mark.parametrize("source", ["converted", "deleted"])
def test_the_export_process_reads_what_has_no_path(tmp_path, h100, source):
    session = gpuviz.open(h100 / "train.pickle") if source == "converted" else finished_job(tmp_path / "job")
    shutil.rmtree(tmp_path / "job", ignore_errors=True)
    process = ExportProcess(api.export_run, session._run, "a.gpuviz", redact=False)
    wait_until(lambda: process.is_done)
    assert not process.error and gpuviz.open(process.file).report()["devices"] == session.report()["devices"]
    process.close()


def test_a_job_is_starting_until_it_imports_torch_or_is_killed(cpu, tmp_path):
    (tmp_path / "slow.py").write_text("import time\nprint(flush=True)\ntime.sleep(99)")
    screen = Screen(arguments.watch(str(tmp_path / "run"))._run)
    with cpu.start("-m", "gpuviz", "run", "-o", tmp_path / "run", tmp_path / "slow.py") as job:
        try:
            job.stdout.readline()
            assert (header(screen)["state"], header(screen)["problems"]) == ("starting", [])
            assert "starting; it has not imported torch" in api.report_text(gpuviz.open(tmp_path / "run"))
        finally:
            job.kill()
    wait_until(lambda: header(screen)["state"] == "killed")


@pytest.mark.parametrize(
    ("seconds", "host", "cause"),
    [(14, "here", "starting"), (90, "away", "starting"), (700, "here", "starting"), (700, "away", "dead")],
)
def test_a_rank_that_has_not_imported_torch_is_starting(tmp_path, seconds, host, cause):
    assert 90 * SECOND < LONGEST_START < 700 * SECOND
    ahead, groups = time.time_ns() - seconds * SECOND - START, {"0": range(3)}
    for rank in range(2):
        (waiting := Rank(tmp_path, rank, groups, ahead)).calls("0", 1, MS, 0)
        waiting.break_off(seconds * SECOND)
    process = {"host": socket.gethostname() if host == "here" else "away", "pid": 1}
    traces.Writer(tmp_path / "rank2.gpuviz", traces.header(time=START + ahead, rank=2, **process)).abandon()
    (finding,) = gpuviz.open(tmp_path).report()["findings"]
    assert (finding["ranks"], finding["cause"]) == ([2], cause)
    shown = header(Screen(gpuviz.open(tmp_path, follow=True)._run))
    assert any("Rank 2 is starting" in notice for notice in shown["notices"]) is (cause == "starting")
    assert any("Rank 2 stopped writing" in problem for problem in shown["problems"]) is (cause != "starting")
