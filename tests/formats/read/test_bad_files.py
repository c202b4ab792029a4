import contextlib
import gzip
import io
import json
import os
import pickle

import pytest
from hypothesis import given
from hypothesis import strategies as st
from test_opening import as_page, tarred, zipped

import gpuviz
from gpuviz.formats.read.unpacking import bounds


class Trap:
    def __reduce__(self):
        return os.mkdir, ("sprung",)


def nested(depth):
    return b"\x80\x02" + b"]" * depth + b"a" * (depth - 1) + b"."


BAD = {
    "the file is empty": b"",
    "not a gpuviz recording, a memory snapshot": b"hello",
    "asks for a global": pickle.dumps({"segments": [Trap()]}),
    "the pickle is cut off": pickle.dumps({"segments": [1] * 100})[:-20],
    "the pickle is corrupt": b"\x80\x02]r\xff\xff\xff\x7f.",
    "nested deeper than 200": nested(201),
    "is nested deeper": b"[" * 201 + b"]" * 201,
    "a tuple that is too large": b"\x80\x02})" + b"q\x00h\x00\x86" * 60 + b"Ns.",
    "the JSON is cut off": b'{"segments": [',
    "cut off or corrupt": gzip.compress(pickle.dumps({"segments": []}))[:-12],
    "'address' is missing": pickle.dumps({"segments": [{"total_size": 1}]}),
    "the page holds no snapshot": b"<html>",
    "format version 9, but this gpuviz reads up to 1": b"\x89GPUVIZ\n\x09" + bytes(15),
    "more than 16,384 ranks": json.dumps({"pg_config": {"0": {"ranks": "[0, 16384]"}}, "entries": []}).encode(),
    "over the limit": gzip.compress(b"[" + b" " * 100_000),
}


@pytest.mark.parametrize(("cause", "content"), BAD.items(), ids=list(BAD))
def test_one_line_names_the_file_and_the_cause(tmp_path, monkeypatch, cause, content):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr(bounds, "LARGEST_FILE", 50_000)
    (tmp_path / "mine").write_bytes(content)
    with pytest.raises(gpuviz.GpuvizError, match=f"^{tmp_path}/mine: .*{cause}.*$"):
        gpuviz.open("mine")
    assert not (tmp_path / "sprung").exists()


@pytest.fixture(scope="module")
def samples(h100, tmp_path_factory):
    folder, snapshot = tmp_path_factory.mktemp("samples"), (h100 / "fragmented_oom.pickle").read_bytes()
    ranks = gpuviz.open(h100 / "hang")
    profile = json.loads(gzip.decompress((h100 / "ddp-straggler/profile_0.json.gz").read_bytes()))
    memory = {"ph": "i", "cat": "cpu_instant_event", "name": "[memory]", "tid": 1, "ts": 5}
    memory["args"] = {
        "Bytes": 512,
        "Addr": 1024,
        "Device Type": 1,
        "Device Id": 0,
        "Total Allocated": 1024,
        "Total Reserved": 2048,
    }
    profile["traceEvents"] = [memory, *[event for event in profile["traceEvents"] if "nccl" in str(event)][::8]]
    return {
        "snapshot": snapshot,
        "dump": (h100 / "hang/nccl_trace_rank_0").read_bytes(),
        "profile": json.dumps(profile).encode(),
        "perfetto": ranks.export(folder / "a.json").read_bytes(),
        "ranks": ranks.export(folder / "a.gpuviz").read_bytes(),
        "page": as_page(snapshot),
        "zip": zipped(snapshot),
        "tar.gz": gzip.compress(tarred(snapshot)),
    }


def opens_or_refuses(file, content):
    file.write_bytes(content)
    try:
        with contextlib.redirect_stderr(io.StringIO()):
            session = gpuviz.open(file)
            session.allocations(), session.segments(), session.pinned(), session.collectives()
            return json.loads(json.dumps(session.report()))["version"] == 1
    except gpuviz.GpuvizError as error:
        return file.name in str(error) and "\n" not in str(error)


@pytest.mark.parametrize("kind", ["snapshot", "dump", "profile", "perfetto", "ranks", "page", "zip", "tar.gz"])
@given(random=st.randoms(use_true_random=True))
def test_mutated_and_cut_bytes(samples, tmp_path, kind, random):
    content = bytearray(samples[kind])
    for _ in range(random.choice([0, 1, 1, 4])):
        content[random.randrange(len(content))] = random.choice([random.randrange(256), *b"09-"])
    assert opens_or_refuses(tmp_path / "file", content[: random.choice([None, None, random.randrange(len(content))])])


ODD = [None, -1, 0, 2**31, 2**61, 2**70, -(2**62), 1e300, float("nan"), "", "x\ud800", [], [[]], {}, True]


@pytest.mark.parametrize("kind", ["snapshot", "dump", "profile", "perfetto"])
@given(random=st.randoms(use_true_random=True))
def test_mutated_values(samples, tmp_path, kind, random):
    codec = json if samples[kind].startswith(b"{") else pickle
    document, places = codec.loads(samples[kind]), {}

    def collect(value):
        for key in list(value) if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ():
            places.setdefault(key if isinstance(key, str) else "", []).append((value, key))
            collect(value[key])

    collect(document)
    for name in random.sample(sorted(places), 2):
        holder, key = random.choice(places[name])
        holder[key] = random.choice(ODD)
    content = codec.dumps(document)
    assert opens_or_refuses(tmp_path / "file", content.encode() if codec is json else content)
