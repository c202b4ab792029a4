"""Damage is reported wherever a recording is read or copied, with the span that was lost."""

import json

import pyarrow.parquet
import pytest
import traces
from hypothesis import given
from hypothesis import strategies as st

import gpuviz
from gpuviz.api import run_of
from gpuviz.session.file import records
from gpuviz.views.screen import Screen

pytestmark = pytest.mark.usefixtures("small_chunks")

ROWS = traces.random_rows(1, 2000)


def flipped(path, at, bit=0):
    data = bytearray(path.read_bytes())
    data[at] ^= 1 << bit
    (copy := path.with_name("damaged.gpuviz")).write_bytes(data)
    return copy


def records_of(path):
    return list(records.RecordFile(path).records(records.PREAMBLE.size, path.stat().st_size))


@pytest.mark.parametrize("finish", [True, False])
@given(st.floats(0, 1, exclude_max=True), st.integers(0, 7))
def test_a_flipped_bit_removes_only_blocks_that_lived_in_the_reported_span(tmp_path, finish, share, bit):
    if not (path := tmp_path / "a.gpuviz").exists():
        traces.write(path, ROWS, finish=finish)
    first, *_, last = records_of(path)  # A last record whose length has grown looks like one still being written.
    session = gpuviz.open(flipped(path, first.end + int((last.offset - first.end) * share), bit))
    left = set(session.allocations()["allocated_at"].to_pylist())
    gone = [row for row in gpuviz.open(path).allocations().to_pylist() if row["allocated_at"] not in left]
    (loss,) = run_of(session).traces[0].damage.all_losses()
    assert all(row["allocated_at"] <= loss.end and (row["freed_at"] or loss.end) >= loss.start for row in gone)
    assert session.report()["warnings"] == [f"{session.path}: {loss.message}"]


@pytest.fixture
def damaged(tmp_path):
    traces.write(path := tmp_path / "a.gpuviz", ROWS)
    return flipped(path, [record for record in records_of(path) if record.kind == records.EVENTS][7].offset + 20)


def test_tables_and_the_screen_say_what_is_missing(damaged, capsys):
    session = gpuviz.open(damaged)
    (warning,) = session.report()["warnings"]
    assert "so what happened from 0.0" in warning and capsys.readouterr().err == f"gpuviz: {warning}\n"
    tables = [session.allocations(), session.segments(), session.pinned(), session.collectives()]
    tables.append(pyarrow.parquet.read_table(session.export(damaged.with_suffix(".parquet"))))
    assert [json.loads(table.schema.metadata[b"gpuviz.missing"]) for table in tables] == [[warning]] * 5
    screen = Screen(run_of(session))
    screen.draw()
    assert warning in screen.root.select_one({"name": "header-frame"}).data["json"][0]


@pytest.mark.parametrize("suffix", [".gpuviz", ".html", ".json", ".pickle"])
def test_an_export_remembers_the_damage(damaged, suffix):
    copy = gpuviz.open(damaged).export(damaged.with_name(f"copy{suffix}"))
    assert any("is damaged at byte" in warning for warning in gpuviz.open(copy).report()["warnings"])
