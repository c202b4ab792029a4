"""What is worked out from a trimmed and thinned recording is what the whole one would give."""

import random

import numpy as np
import pytest
import traces
from traces import MIB, START

import gpuviz
from gpuviz.core import Action
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables import rows, step_rows
from gpuviz.session.tables.step_numbers import step_numbers
from gpuviz.session.trace import Trace

LIMIT, STEPS, KEPT = 150_000, 12_000, 8192
LEAKING, PASSING, SPIKE = 4, 8, 12  # Owners that are in no phase.


def write(path, *, max_disk=LIMIT, period=4, since=0, emptied_at=None, spikes=(), devices=(0,), after=0):
    """A job of uneven pace that keeps a block every `period` steps. `spikes` has each one's step, device and size."""
    writer, choose = Writer(path, traces.header(), max_disk=max_disk), random.Random(0)
    writer.notes([*traces.names(), *(rows.DeviceRow(device, {"total_memory": 8 << 30}) for device in devices)])
    for device in devices:
        writer.checkpoint(device, traces.as_events([(0, 0, 0, 0, 0)])[:0], START)
    pending = [(device, 1, Action.SEGMENT_ALLOC, MIB, 1024 * MIB, 0) for device in devices]
    time, notes, kept, largest = 1, [], [], 0

    def add(action, address, size, owner, device=0):
        nonlocal time
        pending.append((device, time := time + choose.randrange(1, 50), action, address, size, owner))

    def free(*block):
        add(Action.FREE_REQUESTED, *block)
        add(Action.FREE_COMPLETED, *block)

    for step in range(STEPS + after):
        time += 1_000_000 if step % 2500 == 1 else 2000 if step < 3000 else 100
        for block in [(MIB, 512, PASSING), *((512 * MIB, size, SPIKE, on) for at, on, size in spikes if at == step)]:
            add(Action.ALLOC, *block)
            free(*block)
        while step == emptied_at and kept:
            free(*kept.pop())
        if since <= step < STEPS and step % period == 0:
            kept.append((2 * MIB + step * KEPT, KEPT * period, LEAKING))
            add(Action.ALLOC, *kept[-1])
        now = START + (time := time + 5) * 1000
        if step < STEPS:
            notes += [step_rows.Step(now, now - 1000), *[step_rows.Pause(now, now - 300)] * (step % 3 == 0)]
        if step % 100 == 99:
            events = traces.as_events([row[1:] for row in pending])
            events["device"] = [row[0] for row in pending]
            writer.events(events)
            writer.notes(notes)
            writer.end_chunk_if_full(now)
            pending, notes, largest = [], [], max(largest, path.stat().st_size)
            if writer.over_limit:
                writer.trim()
    writer.close(now)
    assert not max_disk or (largest <= max_disk and Trace(path).notes.removed("steps") > STEPS / 4)
    return gpuviz.open(path)


def leaks(session):
    return [finding for finding in session.report()["findings"] if finding["kind"] == "leak"]


@pytest.mark.parametrize("job", [{}, {"period": 500}, {"since": 4000}, {"after": 8000}], ids=str)
def test_a_leak_has_its_true_rate_and_count_of_steps(tmp_path, job):
    (leak,) = leaks(write(tmp_path / "a.gpuviz", **job))
    steps = STEPS - job.get("since", 0)
    assert leak["bytes_per_step"] == pytest.approx(KEPT, rel=0.005)
    assert leak["steps"] == pytest.approx(steps, abs=job.get("period", 20) + 20)
    assert leak["steps_left"] == pytest.approx((8 << 30) / KEPT - steps, rel=0.005)
    assert f" every {job.get('period', 4)} steps" in leak["message"]


def test_a_list_that_was_emptied_in_the_trimmed_part_is_no_leak(tmp_path):
    assert not leaks(write(tmp_path / "a.gpuviz", emptied_at=5000))


def test_step_numbers_and_counts_are_true_in_a_copy_too(tmp_path):
    whole, thinned = write(tmp_path / "whole.gpuviz", max_disk=None), write(tmp_path / "a.gpuviz")
    every = Trace(whole.path).notes.steps.rows["time"]
    for session in (thinned, gpuviz.open(thinned.export(tmp_path / "b.gpuviz", redact=True))):
        notes, (process,) = Trace(session.path).notes, session.report()["processes"]
        assert (every[notes.step_numbers()] == notes.steps.rows["time"]).all()
        assert (process["steps"], process["gc_pauses"], process["gc_pause_ns"]) == (STEPS, 4000, 4000 * 300)
        table = session.steps()
        assert len(table) and table["ended_at"].to_pylist() == every[table["step"].to_pylist()].tolist()


def test_each_devices_peak_keeps_its_blocks_though_it_is_early_or_moves(tmp_path):
    spikes = [(50, 0, 200 * MIB), (3000, 1, 100 * MIB), (6000, 0, 300 * MIB)]
    whole, thinned = (
        write(tmp_path / name, spikes=spikes, devices=(0, 1), period=40, max_disk=limit)
        for name, limit in (("whole.gpuviz", None), ("a.gpuviz", LIMIT))
    )
    assert thinned.report()["devices"] == whole.report()["devices"]
    for device, entry in enumerate(whole.report()["devices"]):
        asked = {"at": entry["peak_at"], "device": device}
        assert thinned.segments(**asked).equals(whole.segments(**asked))


def test_a_peak_whose_events_are_gone_still_has_its_owners(tmp_path, monkeypatch):
    monkeypatch.setattr("gpuviz.session.file.trimming._peaks", lambda chunks: [])  # The first release kept none.
    session = write(tmp_path / "a.gpuviz", spikes=[(50, 0, 300 * MIB)])
    (device,), text = session.report()["devices"], gpuviz.api.report_text(session)
    assert sum(part["bytes"] for part in device["peak_parts"]) == device["peak_allocated"]
    assert f"300 MiB  job.py:{SPIKE}" in text and "trimmed to keep within max_disk" in text


def test_the_first_releases_one_count_for_a_span_is_shared_out_by_time():
    ends = np.array([100, 200, 500, 600, 601])
    assert step_numbers(ends, [rows.Thinned(550, "steps", 40)]).tolist() == [0, 11, 42, 43, 44]


@pytest.mark.parametrize("cut", range(4))
def test_a_loop_with_no_optimizer_has_its_rate_wherever_in_a_step_its_detail_begins(tmp_path, monkeypatch, cut):
    monkeypatch.setattr("gpuviz.session.file.writer.CHUNK_EVENTS", 1000)
    events = [(Action.SEGMENT_ALLOC, MIB, 1024 * MIB, 0)]
    for step in range(1000):
        for owner in (PASSING, SPIKE, PASSING):  # One line allocates both before and after another.
            events += [
                (action, MIB, 512, owner) for action in (Action.ALLOC, Action.FREE_REQUESTED, Action.FREE_COMPLETED)
            ]
        events.append((Action.ALLOC, 2 * MIB + step * KEPT, KEPT, LEAKING))
    timed = [(time, *event) for time, event in enumerate(events, start=1)]
    traces.write(path := tmp_path / "a.gpuviz", timed, batch=1001 + cut)
    (leak,) = leaks(gpuviz.open(path))
    assert leak["bytes_per_step"] == KEPT and leak["steps"] == pytest.approx(1000, abs=2)


def test_calls_and_fetches_stay_within_the_limit_and_the_newest_are_whole(tmp_path):
    writer = Writer(path := tmp_path / "a.gpuviz", traces.header(), max_disk=LIMIT)
    choose, calls, time = random.Random(0), [], START
    for _ in range(150):
        batch = [
            step_rows.Call(time := time + choose.randrange(9, 10**7), 1, None, choose.randrange(10**6), 1, 0, 1)
            for _ in range(200)
        ]
        writer.notes([*batch, *(step_rows.Fetch(call.time - 1, call.time - 5, 1) for call in batch)])
        writer.notes([corrected := batch[-1]._replace(autocast=16)])
        calls += [*batch[:-1], corrected]
        writer.end_chunk_if_full(time)
        if writer.over_limit:
            writer.trim()
    writer.close(time)
    notes = Trace(path).notes
    kept = notes.calls.typed(notes.calls.rows)
    assert path.stat().st_size <= LIMIT and len(kept) < len(calls) / 2
    assert len(kept) + notes.removed("calls") == len(notes.fetches) + notes.removed("fetches") == len(calls)
    assert kept == sorted(kept) and kept[-200:] == calls[-200:]
    assert max(calls, key=lambda call: call.elements) in kept
