"""What is left of a hang the next morning."""

import json
import os
import time

import numpy as np
import pytest
import traces
from generated import MS, START, Rank

import gpuviz
from gpuviz.cli import listing
from gpuviz.recording import retention
from gpuviz.session import writer


@pytest.mark.parametrize("hangs", [True, False])
def test_a_recording_with_no_path_is_kept_for_a_hang(hangs, capsys):
    retention.clean_up_at_exit(folder := retention.new_folder())
    ranks = [Rank(folder, rank, {"0": range(2)}) for rank in range(2)]
    for rank in ranks:
        rank.calls("0", 1, MS, 2 * MS)
    if hangs:
        ranks[0].calls("0", 2, 3 * MS, 0)
    for rank in ranks:
        rank.close(60_000 * MS)
        rank.writer.path.rename(rank.writer.path.with_stem(f"{rank.writer.path.stem}-host-1"))  # as a job names it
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


def test_the_default_folder_has_a_total_limit_that_spares_running_jobs(tmp_path):
    for age_s in (0, 10, 20, 30, 1000, 2000):
        (folder := tmp_path / f"recordings/20200101-{age_s:06}-abcdef").mkdir(parents=True)
        (file := folder / "host-1.gpuviz").touch()
        os.truncate(file, retention.MOST_BYTES // 3)
        os.utime(file, (time.time() - age_s,) * 2)
    retention.prune()
    assert [int(folder.name.split("-")[1]) for folder in retention.folders()] == [0, 10, 20, 30]
