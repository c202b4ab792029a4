"""Which recordings with no path are there the next morning, and which one is `last`."""

import json
import os
import shutil
import time

import numpy as np
import pytest
import traces
from generated import MS, START, Rank

import gpuviz
from gpuviz.capture.collectives.world import World
from gpuviz.cli import listing
from gpuviz.paths import recordings_folder
from gpuviz.recording import places, retention
from gpuviz.recording.upload.spool import Spool, UploadState
from gpuviz.session.file import writer

PATIENT = "from gpuviz.recording import retention; retention.LONGEST_S = 200\n"
LOOP = """
import gpuviz, torch
kept = []
def loop(leaks):
    for _ in range(8):
        kept[len(kept) * leaks :] = [torch.ones(1 << 18)]
        gpuviz.step()
"""


@pytest.fixture(autouse=True)
def patient(monkeypatch):
    monkeypatch.setattr(retention, "LONGEST_S", 200)


def left_behind(number, age_s, size=None, **header):
    """A recording with no path, from a process that has ended."""
    (folder := recordings_folder() / f"20200101-{number:06}-abcdef").mkdir(parents=True)
    file = folder / "rank0-h-1.gpuviz"
    writer.Writer(file, traces.header(**header)).close(START)
    if size:
        os.truncate(file, size)
    os.utime(file, (time.time() - age_s,) * 2)
    return file


@pytest.mark.parametrize("hangs", [True, False])
def test_a_recording_with_no_path_is_kept_for_a_hang(hangs, capsys):
    retention.clean_up_at_exit(folder := retention.new_folder())
    ranks = [Rank(folder, rank, {"0": range(2)}, temporary=f"{folder.name}/rank{rank}.gpuviz") for rank in range(2)]
    for rank in ranks:
        rank.calls("0", 1, MS, 2 * MS)
    if hangs:
        ranks[0].calls("0", 2, 3 * MS, 0)
    for rank in ranks:
        rank.close(60_000 * MS)
    retention.clean_up(failed=False)
    assert folder.exists() == hangs and capsys.readouterr().err.count("(hang)") == hangs
    listing.list_recordings(as_json=True)
    assert [each["state"] for each in json.loads(capsys.readouterr().out)] == ["hang"] * hangs


@pytest.mark.parametrize("chunk_seconds", [1, 20])
def test_trimming_keeps_the_detail_of_when_a_hang_began(tmp_path, monkeypatch, chunk_seconds):
    """Another thread goes on allocating while the collective hangs."""
    monkeypatch.setattr(writer, "CHUNK_EVENTS", 2000)
    rank, events = Rank(tmp_path, 0, {"0": range(2)}, max_disk=240_000), traces.as_events(traces.random_rows(3, 60_000))
    events["time"] = START + np.arange(1, len(events) + 1) * chunk_seconds * MS // 2
    rank.writer.checkpoint(0, events[:0], START)
    for number, part in enumerate(np.split(events, 30)):
        if number in (1, 3):
            rank.calls("0", number // 2 + 1, began := int(part["time"][500]) - START, (began + MS) * (number == 1))
        rank.writer.stream(part)
        if rank.writer.over_limit:
            rank.writer.trim()
    rank.close(int(events["time"][-1]) - START)
    session = gpuviz.open(tmp_path)
    assert len(session.segments(at=START + began))
    for trimmed in (2500, 10_500):
        with pytest.raises(gpuviz.GpuvizError, match="trimmed"):
            session.segments(at=int(events["time"][trimmed]))
    assert [finding["sequence"] for finding in session.report()["findings"] if finding["kind"] == "hang"] == [2]


def test_the_default_folder_has_a_total_limit_that_spares_running_jobs():
    for age_s in (0, 10, 20, 30, 1000, 2000):
        left_behind(age_s, age_s, retention.MOST_BYTES // 3)
    retention.prune()
    assert [int(folder.name.split("-")[1]) for folder in retention.folders()] == [0, 10, 20, 30]


def test_only_old_recordings_beyond_the_newest_are_pruned(cpu):
    files = [left_behind(number, 10**8 - number) for number in range(25)]
    (mine := files[0].with_name("notes.txt")).touch()
    cpu.run("-c", "import gpuviz; gpuviz.record()")
    assert [file.exists() for file in files] == [False] * 5 + [True] * retention.MOST_KEPT and mine.exists()


def test_pruning_spares_copies_and_what_has_not_been_uploaded(monkeypatch):
    monkeypatch.setattr(retention, "MOST_KEPT", 0)
    first_release, unsent, never_tried, sent = (left_behind(number, 10**8) for number in range(4))
    copies = [shutil.copy2(first_release, first_release.with_stem(stem)) for stem in ("gpt-2", "rank0-h-1-1")]
    moved_here = left_behind(4, 10**8, temporary=None)
    Spool(unsent.parent).state = UploadState(error="the store does not answer")
    (never_tried.parent / places.SPOOL).touch()
    Spool(sent.parent).state = UploadState(is_sent=True)
    retention.prune()
    assert set(recordings_folder().glob("*/*.gpuviz")) == {*copies, unsent, never_tried, moved_here}
    assert not sent.parent.exists()


def test_an_export_outlives_its_recording_and_is_not_last(cpu):
    job = "with gpuviz.record() as s:\n    loop(False)\nown, = s.path.iterdir()\n"
    job += "for stem in ('baseline-1', own.stem + '-1'):\n    print(s.export(own.with_stem(stem)))"
    exports = cpu.run("-c", PATIENT + LOOP + job).split()
    assert sorted(map(str, recordings_folder().glob("*/*"))) == sorted(exports) and len(exports) == 2
    with pytest.raises(gpuviz.GpuvizError, match="the last job's recording was removed"):
        gpuviz.open("last")


def test_a_leak_is_kept_and_last_is_never_an_older_job(cpu):
    cpu.run("-c", PATIENT + LOOP + "gpuviz.record(); loop(True)")
    leaking = gpuviz.open("last")
    assert [finding["kind"] for finding in leaking.report()["findings"]] == ["leak"]
    assert cpu.notices == [f"gpuviz: kept this recording (leak); see it with: gpuviz report {leaking.path}"]
    cpu.run("-c", PATIENT + "import gpuviz; gpuviz.record()")
    with pytest.raises(gpuviz.GpuvizError, match=r"was removed .*no problem.*gpuviz list"):
        gpuviz.open("last")
    cpu.run("-c", "import gpuviz; gpuviz.record('named.gpuviz')")
    assert gpuviz.open("last").path == cpu.folder / "named.gpuviz"
    (cpu.folder / "named.gpuviz").unlink()
    with pytest.raises(gpuviz.GpuvizError, match=r"named\.gpuviz is gone"):
        gpuviz.open("last")


def test_last_finds_what_the_first_release_kept():
    left_behind(0, 2000)
    newest = left_behind(1, 1000)
    assert gpuviz.open("last").path == newest.parent


def test_what_cannot_be_judged_in_time_is_kept(monkeypatch, capsys):
    monkeypatch.setattr(retention, "LONGEST_S", 0.05)
    monkeypatch.setattr(retention, "findings", lambda run: time.sleep(1000))
    files = [left_behind(number, 0) for number in range(3)]
    for file in files:
        retention.clean_up_at_exit(file.parent)
    retention.clean_up(failed=False)
    first, rest = capsys.readouterr().err.splitlines()
    assert all(file.exists() for file in files) and "no time" in first and "2 more" in rest


def test_the_ranks_of_a_job_share_a_folder_and_the_last_to_exit_decides():
    def start(rank, port=1):
        folder = retention.new_folder(World(rank, 2, f"head:{port}"))
        file = folder / f"{rank}.gpuviz"
        header = traces.header(rank=rank, world_size=2, temporary=f"{folder.name}/{file.name}")
        writer.Writer(file, header).close(START)
        return folder

    def end(folder, failed=False):
        retention.clean_up_at_exit(folder)
        retention.clean_up(failed=failed)
        return folder.exists()

    first, other_job = start(0), start(1, port=2)
    assert end(first) and start(1) == first  # Rank 0 ended before rank 1 began.
    again = start(1)
    assert start(0) == again and len({first, other_job, again}) == 3
    assert not end(first)
    assert end(again, failed=True) and end(again)
