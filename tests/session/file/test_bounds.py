"""Notes are bounded, both in a job's memory and under `max_disk`."""

import sys

import numpy as np
import pytest
import traces
from traces import START

import gpuviz
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables import rows, step_rows
from gpuviz.session.tables.notes import Notes

LIMIT = 120_000
FLOODS = {
    "marks": lambda n, time: rows.Range(n, "mark", f"batch {n * 7919 % 10007}", time, time + n % 977),
    "steps": lambda n, time: step_rows.Step(time, time - n % 977),
    "device steps": lambda n, time: step_rows.DeviceStep(time, time - n % 977, time, time, n, n, n),
    "pauses": lambda n, time: step_rows.Pause(time, time - n % 977),
    "ooms": lambda n, time: rows.Oom(time, 0, n, n % 977, 1, 1),
    "retries": lambda n, time: rows.Retries(time, n % 5),
    "gaps": lambda n, time: rows.Gap(0, time, time + n % 977, 1),
}


@pytest.mark.parametrize("kind", FLOODS)
def test_a_flood_of_notes_neither_stops_a_recording_nor_changes_its_totals(tmp_path, kind):
    writer = Writer(path := tmp_path / "a.gpuviz", traces.header(), max_disk=LIMIT)
    events, sizes = traces.as_events(traces.random_rows(5, 6000)), []
    writer.notes(traces.names())
    writer.checkpoint(0, events[:0], START)
    for batch, part in enumerate(np.split(events, 60)):
        writer.events(part)
        now = int(part["time"][-1])
        writer.notes([FLOODS[kind](batch * 1000 + n, now + n) for n in range(1000)])
        writer.end_chunk_if_full(now)
        sizes.append(path.stat().st_size)
        if writer.over_limit:
            writer.trim()
    writer.close(now)
    assert max(sizes) <= LIMIT and sorted(sizes) != sizes
    report, levels = gpuviz.open(path).report(), traces.levels(events)[1].sum(axis=1)
    (device,), (process,) = report["devices"], report["processes"]
    assert (device["events"], device["allocated"], device["peak_allocated"]) == (6000, levels[-1], levels.max())
    counted = {"steps": process["steps"], "pauses": process["gc_pauses"], "gaps": device["dropped"]}
    assert (counted | {"ooms": device["ooms"]}).get(kind, 60_000) == 60_000
    if kind == "marks":
        assert report["warnings"] == [
            f"{path}: {60_000 - len(process['marks']):,} marks were left out, to bound its size"
        ]


def test_a_reader_keeps_the_newest_marks_and_every_open_one():
    notes = Notes(most_marks=100)
    notes.apply([rows.Range(0, "mark", "epoch", 0, None)])
    for number in range(1, 5001):
        notes.apply([rows.Range(number, "mark", "batch", number, number + 1)])
    assert len(notes.ranges) < 1200 and {0, 5000} <= notes.ranges.keys()
    assert len(notes.ranges) + notes.removed("marks") == 5001


def make_many_marks():
    with gpuviz.record("a.gpuviz", max_disk="1MiB") as session:
        before = sys.getallocatedblocks()
        for _ in range(150_000):
            with gpuviz.mark("batch"):
                pass
        gpuviz.api.run_of(session).job.flush(urgent=True)
        in_memory = sys.getallocatedblocks() - before
    notes = gpuviz.api.run_of(gpuviz.open("a.gpuviz")).traces[0].notes
    return in_memory, len(notes.ranges) + notes.removed("marks"), session.path.stat().st_size


def test_a_jobs_marks_do_not_pile_up(cpu):
    in_memory, counted, size = cpu.call(make_many_marks)
    assert not cpu.notices and counted == 150_000 and size <= 1 << 20
    assert in_memory < 200_000  # Each mark that is held takes four blocks.
