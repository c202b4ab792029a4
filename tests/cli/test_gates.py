"""`--fail-on` and `--max-peak` judge every job in a folder, and never pass on what they did not see."""

import pytest
import traces
from traces import MIB, START

import gpuviz
from gpuviz.analysis.report.gate import Gate
from gpuviz.api import run_of
from gpuviz.core import Action
from gpuviz.session.file import records
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables.rows import FatalRow, Gap


def job(path, size=MIB, notes=(), finish=True, **header):
    rows = [(1, Action.SEGMENT_ALLOC, 1 << 40, size, 0), (2, Action.ALLOC, 1 << 40, size, 1)]
    rows += [(3, Action.OOM, 0, 1 << 40, 1)] if FatalRow in map(type, notes) else []
    writer, events = Writer(path, traces.header(**header)), traces.as_events(rows)
    writer.notes([*traces.names(), *notes])
    writer.checkpoint(0, events[:0], START)
    writer.events(events)
    writer.close(START + 9000) if finish else writer.abandon()


def objections(path, fail_on=(), max_peak=None):
    return "; ".join(Gate(list(fail_on), max_peak).objections(run_of(gpuviz.open(path)), 30))


@pytest.mark.parametrize(
    "second", [{"job": "other"}, {"rank": None, "family": "other"}, {}], ids=["ranked", "plain", "run again"]
)
def test_every_job_in_a_folder_is_judged(tmp_path, second):
    job(tmp_path / "first.gpuviz", 256 * MIB, [FatalRow(START + 4000)], time=START - 1)
    job(tmp_path / "second.gpuviz", **second)
    report = gpuviz.open(tmp_path).report()
    assert report["earlier_attempts"] == [] and [other["failed"] for other in report["other_jobs"]] == [True]
    assert "first.gpuviz, rank 0, cuda:0 peaked at 256 MiB" in objections(tmp_path, max_peak="2MiB")
    assert "first.gpuviz, found oom" in objections(tmp_path, ["oom"])
    assert not objections(tmp_path, ["leak"], "256MiB")


def test_only_a_restart_is_an_earlier_attempt(tmp_path):
    job(tmp_path / "first.gpuviz", 256 * MIB, time=START - 1)
    job(tmp_path / "second.gpuviz", attempt=1)
    report = gpuviz.open(tmp_path).report()
    assert (len(report["earlier_attempts"]), report["other_jobs"]) == (1, [])
    assert not objections(tmp_path, max_peak="2MiB")


def unreadable_rank(folder):
    job(folder / "0.gpuviz")
    (folder / "1.gpuviz").write_text("cut")


def damaged(folder):
    job(path := folder / "0.gpuviz")
    data = bytearray(path.read_bytes())
    data[data.index(records.EVENTS) + 20] ^= 1
    path.write_bytes(data)


def stopped_early(folder):
    Writer(folder / "0.gpuviz", traces.header()).stop(START, "No space left")


BLIND_SPOTS = {
    "killed, or is still running": lambda folder: job(folder / "0.gpuviz", finish=False),
    "no recording of rank 1": lambda folder: job(folder / "0.gpuviz", world_size=2),
    "dropped 7 events": lambda folder: job(folder / "0.gpuviz", notes=[Gap(0, START, START + 1, 7)]),
    "no memory was recorded": lambda folder: Writer(folder / "0.gpuviz", traces.header()).close(START),
    "stopped recording early": stopped_early,
    "it is left out": unreadable_rank,
    "is damaged": damaged,
}


@pytest.mark.parametrize("cause", BLIND_SPOTS)
def test_a_gate_fails_on_what_it_did_not_see(tmp_path, cause):
    BLIND_SPOTS[cause](tmp_path)
    assert cause in objections(tmp_path, max_peak="1GiB") and cause in objections(tmp_path, ["oom"])
    assert not objections(tmp_path)


def test_a_snapshot_cannot_show_that_nothing_hung(h100):
    assert "holds no collectives" in objections(h100 / "fragmented_oom.pickle", ["hang"])
    assert not objections(h100 / "fragmented_oom.pickle", max_peak="1TiB")
