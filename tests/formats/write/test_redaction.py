"""A secret is planted in every source of text, and every export is searched for it."""

import base64
import gzip
import io
import json
import pickle
import pwd
import re
import socket
import subprocess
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
from gpuviz.session.file.collectives import COLLECTIVE
from gpuviz.session.file.header import Header
from gpuviz.session.status import State, process_status
from gpuviz.session.tables import facts, group_rows, model_rows, rows, variable_rows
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
    for name, value in planted(facts.Info).items():
        if name not in ("rank", "folders", "where"):
            yield facts.InfoRow(name, value)


def lifelike():
    weight = model_rows.ParameterFacts(512, 0, 4, SENTENCE, [1], trains=True)
    yield model_rows.ModuleFacts(1, 0, 0, SENTENCE, SENTENCE, False, [list(weight)])
    part = variable_rows.VariablePart(SECRET, SECRET, 512, 1)
    yield variable_rows.VariablesRow(
        SENTENCE, T, [variable_rows.Variable(SECRET, "variable", SECRET, 0, 512, 512, 1, SENTENCE, [part])]
    )
    yield from (
        rows.FrameRow(2, f"{PATH}/train.py", 7, "step"),
        rows.FrameRow(3, f"C:\\Users\\{SECRET}\\data.py", 1, "f"),
    )
    yield rows.FrameRow(4, f"{PATH}/env/lib/python3.12/site-packages/torch/nn/linear.py", 1, "forward")
    yield rows.FrameRow(5, f"/tmp/torchinductor_{SECRET}/ab/kernel.py", 1, "call")
    yield rows.FrameRow(6, f"{PATH}/pytorch/torch/optim/adam.py", 1, "step")
    yield from (rows.Range(7, "mark", SECRET, T, T + 10**6), rows.Range(8, "cell", 1, T, T + 10**6))
    yield from (
        group_rows.LabelRow(2, f"{SECRET}_group"),
        group_rows.LabelRow(3, "all_reduce"),
        group_rows.LabelRow(4, f"Timed out on {SECRET}"),
    )
    yield group_rows.GroupRow(f"{SECRET}_group", [0, 1], f"{SECRET}ccl", f"mesh_{SECRET}", T)
    yield rows.SettingsRow(T, f"max_split_size_mb:128,{SECRET}:1,pinned_{SECRET}:{SECRET},pinned_{SECRET}_too:1")
    yield rows.DeviceRow(0, {"name": "NVIDIA H100 80GB HBM3", "uuid": SECRET, "total_memory": 1 << 30})
    yield from facts.info_rows(mode=("history", f"g++ failed; see {PATH}/log"), error=f"{SECRET}.Error: {SECRET}")
    yield from facts.info_rows(folders={"torch": f"{PATH}/pytorch/torch"}, where=(T, [(f"{PATH}/train.py", 1, "f")]))
    yield from facts.info_rows(versions={"torch": f"2.9.0+{SECRET}"}, succeeded=False)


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

    assert SECRET in exported(False)  # The search can find it.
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


def redacted(tmp_path, monkeypatch, *notes, **header):
    monkeypatch.setattr(traces, "names", lambda names=traces.names: [*names(), *notes])
    traces.write(tmp_path / "a.gpuviz", traces.random_rows(1, 50), **header)
    return Trace(gpuviz.open(tmp_path / "a.gpuviz").export(tmp_path / "b.gpuviz", redact=True)).notes


@pytest.mark.parametrize(
    ("path", "user", "shown"),
    [
        ("/home/alice.wong/p/alice_wong_model.py", None, "redacted_model.py"),
        ("/home/alice.wong/p/awong2.py", None, "redacted2.py"),
        ("/home/alice/p/trainAlice.py", None, "trainredacted.py"),
        ("/home/alice/p/myalicenet_v2.py", None, "redacted_v2.py"),
        ("/home/alicewong/p/WONG-model.py", None, "redacted-model.py"),
        ("/home/wei.li/p/LiNet_linear.py", None, "redactedNet_linear.py"),
        ("/Users/jose/p/Jose\u0301_model.py", None, "name0"),
        ("/Users/jose/p/José_model.py", None, "redacted_model.py"),
        ("/home/bob/resnet/bobs_resnet.py", None, "redacted_resnet.py"),
        ("/workspace/resnet/alice_resnet.py", "alice", "redacted_resnet.py"),
        ("/scratch/alice/src/train/train_alice.py", None, "train_redacted.py"),
        ("/home/ubuntu/alice-wong/model/wong_model.py", "ubuntu", "redacted_model.py"),
        ("/opt/lib/python3.12/site-packages/alice_tools/net.py", "alice", "/site-packages/redacted_tools/net.py"),
    ],
)
def test_no_spelling_of_another_accounts_name_survives(tmp_path, monkeypatch, path, user, shown):
    notes = redacted(tmp_path, monkeypatch, rows.FrameRow(1, path, 7, "step"), *facts.info_rows(user=user))
    assert notes.frame(1) == (shown, 7, "step") and "user" not in notes.info


def test_a_name_is_found_in_any_path_and_in_the_accounts_full_name(tmp_path, monkeypatch):
    account = pwd.struct_passwd(("u123", "", 1, 1, "Alice Wong,,,", "", ""))
    monkeypatch.setattr(pwd, "getpwnam", {"u123": account}.__getitem__)
    named = rows.FrameRow(1, "net_by_wong.py", 7, "u123_step")
    notes = redacted(tmp_path, monkeypatch, named, *facts.info_rows(folders={"torch": "/home/u123/env/torch"}))
    assert notes.frame(1) == ("net_by_redacted.py", 7, "redacted_step")


def test_torchs_own_names_do_not_give_a_user_away(tmp_path, monkeypatch):
    frame = rows.FrameRow(1, "/home/adam/env/site-packages/torch/optim/adam.py", 7, "_fused_adam")
    own = rows.FrameRow(2, "/home/adam/adam_net.py", 1, "f")
    notes = redacted(tmp_path, monkeypatch, frame, own, model_rows.OptimizerRow("AdamW", "torch", {}))
    assert notes.frame(1) == ("/site-packages/torch/optim/adam.py", 7, "_fused_adam")
    assert notes.frame(2).file == "redacted_net.py" and list(notes.optimizers) == ["AdamW"]


def record_as_alice():
    import os

    import torch

    os.environ["LOGNAME"], names = "alice.wong", {"torch": torch}
    source = "class AliceNet(torch.nn.Module):\n    def forward(self): return torch.ones(1 << 16)"
    exec(compile(source, "/workspace/train_by_awong.py", "exec"), names)
    with gpuviz.record("a.gpuviz"):
        names["AliceNet"]()()


def test_a_real_recording_loses_its_account_in_every_format(cpu, tmp_path):
    cpu.call(record_as_alice)
    for suffix in WRITERS:
        files = export_run(gpuviz.open(cpu.folder / "a.gpuviz")._run, tmp_path / f"out/a{suffix}", redact=True)
        text = "".join(contents(file.read_bytes(), tmp_path / "scratch") for file in files)
        assert suffix == ".json" or "train_by_redacted.py" in text  # Perfetto's names a line only for an OOM or a call.
        assert re.findall(r"(?i)alice.?(?:net|wong)|awong", text) == []


@pytest.mark.parametrize("redact", [False, True])
def test_a_killed_job_stays_killed_on_any_host(tmp_path, monkeypatch, redact):
    (gone := subprocess.Popen(["true"])).wait()
    file = tmp_path / "a.gpuviz"
    traces.write(file, traces.random_rows(1, 50), finish=False, host=socket.gethostname(), pid=gone.pid)
    assert process_status(Trace(file), followed=False).state is State.KILLED
    copy = gpuviz.open(file).export(tmp_path / "b.gpuviz", redact=redact)
    monkeypatch.setattr(socket, "gethostname", lambda: "another")
    assert process_status(Trace(copy), followed=False).state is State.KILLED
