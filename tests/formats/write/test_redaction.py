"""A secret is planted in every source of text, and every export is searched for it."""

import base64
import gzip
import io
import json
import pickle
import re
import typing
import zipfile

import numpy as np
import pytest
import traces
from pyarrow import parquet
from truth import totals_by_rank

import gpuviz
from gpuviz.api import WRITERS, export_run
from gpuviz.core import Action
from gpuviz.session import rows
from gpuviz.session.collectives import COLLECTIVE
from gpuviz.session.header import Header
from gpuviz.session.trace import Trace

SECRET = "xyzzy"
PATH = f"/scratch/{SECRET}/{SECRET}-lab"
SENTENCE = f"{SECRET} at {PATH}"
T = traces.START + 1000


def planted(kind):
    """A value of this type, with the secret wherever there can be text."""
    origin, arguments = typing.get_origin(kind), typing.get_args(kind)
    if kind in (str, typing.Any):
        return SENTENCE
    if typing.is_typeddict(kind):
        return {name: planted(each) for name, each in typing.get_type_hints(kind).items()}
    if origin is tuple:
        return [planted(each) for each in arguments]
    if origin is dict:
        return {SECRET: planted(arguments[1])}
    if origin in (list, typing.get_origin(typing.Sequence[int])):
        return [planted(arguments[0])]
    return planted(str if str in arguments else arguments[0]) if arguments else kind is not bool and 1


def every_table():
    """These follow the row types, so a new table or fact is covered as soon as it is defined."""
    for kind in rows.ROW_TYPES.values():
        yield kind(*map(planted, typing.get_type_hints(kind).values()))
    for name, value in planted(rows.Info).items():
        if name not in ("rank", "folders", "where"):
            yield rows.InfoRow(name, value)


def lifelike():
    yield from (
        rows.FrameRow(2, f"{PATH}/train.py", 7, "step"),
        rows.FrameRow(3, f"C:\\Users\\{SECRET}\\data.py", 1, "f"),
    )
    yield rows.FrameRow(4, f"{PATH}/env/lib/python3.12/site-packages/torch/nn/linear.py", 1, "forward")
    yield rows.FrameRow(5, f"/tmp/torchinductor_{SECRET}/ab/kernel.py", 1, "call")
    yield rows.FrameRow(6, f"{PATH}/pytorch/torch/optim/adam.py", 1, "step")
    yield from (rows.Range(7, "mark", SECRET, T, T + 10**6), rows.Range(8, "cell", 1, T, T + 10**6))
    yield from (
        rows.LabelRow(2, f"{SECRET}_group"),
        rows.LabelRow(3, "all_reduce"),
        rows.LabelRow(4, f"Timed out on {SECRET}"),
    )
    yield rows.GroupRow(f"{SECRET}_group", [0, 1], f"{SECRET}ccl", f"mesh_{SECRET}", T)
    yield rows.SettingsRow(T, f"max_split_size_mb:128,{SECRET}:1,pinned_{SECRET}:{SECRET},pinned_{SECRET}_too:1")
    yield rows.DeviceRow(0, {"name": "NVIDIA H100 80GB HBM3", "uuid": SECRET, "total_memory": 1 << 30})
    yield from rows.info_rows(mode=("history", f"g++ failed; see {PATH}/log"), error=f"{SECRET}.Error: {SECRET}")
    yield from rows.info_rows(folders={"torch": f"{PATH}/pytorch/torch"}, where=(T, [(f"{PATH}/train.py", 1, "f")]))
    yield from rows.info_rows(versions={"torch": f"2.9.0+{SECRET}"}, succeeded=False)


@pytest.fixture
def session(tmp_path):
    (folder := tmp_path / SECRET).mkdir()
    for rank in (0, 1):
        header = planted(Header) | {"time": traces.START, "rank": rank, "imported": False, "descendant": False}
        header |= {"host": f"{SECRET}-{rank}.example.org", "mode": "native", "a_later_key": SECRET}
        writer = traces.Writer(folder / f"{SECRET}{rank}.gpuviz", header)
        writer.notes([*traces.names(), *every_table(), *lifelike()])
        events = traces.as_events([*traces.random_rows(rank, 300), (10**6, Action.OOM, 0, 1 << 30, 2)])
        writer.checkpoint(0, events[:0], traces.START)
        writer.events(events)
        call = np.zeros(1, COLLECTIVE)
        call[["id", "sequence", "group", "operation", "dtype", "error", "peer"]] = 1, 1, 2, 3, 1, 4, -1
        call[["issued_at", "started_at", "ended_at"]] = T, T, T + 1000
        writer.collectives(call)
        writer.stop(T + 10**9, f"cannot write to {PATH}")
    (folder / f"{SECRET}-damaged.gpuviz").write_text(SECRET)
    return gpuviz.open(folder)


def contents(data, scratch):
    """All the text in an export, through every kind of packing that it uses."""
    if data.startswith(b"PK"):
        archive = zipfile.ZipFile(io.BytesIO(data))
        return "".join(name + contents(archive.read(name), scratch) for name in archive.namelist())
    if data.startswith(b"\x89GPUVIZ"):
        scratch.write_bytes(data)
        trace = Trace(scratch)
        return repr([trace.header, trace.failure, trace.notes.between(0, 2**62)])
    if data.startswith(b"PAR1"):
        table = parquet.read_table(io.BytesIO(data))
        return repr([table.to_pylist(), table.schema.metadata])
    if data.startswith(b"\x1f\x8b"):
        return gzip.decompress(data).decode(errors="replace")
    if data.startswith(b"\x80"):
        return repr(pickle.loads(data))
    blobs = re.findall(rb'id="gpuviz-(?:data|recording)">([^<]*)', data)
    return data.decode() + "".join(contents(base64.b64decode(blob), scratch) for blob in blobs)


@pytest.mark.parametrize("suffix", WRITERS)
def test_no_export_holds_the_secret(session, tmp_path, suffix):
    def exported(redact):
        files = export_run(session._run, tmp_path / f"{SECRET}-out/a{suffix}", redact=redact)
        return "".join(contents(file.read_bytes(), tmp_path / "scratch") for file in files)

    assert suffix == ".html" or SECRET in exported(False)  # The search can find it. A page is too slow to make twice.
    text = exported(True)
    assert "train.py" in text and re.findall(f".{{0,60}}(?:{SECRET}|scratch/).{{0,20}}", text) == []


def test_the_figures_and_the_code_are_kept(session, tmp_path):
    shared = gpuviz.open(session.export(tmp_path / "a.gpuviz", redact=True))
    assert totals_by_rank(shared) == totals_by_rank(session)
    files = {"train.py", "data.py", "/site-packages/torch/nn/linear.py", "/site-packages/torch/optim/adam.py"}
    assert files <= {row.file for row in shared._run.traces[0].notes.frames.values()}
    report, calls = shared.report(), shared.collectives().to_pylist()
    assert [finding["kind"] for finding in report["findings"]] == [
        each["kind"] for each in session.report()["findings"]
    ]
    assert [(call["operation"], call["error"], call["group_size"]) for call in calls] == [
        ("all_reduce", "timed out", 2)
    ] * 2
    assert report["processes"][0]["allocator_settings"] == "max_split_size_mb:128"
    assert report["devices"][0]["name"] == "NVIDIA H100 80GB HBM3" and "h.3.mlp" in json.dumps(
        shared.allocations().to_pylist()
    )


def test_a_user_or_host_is_taken_out_of_the_names_of_code(tmp_path, monkeypatch):
    named = [rows.FrameRow(1, "/home/ada/ada_train.py", 7, "run_on_turing"), rows.ModuleRow(1, "ada.adapter")]
    monkeypatch.setattr(traces, "names", lambda names=traces.names: names() + named)
    traces.write(tmp_path / "a.gpuviz", traces.random_rows(1, 300), host="turing.example.org")
    notes = Trace(gpuviz.open(tmp_path / "a.gpuviz").export(tmp_path / "b.gpuviz", redact=True)).notes
    assert (*notes.frame(1), notes.modules[1].name) == ("redacted_train.py", 7, "run_on_redacted", "redacted.adapter")
