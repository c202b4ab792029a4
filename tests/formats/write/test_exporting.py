import json
import pickle
import zipfile

import pytest
import traces
from processes import ROOT, Python
from pyarrow import parquet
from truth import totals_by_rank

import gpuviz
from gpuviz.session.file import writer


@pytest.mark.parametrize("suffix", [".gpuviz", ".html", ".pickle", ".json"])
@pytest.mark.parametrize("source", ["ddp-straggler", "varlen-wrapped.pickle", "fragmented_oom-expandable.pickle"])
def test_export_then_open_gives_the_same_totals(h100, tmp_path, source, suffix):
    session = gpuviz.open(h100 / source)
    again = gpuviz.open(session.export(tmp_path / f"out{suffix}"))
    assert totals_by_rank(again) == totals_by_rank(session)
    assert suffix == ".pickle" or len(again.collectives()) == len(session.collectives())
    if suffix == ".gpuviz":
        assert again.allocations().to_pylist() == session.allocations().to_pylist()
        assert again.report()["findings"] == session.report()["findings"]


@pytest.mark.parametrize("max_disk", [None, 60_000])
def test_a_recording_of_many_chunks_whole_and_cut(tmp_path, monkeypatch, max_disk):
    monkeypatch.setattr(writer, "CHUNK_EVENTS", 600)
    events = traces.write(tmp_path / "a.gpuviz", traces.random_rows(1, 9000), max_disk=max_disk)
    session = gpuviz.open(tmp_path / "a.gpuviz")
    assert gpuviz.open(session.export(tmp_path / "b.gpuviz")).report()["devices"] == session.report()["devices"]
    times, by_owner = traces.levels(events)
    start, end = (int(times[index]) // 1000 * 1000 + 999 for index in (-900, -300))
    inside = by_owner.sum(axis=1)[times.searchsorted(start, "right") - 1 : times.searchsorted(end, "right")]
    for suffix in (".gpuviz", ".pickle"):
        (device,) = gpuviz.open(session.export(tmp_path / f"c{suffix}", start=start, end=end)).report()["devices"]
        assert (device["allocated"], device["peak_allocated"]) == (inside[-1], inside.max())


def test_pytorchs_viewer_accepts_the_snapshot(h100, tmp_path):
    from torch.cuda import _memory_viz as viewer

    snapshot = pickle.loads(gpuviz.open(h100 / "varlen-wrapped.pickle").export(tmp_path / "a.pickle").read_bytes())
    assert "total_reserved: 19.1GiB" in viewer.segsum(snapshot) and "cudaMalloc" in viewer.trace(snapshot)
    (tmp_path / "theirs.html").write_text(viewer.trace_plot(snapshot))
    assert totals_by_rank(gpuviz.open(tmp_path / "theirs.html")) == totals_by_rank(gpuviz.open(tmp_path / "a.pickle"))


def test_a_perfetto_tracks_slices_never_overlap(h100, tmp_path):
    events = json.loads(gpuviz.open(h100 / "ddp-straggler").export(tmp_path / "a.json").read_text())["traceEvents"]
    slices = sorted((e["pid"], e["tid"], e["ts"], e["ts"] + e["dur"]) for e in events if e["ph"] == "X")
    assert len(slices) > 32 and all(
        a[:2] != b[:2] or a[3] <= b[2] + 1e-6 for a, b in zip(slices, slices[1:], strict=False)
    )


def test_a_perfetto_trace_follows_the_trace_event_format(h100, tmp_path):
    """Each kind of event has the fields that Chrome's Trace Event Format requires, or Perfetto would drop it."""
    text = gpuviz.open(h100 / "ddp-straggler").export(tmp_path / "a.json").read_text()
    events = json.loads(text, parse_constant=pytest.fail)["traceEvents"]  # NaN and Infinity are not JSON.
    for event in events:
        assert [type(event[name]) for name in ("name", "pid", "tid")] == [str, int, int] and event["ts"] >= 0
        match event:
            case {"ph": "X", "dur": duration, "cat": str()}:
                assert duration >= 0
            case {"ph": "C", "args": counters}:
                assert counters and all(type(value) is int for value in counters.values())
            case {"ph": "M", "name": "process_name" | "thread_name", "args": {"name": str()}} | {"ph": "i", "s": "p"}:
                pass
            case _:
                pytest.fail(f"malformed: {event}")
    named = {(event["pid"], event["tid"]) for event in events if event["name"] == "thread_name"}
    assert {(event["pid"], event["tid"]) for event in events if event["ph"] == "X"} == named
    assert sum(event.get("cat") == "collective" for event in events) == 32


def test_parquet_tables_of_one_rank(h100, tmp_path):
    session = gpuviz.open(h100 / "ddp-straggler")
    session.export(tmp_path / "run.parquet", ranks=[1])
    assert parquet.read_table(tmp_path / "run.parquet").to_pylist() == session.allocations(rank=1).to_pylist()
    assert parquet.read_table(tmp_path / "run.collectives.parquet")["rank"].to_pylist() == [1] * 16


def test_a_failed_export_damages_nothing(h100, tmp_path, monkeypatch):
    def disk_full(self, *arguments):
        raise OSError(28, "No space left on device")

    session, target = gpuviz.open(h100 / "fsdp"), tmp_path / "a.gpuviz"
    target.write_text("precious")
    for options, cause in (
        ({"ranks": [9]}, "no rank 9"),
        ({"start": 5, "end": 6}, "nothing was recorded"),
        ({}, "No space"),
    ):
        monkeypatch.setattr(zipfile.ZipFile, "write", disk_full)
        with pytest.raises(gpuviz.GpuvizError, match=cause):
            session.export(target, **options)
    assert [file.read_text() for file in tmp_path.iterdir()] == ["precious"]


def test_diff_adds_up_and_names_the_line(h100):
    changes = gpuviz.diff(h100 / "train.pickle", gpuviz.open(h100 / "varlen.pickle")).to_pylist()
    peaks = [totals_by_rank(gpuviz.open(h100 / f"{name}.pickle"))[0][4] for name in ("train", "varlen")]
    assert [sum(row[side] for row in changes) for side in "ab"] == peaks
    assert next(row for row in changes if row["file"])["owner"] == "record.py:25 › loss_utils.py:40"


def test_the_commands(h100, tmp_path):
    python = Python(tmp_path, {})
    python.run("-m", "gpuviz", "export", h100 / "fsdp", "one.gpuviz", "--ranks", "1", "--start", "0.5", "--redact")
    assert [process["rank"] for process in gpuviz.open(tmp_path / "one.gpuviz").report()["processes"]] == [1]
    assert "No owner changed" in python.run("-m", "gpuviz", "diff", "one.gpuviz", "one.gpuviz")
    python.run("-m", "gpuviz", "export", "one.gpuviz", "out.txt", status=2)
    assert "out.txt: the suffix" in python.stderr


@pytest.mark.parametrize("name", ["gpu.gpuviz", "ranks.gpuviz", "killed.gpuviz"])
def test_files_of_format_1_open_whole(name):
    session = gpuviz.open(ROOT / "tests/data/format-1" / name)
    expected = json.loads((ROOT / "tests/data/format-1/contents.json").read_text())[name]
    assert [list(row) for row in totals_by_rank(session)] == expected["totals"]
    assert [len(session.allocations()), len(session.collectives()), len(session.pinned())] == expected["rows"]


def record_a_weight_in_a_batchs_place():
    import torch

    with gpuviz.record("job.gpuviz"):
        batch = torch.empty(512, 512, device="cuda")
        address = batch.data_ptr()
        del batch
        model = torch.nn.Linear(512, 512, bias=False, device="cuda")
        model(torch.empty(1, 512, device="cuda"))
    assert model.weight.data_ptr() == address


def test_a_cut_copy_does_not_give_a_block_the_role_of_a_later_one(fake_gpus, tmp_path):
    fake_gpus.call(record_a_weight_in_a_batchs_place)
    batch, weight, *_ = (whole := gpuviz.open(tmp_path / "job.gpuviz")).allocations().to_pylist()
    cut = gpuviz.open(whole.export(tmp_path / "cut.gpuviz", end=batch["free_requested_at"] - 1))
    assert (weight["role"], cut.allocations()["role"].to_pylist()) == ("parameters", ["data and other"])
