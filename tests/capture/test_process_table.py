"""The table of what gpuviz does to a process, as the manual and `gpuviz doctor` show it, and how GPUVIZ_OFF is read."""

import re

import pytest
from processes import ROOT
from typer.testing import CliRunner

from gpuviz.analysis.finding import KINDS
from gpuviz.capture import doctor, process_changes
from gpuviz.capture.process_changes import CHANGES
from gpuviz.cli import app
from gpuviz.session.modes import NEEDED_FOR

NAMES = [change.name for change in CHANGES]


def test_the_manual_has_the_same_table():
    rows = [f"| `{each.name}` | {each.what} | {each.lost} | {each.at_stop} |" for each in CHANGES]
    written = [line for line in (ROOT / "docs/reference/process.md").read_text().splitlines() if line.startswith("| `")]
    assert written == rows, "\n".join(["docs/reference/process.md should hold:", *rows])


def test_the_gate_knows_rows_and_findings_by_their_real_names():
    assert NEEDED_FOR.keys() <= set(NAMES) and set().union(*NEEDED_FOR.values()) <= set(KINDS)


@pytest.mark.parametrize("value", ["coalescing,gc_callback", " GC_Callback , coalescing,", "gc_callback coalescing"])
def test_case_and_spaces_do_not_matter(monkeypatch, capsys, value):
    monkeypatch.setenv("GPUVIZ_OFF", value)
    assert [name for name in NAMES if process_changes.is_off(name)] == ["coalescing", "gc_callback"]
    assert not capsys.readouterr().err


def test_an_unknown_name_is_told_of_once_and_the_others_still_count(monkeypatch, capsys):
    monkeypatch.setenv("GPUVIZ_OFF", "gc_calback,coalescing")
    assert [name for name in NAMES if process_changes.is_off(name)] == ["coalescing"]
    (notice,) = capsys.readouterr().err.splitlines()
    assert "'gc_calback'" in notice and all(name in notice for name in NAMES)


@pytest.mark.parametrize(("value", "state"), [("heap_scans", "note"), ("heap_scans,nothing", "FAILED")])
def test_doctor_shows_the_table_and_what_is_off(monkeypatch, value, state):
    monkeypatch.setenv("GPUVIZ_OFF", value)
    monkeypatch.setattr("gpuviz.cli.doctor.checks", doctor._machine)  # The other checks are slow.
    printed = CliRunner().invoke(app, ["doctor"]).output
    assert re.search(rf"^{state} +GPUVIZ_OFF", printed, re.MULTILINE)
    rows = re.findall(r"^(on|OFF) +(\w+)", printed, re.MULTILINE)
    assert rows == [("OFF" if name == "heap_scans" else "on", name) for name in NAMES]
    assert all(each.lost in " ".join(printed.split()) for each in CHANGES)
