"""The .gpuviz file: chunks, cuts, damage, following and trimming."""

import os
import stat
import struct

import numpy as np
import pytest
import traces
from hypothesis import given
from hypothesis import strategies as st

import gpuviz
from gpuviz.core import Action
from gpuviz.session.file import records, writer
from gpuviz.session.file.collectives import COLLECTIVE
from gpuviz.session.trace import LOADED_CHUNKS, Trace

pytestmark = pytest.mark.usefixtures("small_chunks")

ROWS = traces.random_rows(1, 2000)


def device_of(session):
    (device,) = session.report()["devices"]
    return device


@pytest.fixture
def recording(tmp_path):
    path = tmp_path / "a.gpuviz"
    return path, traces.write(path, ROWS)


def test_chunks_change_nothing(recording, tmp_path, monkeypatch):
    path, events = recording
    monkeypatch.setattr(writer, "CHUNK_EVENTS", 10**6)
    traces.write(tmp_path / "whole.gpuviz", ROWS)
    chunked, whole = gpuviz.open(path), gpuviz.open(tmp_path / "whole.gpuviz")
    assert len(Trace(path).chunks(0).starts) > 5 and device_of(chunked) == device_of(whole)
    assert device_of(whole)["peak_allocated"] == traces.levels(events)[1].sum(axis=1).max()
    for first, last in [(0, 1999), (500, 510), (299, 300), (900, 1700), (1999, 1999)]:
        span = {"start": int(events["time"][first]), "end": int(events["time"][last])}
        assert chunked.allocations(**span).to_pylist() == whole.allocations(**span).to_pylist()
        assert chunked.segments(at=span["end"]).equals(whole.segments(at=span["end"]))
    assert len(whole.allocations()) == (events["action"] == Action.ALLOC).sum()


def test_opening_reads_no_detail_and_few_chunks_stay_loaded(tmp_path):
    traces.write(tmp_path / "long.gpuviz", traces.random_rows(2, 6000))
    session = gpuviz.open(tmp_path / "long.gpuviz")
    chunks = session._run.traces[0].chunks(0).chunks
    assert session._run.traces[0].totals(0).events == 6000
    assert not any(chunk._mirror for chunk in chunks)
    session.allocations()
    assert sum(bool(chunk._mirror) for chunk in chunks) == LOADED_CHUNKS < len(chunks)


@given(st.floats(0, 1))
def test_a_file_cut_anywhere_opens_up_to_the_cut(recording, share):
    path, events = recording
    data, cut = path.read_bytes(), path.with_name("cut.gpuviz")
    cut.write_bytes(data[: int(len(data) * share)])
    if cut.stat().st_size < records.RecordFile(path).record_at(records.PREAMBLE.size, len(data)).end:
        with pytest.raises(gpuviz.GpuvizError, match="cut.gpuviz"):
            gpuviz.open(cut)
        return
    whole = records.RecordFile(path).records(records.PREAMBLE.size, cut.stat().st_size)
    count = 100 * sum(record.kind == records.EVENTS for record in whole)
    devices = gpuviz.open(cut).report()["devices"]
    assert sum(device["events"] for device in devices) == count
    assert sum(device["allocated"] for device in devices) == (
        traces.levels(events[:count])[1][-1].sum() if count else 0
    )


@given(st.floats(0, 1, exclude_max=True), st.binary(min_size=1, max_size=8))
def test_damage_gives_a_result_or_a_clear_error(recording, share, junk):
    path, _ = recording
    data, damaged = bytearray(path.read_bytes()), path.with_name("damaged.gpuviz")
    at = int(len(data) * share)
    data[at : at + len(junk)] = junk
    damaged.write_bytes(data)
    try:
        session = gpuviz.open(damaged)
        assert len(session.allocations()) >= len(gpuviz.open(path).allocations()) * 0.6
    except gpuviz.GpuvizError as error:
        assert at < 400 and "damaged.gpuviz" in str(error)


def test_a_follower_sees_each_batch_and_survives_trimming(tmp_path, monkeypatch):
    monkeypatch.setattr(writer, "CHUNK_EVENTS", 5000)
    path, followers, seen, sizes = tmp_path / "a.gpuviz", [], [], []

    def follow():
        followers[:] = followers or [gpuviz.open(path, follow=True)]
        seen.append(device_of(followers[0])["events"])
        sizes.append(path.stat().st_size)

    rows = traces.random_rows(3, 60_000)
    rows.insert(7000, (rows[7000][0], Action.OOM, 0, 5 << 30, 1))
    events = traces.write(path, rows[:60_000], batch=1000, max_disk=320_000, between=follow)
    assert seen == list(range(1000, 60_001, 1000)) and max(sizes) <= 320_000
    assert sorted(sizes) != sizes and [file.name for file in tmp_path.iterdir()] == ["a.gpuviz"]
    for session in (followers[0], gpuviz.open(path)):
        assert device_of(session)["peak_allocated"] == traces.levels(events)[1].sum(axis=1).max()
        assert len(session.segments()) and len(session.segments(at=int(events["time"][7000])))
        with pytest.raises(gpuviz.GpuvizError, match="trimmed"):
            session.segments(at=int(events["time"][100]))


def test_a_file_opens_whole_though_heartbeats_made_its_offsets_too_high(tmp_path, monkeypatch):
    """In the first release, a heartbeat that closely followed a record was counted into that record's offset."""
    write, beat = os.write, records.frame(records.BEAT, records.HEARTBEAT.pack(traces.START, 0))
    output, events = writer.Writer(path := tmp_path / "a.gpuviz", traces.header()), traces.as_events(ROWS)
    with monkeypatch.context() as patch:
        patch.setattr(os, "write", lambda descriptor, data: write(descriptor, data + beat) - len(beat))
        output.notes(traces.names())
        output.checkpoint(0, events[:0], traces.START)
        for number, part in enumerate(np.split(events, 20), start=1):
            call, now = np.zeros(1, COLLECTIVE), int(part["time"][-1])
            call[["id", "sequence", "issued_at", "started_at", "ended_at"]] = number, number, now, now, now
            output.events(part)
            output.collectives(call)
            output.end_chunk_if_full(now)
        output.close(now)
    trace = Trace(path)
    assert len(trace.all_chunks()) > 5 and trace.totals(0).events == len(ROWS) and not trace.damage.all_losses()
    assert trace.collectives.between()["id"].tolist() == list(range(1, 21))


def test_files_are_private_and_never_overwritten_unasked(recording):
    path, _ = recording
    before = path.read_bytes()
    assert stat.S_IMODE(path.stat().st_mode) == 0o600
    with pytest.raises(gpuviz.GpuvizError, match="already exists"):
        writer.Writer(path, traces.header())
    assert path.read_bytes() == before


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (b"", "empty"),
        (b"hello, world, this is no recording", "not a"),
        (records.MAGIC + struct.pack("<I12x", 7), "version 7.*up to 1"),
        (None, "No such file"),
    ],
)
def test_bad_files_are_named(tmp_path, content, cause):
    if content is not None:
        (tmp_path / "bad.gpuviz").write_bytes(content)
    with pytest.raises(gpuviz.GpuvizError, match=f"bad.gpuviz: .*{cause}"):
        gpuviz.open(tmp_path / "bad.gpuviz")


def test_a_folder_shows_its_latest_attempt_and_skips_a_bad_file(tmp_path, capsys):
    for attempt, count in enumerate([300, 200]):
        for rank in range(2):
            traces.write(tmp_path / f"{attempt}{rank}.gpuviz", ROWS[:count], rank=rank, time=traces.START - 9 + attempt)
    (tmp_path / "bad.gpuviz").write_text("no")
    session = gpuviz.open(tmp_path)
    assert [(device["rank"], device["events"]) for device in session.report()["devices"]] == [(0, 200), (1, 200)]
    assert set(session.allocations(rank=1)["rank"].to_pylist()) == {1}
    assert "bad.gpuviz" in capsys.readouterr().err


@pytest.mark.parametrize("filters", [{"rank": 3}, {"device": "gpu"}, {"start": 1.5}, {"start": 2, "end": 1}])
def test_bad_filters_are_refused(recording, filters):
    with pytest.raises(gpuviz.GpuvizError):
        gpuviz.open(recording[0]).allocations(**filters)
