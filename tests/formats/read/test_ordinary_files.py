"""Files and names as people really make them."""

import bz2
import json
import os
import pickle
import tarfile

import pytest
import traces
from processes import Python
from truth import MIB

import gpuviz
from gpuviz.session.tables.rows import FrameRow, ModuleRow, Range


def snapshot(address=4096, file="train.py"):
    frames = [{"filename": file, "line": 1, "name": "f"}]
    block = {"address": address, "size": 2 * MIB, "requested_size": 9, "state": "active_allocated", "frames": frames}
    segment = {"device": 0, "address": address, "total_size": 2 * MIB, "stream": address, "blocks": [block]}
    return {"segments": [segment | {"segment_type": "large"}], "device_traces": [[]]}


def allocated(path):
    return gpuviz.open(path).report()["devices"][0]["allocated"]


@pytest.mark.parametrize("protocol", range(6))
@pytest.mark.parametrize("level", [None, 1, 5, 9])
def test_every_pickle_protocol_and_bzip2_level(h100, tmp_path, protocol, level):
    data = pickle.dumps(pickle.loads((original := h100 / "fragmented_oom.pickle").read_bytes()), protocol)
    (tmp_path / "a").write_bytes(bz2.compress(data, level) if level else data)
    assert gpuviz.open(tmp_path / "a").allocations().equals(gpuviz.open(original).allocations())


@pytest.mark.parametrize("protocol", [0, 1])
def test_an_old_pickle_cannot_run_code_either(tmp_path, protocol):
    (tmp_path / "a").write_bytes(pickle.dumps({"segments": [os.getcwd]}, protocol))
    with pytest.raises(gpuviz.GpuvizError, match="asks for a global"):
        gpuviz.open(tmp_path / "a")


def test_a_tar_of_a_dot_folder(tmp_path):
    (tmp_path / "a").write_bytes(pickle.dumps(snapshot()))
    with tarfile.open(tmp_path / "cache.tar", "w") as archive:
        archive.add(tmp_path / "a", ".cache/gpuviz/a.pickle")
        archive.add(__file__, ".cache/gpuviz/._a.pickle")
    assert allocated(tmp_path / "cache.tar") == 2 * MIB


def test_an_address_past_63_bits_survives_a_round_trip(tmp_path):
    (tmp_path / "a").write_bytes(pickle.dumps(snapshot(address := 0xFF00 << 48)))
    session = gpuviz.open(tmp_path / "a")
    assert [each % 2**64 for each in session.allocations()["address"].to_pylist()] == [address]
    (segment,) = pickle.loads(session.export(tmp_path / "b.pickle").read_bytes())["segments"]
    assert (segment["address"], segment["stream"], segment["blocks"][0]["address"]) == (address,) * 3
    assert [allocated(session.export(tmp_path / f"b{suffix}")) for suffix in (".gpuviz", ".html")] == [2 * MIB] * 2


def test_a_trace_whose_memory_events_have_no_address(tmp_path):
    events = [
        {"ph": "i", "name": "[memory]", "tid": 1, "ts": time, "args": {"Device Type": 1, "Device Id": 0, "Bytes": size}}
        for time, size in enumerate(MIB * each for each in (100, 100, 30, -100, 60, -100, -30))
    ]
    (tmp_path / "old.json").write_text(json.dumps({"schemaVersion": 1, "traceEvents": events}))
    report = gpuviz.open(tmp_path / "old.json").report()
    assert (report["devices"][0]["peak_allocated"], report["devices"][0]["allocated"]) == (230 * MIB, 60 * MIB)
    assert "reserved memory is unknown" in report["warnings"][0]


def write_with_names(path, name, monkeypatch):
    notes = [
        *traces.names(),
        *(note for n in range(1, 13) for note in (FrameRow(n, f"/{name}/{name}.py", n, name), ModuleRow(n, name))),
        Range(0, "mark", name, traces.START, traces.START + 10**6),
    ]
    monkeypatch.setattr(traces, "names", lambda: notes)
    traces.write(path, traces.random_rows(1, 300), host=name, program=name)


@pytest.mark.parametrize("suffix", [".parquet", ".gpuviz", ".html", ".json", ".pickle"])
def test_names_that_are_not_utf8(tmp_path, monkeypatch, suffix):
    name = os.fsdecode(b"caf\xe9")
    write_with_names(tmp_path / name / "a.gpuviz", name, monkeypatch)
    session = gpuviz.open(tmp_path / name)
    assert set(session.allocations()["module"].to_pylist()) == {"caf\\udce9"} and len(session.segments())
    assert gpuviz.diff(session, session) and session.export(tmp_path / f"{name}{suffix}").stat().st_size


@pytest.mark.parametrize("command", [["report"], ["what-if"], ["diff", "{}"], ["report", "--max-peak", "1"]])
def test_no_control_or_direction_character_reaches_an_ascii_terminal(tmp_path, monkeypatch, command):
    name = "é\x1b[2J\u202egpj\x07\r\x9b"
    write_with_names(tmp_path / name / "a.gpuviz", name, monkeypatch)
    (tmp_path / name / f"{name}.gpuviz").write_text("not a recording")
    arguments = [part.format(name) for part in (*command, name)]
    for locale in ({}, {"LC_ALL": "C", "PYTHONUTF8": "0", "PYTHONCOERCECLOCALE": "0"}):
        python = Python(tmp_path, locale)
        printed = python.run("-m", "gpuviz", *arguments, status=int("--max-peak" in command)) + python.stderr
        assert "\\x1b[2J" in printed and all(line.isprintable() for line in printed.split("\n"))


@pytest.mark.parametrize(("name", "cause"), [("x" * 300, "name too long"), ("~nosuchuser/x", "No such file")])
def test_an_impossible_path_gets_one_line(name, cause):
    with pytest.raises(gpuviz.GpuvizError, match=cause):
        gpuviz.open(name)
