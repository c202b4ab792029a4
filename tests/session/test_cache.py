"""A cached result names every table that it reads, and a table's version rises whenever the table changes."""

import collections
import copy
import functools
import operator
import random
import re
import sys

import generated
import pytest
import traces
from growing import GrowingJob
from processes import ROOT

import gpuviz
from gpuviz.analysis.attribution import labels, shapes
from gpuviz.analysis.prediction.step import baseline
from gpuviz.analysis.ranks import grids, lanes
from gpuviz.analysis.ranks.calls.matching import matched_calls
from gpuviz.analysis.ranks.hangs import waits
from gpuviz.analysis.ranks.liveness import Liveness
from gpuviz.analysis.timing.served_calls import served_calls
from gpuviz.core import NEVER
from gpuviz.session.cache import NO_LAG, Cache, Lag
from gpuviz.session.file import records
from gpuviz.session.tables import facts, rows, step_rows
from gpuviz.session.tables.notes import Notes
from gpuviz.session.tables.versions import TABLE_OF_NOTES, Table, Versions, table_of_fact
from gpuviz.session.trace import Trace
from gpuviz.views.screen import TABS, Screen

DATA, PACKAGE = ROOT / "tests/data", ROOT / "gpuviz"
RECORDINGS = ["format-1/gpu", "trained/eval-with-grad", "trained/resnet-x5-oom"]
TABLE_OF_ATTRIBUTE = {
    Notes: TABLE_OF_NOTES | {"info": Table.NONE, "module_classes": Table.NAMES, "shape_numbers": Table.SHAPES},
    Trace: dict.fromkeys(["_tracks", "_tail", "_finished_chunks"], Table.EVENTS)
    | dict.fromkeys(["end", "last_event", "python_stalled"], Table.CLOCK)
    | {"collectives": Table.COLLECTIVES, "finished": Table.ENDING},
}


class Audit:
    """Watches which tables each cached computation reads."""

    def __init__(self, monkeypatch):
        self.unnamed, self.places, self._reading = {}, set(), []
        for kind, tables in TABLE_OF_ATTRIBUTE.items():
            monkeypatch.setattr(kind, "__getattribute__", self._watching(tables), raising=False)
        audit, get = self, Cache.get

        class Facts(dict):
            def get(self, name, default=None):
                audit._note(table_of_fact(name))
                return super().get(name, default)

        def audited_get(cache, key, compute, *, reads, given=None, lag=NO_LAG):
            caller = sys._getframe(1)
            self.places.add((caller.f_code.co_filename, caller.f_lineno))
            self._note(reads)  # Whoever uses this result reads those tables too.
            watched = functools.partial(self._compute, key, compute, reads | lag.tables)
            return get(cache, key, watched, reads=reads, given=given, lag=lag)

        monkeypatch.setattr(Notes, "info", property(lambda notes: Facts(notes._info)))
        monkeypatch.setattr(Cache, "get", audited_get)

    def _watching(self, tables):
        def attribute(owner, name):
            if name in tables:
                self._note(tables[name])
            return object.__getattribute__(owner, name)

        return attribute

    def _note(self, table):
        if self._reading:
            self._reading[-1].add(table)

    def _compute(self, key, compute, named):
        name, *_ = key if isinstance(key, tuple) else [key]
        self._reading.append(set())
        try:
            return compute()
        finally:
            if unnamed := functools.reduce(operator.or_, self._reading.pop(), Table.NONE) & ~named:
                self.unnamed[name.__name__] = self.unnamed.get(name.__name__, Table.NONE) | unnamed


@pytest.fixture(params=[*RECORDINGS, "straggler"])
def stored(request, tmp_path):
    """The files of one job."""
    if request.param != "straggler":
        return [DATA / f"{request.param}.gpuviz"]
    generated.data_parallel(tmp_path / "stored", 4, 200, {2: 40 * generated.MS})
    return sorted((tmp_path / "stored").iterdir())


def growing_copy(files, folder, parts):
    """Copy the files into `folder` a few records at a time, and yield a session that follows it after each part."""
    folder.mkdir()
    session, contents = None, [(file, file.read_bytes()) for file in files]
    for part in range(1, parts + 1):
        for file, data in contents:
            ends = [record.end for record in records.RecordFile(file).records(records.PREAMBLE.size, len(data))]
            with (folder / file.name).open("ab") as stream:
                stream.write(data[stream.tell() : ends[(len(ends) - 1) * part // parts]])
        session = session or gpuviz.open(folder, follow=True)
        yield session


def answers(session, but=None):
    report = session.report()
    tables = session.steps(), session.segments(), session.collectives()
    findings = [finding for finding in report["findings"] if finding["kind"] != but]
    return findings, report["devices"], [table.to_pylist() for table in tables]


def test_a_result_is_renewed_only_for_what_it_names():
    versions, calls = Versions(), []
    cache = Cache(versions)

    def is_computed(given=0, renew_on=0):
        calls.clear()
        reads, lag = Table.STEPS | Table.OOMS, Lag(Table.EVENTS, renew_on)
        cache.get("key", lambda: calls.append(1), reads=reads, given=given, lag=lag)
        return bool(calls)

    assert is_computed() and not is_computed()
    for table in Table:
        versions.touch(table)
        assert is_computed() == (table in (Table.STEPS, Table.OOMS))
    assert is_computed(given=1) and is_computed(given=1, renew_on=1) and not is_computed(given=1, renew_on=1)


def test_a_replaced_row_raises_its_tables_version_and_a_repeated_one_does_not():
    notes, shape = Notes(), rows.ShapeRow(1, 1, 1, 512, "aten::mm", "float32", [8, 16])

    def changed(*applied):
        before = {table: notes.versions.of(table) for table in Table}
        notes.apply(applied)
        return [table for table in Table if notes.versions.of(table) != before[table]]

    assert changed(shape, rows.ModuleRow(1, "Linear")) == [Table.SHAPES]
    assert changed(shape, rows.ModuleRow(1, "Linear")) == []
    assert changed(shape._replace(shape=None), rows.ModuleRow(1, "head")) == [Table.NAMES, Table.SHAPES]
    assert changed(*facts.info_rows(where=(1, []))) == [Table.WHEREABOUTS]


def test_versions_follow_a_growing_recording(stored, tmp_path):
    def contents(trace):
        found = {table: [] for table in (Table.EVENTS, Table.COLLECTIVES, Table.CLOCK, *TABLE_OF_NOTES.values())}
        for name in TABLE_OF_NOTES.keys() - {"info", "driver"}:
            table = getattr(trace.notes, name)
            found[TABLE_OF_NOTES[name]].append(copy.copy(table) if isinstance(table, dict) else len(table))
        found[Table.DRIVER] = sum(map(len, trace.notes.driver.values()))
        found[Table.EVENTS] = [trace.totals(device) for device in trace.devices]
        found[Table.COLLECTIVES] = trace.collectives.between().tobytes()
        found[Table.CLOCK] = trace.end, trace.last_event
        found[Table.ENDING] = trace.finished
        found[Table.NAMES] = trace.notes.renames
        return {table: (content, trace.versions.of(table)) for table, content in found.items()}

    before, changed = None, set()
    for session in growing_copy(stored, tmp_path / "copy", parts=30):
        with session._run.reading() as run:
            now = contents(run.traces[0])
        for table, (content, version) in (before or now).items():
            new_content, new_version = now[table]
            if new_content != content:
                changed.add(table)
                assert new_version > version, table
        before = now
    assert changed & {Table.EVENTS, Table.COLLECTIVES}


def test_answers_about_a_growing_recording_equal_fresh_ones(stored, tmp_path):
    for session in growing_copy(stored, folder := tmp_path / "copy", parts=8):
        # The causes of a peak lag on purpose while a job runs.
        assert answers(session, but="peak") == answers(gpuviz.open(folder, follow=True), but="peak")
    assert answers(session) == answers(gpuviz.open(folder, follow=True))


def test_each_computation_reads_only_the_tables_that_it_names(monkeypatch, tmp_path, h100, small_chunks):
    audit = Audit(monkeypatch)
    (folder := tmp_path / "job").mkdir()
    job = GrowingJob(folder, random.Random(0))
    for oom in (False, True, False):
        job.run_cell(idle=2, oom=oom)
    generated.hung(tmp_path / "hung", 16, steps=5, stuck=3)
    paths = [DATA / f"{name}.gpuviz" for name in [*RECORDINGS, "format-1/ranks"]] + [folder, tmp_path / "hung"]
    for path in paths + [h100 / name for name in ("varlen.pickle", "leak.pickle", "ddp-straggler", "hang")]:
        answers(session := gpuviz.open(path))
        screen = Screen(session._run)
        for tab in TABS:
            screen.focus.set(tabs=(tab,))
            screen.draw()
    # These need FSDP2, a reused address, a question, a server, other panes, and a rank that has died.
    trace = gpuviz.open(DATA / "trained/resnet-x1.gpuviz")._run.traces[0]
    shapes._gathered_weight(trace, 512)
    assert labels._births(trace, min(label.time for label in trace.notes.tensors.values()))
    baseline.baseline_of(trace, 0)
    monkeypatch.setattr(traces, "names", lambda: [rows.OwnerRow(1, 0, 0, rows.PHASES.index("forward"))])
    traces.write(tmp_path / "server.gpuviz", traces.random_rows(4, 50))
    trace = gpuviz.open(tmp_path / "server.gpuviz")._run.traces[0]
    trace.notes.apply(step_rows.Call(trace.start + n * 10**6, 1, None, None, 0, 0, 0) for n in range(5))
    assert len(served_calls(trace).numbers) == 5
    group, *_ = (matched := matched_calls(gpuviz.open(tmp_path / "hung")._run)).groups
    lanes.arrival_skew(matched, lanes.lane(matched, 0, group, 0, NEVER))
    assert grids.lateness_grid(matched)
    monkeypatch.setattr(waits, "state_of", lambda *_: Liveness("dead", "is dead"))
    gpuviz.open(h100 / "hang").report()

    assert audit.unnamed == {}
    # A new use of a cache must be reached above.
    uses = {str(file): len(re.findall(r"(?<!line)cache\.get\(", file.read_text())) for file in PACKAGE.rglob("*.py")}
    assert collections.Counter(file for file, _ in audit.places) == +collections.Counter(uses)
