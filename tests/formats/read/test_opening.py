"""Other tools' files, as users keep them."""

import base64
import gzip
import io
import json
import lzma
import pickle
import shutil
import sys
import tarfile
import zipfile

import pyarrow as pa
import pytest
from truth import H100, MIB, assert_exact, assert_same_blocks, empty, totals

import gpuviz
from gpuviz.formats.read import progress


def opened(path):
    return totals(gpuviz.open(path).report())


def verdicts(path):
    return [(finding["kind"], finding["ranks"]) for finding in gpuviz.open(path).report()["findings"]]


@pytest.mark.parametrize(
    "name", ["train", "varlen", "fragmented_oom", "fragmented_oom-expandable", "streams", "graphs-cpp-stacks"]
)
def test_totals_equal_pytorchs(h100, name):
    assert opened(h100 / f"{name}.pickle") == {"cuda:0": H100[name]}


def test_a_ring_that_wrapped_begins_where_the_whole_trace_was(h100):
    whole, wrapped = (gpuviz.open(h100 / f"{name}.pickle") for name in ("varlen", "varlen-wrapped"))
    blocks = wrapped.allocations()
    sizes = whole.allocations()["size"].to_pylist()[-(recent := len(blocks) - blocks["allocated_at"].null_count) :]
    assert blocks["size"].to_pylist()[-recent:] == sizes and recent < len(blocks)
    assert opened(wrapped.path)["cuda:0"][:2] == H100["varlen"][:2] and not wrapped.report()["warnings"]


def zipped(data):
    with zipfile.ZipFile(packed := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("../out/a", data)
        archive.writestr("notes.txt", "hello")
    return packed.getvalue()


def tarred(data):
    with tarfile.open(fileobj=(packed := io.BytesIO()), mode="w") as archive:
        (member := tarfile.TarInfo("a")).size = len(data)
        archive.addfile(member, io.BytesIO(data))
    return packed.getvalue()


def without(key, value):
    if isinstance(value, dict):
        return {name: without(key, inner) for name, inner in value.items() if name != key}
    return [without(key, inner) for inner in value] if isinstance(value, list) else value


def as_page(data):
    return (
        f'<html><script>const local_files = [{{"name": "s", "base64": "{base64.b64encode(data).decode()}"}}]'.encode()
    )


WAYS = {
    **{f"protocol {n}": lambda s, n=n: pickle.dumps(s, n) for n in range(2, 6)},
    **{
        encoding: lambda s, e=encoding: json.dumps(s).encode(e)
        for encoding in ("utf-8", "utf-8-sig", "utf-16", "utf-16-be")
    },
    "crlf": lambda s: ("\n" + json.dumps(s, indent=1)).replace("\n", "\r\n").encode(),
    "memory_viz": lambda s: as_page(pickle.dumps(s)),
    "gzip": lambda s: gzip.compress(pickle.dumps(s)),
    "xz": lambda s: lzma.compress(json.dumps(s).encode()),
    "zip": lambda s: zipped(gzip.compress(pickle.dumps(s))),
    "tar.zst": lambda s: pa.compress(tarred(pickle.dumps(s)), "zstd", asbytes=True),
    **{
        f"no {key}": lambda s, k=key: pickle.dumps(without(k, s)) for key in ("time_us", "frames", "allocator_settings")
    },
}


@pytest.mark.parametrize("save", WAYS.values(), ids=WAYS)
def test_one_snapshot_saved_in_many_ways(h100, tmp_path, save):
    (tmp_path / "any name").write_bytes(save(pickle.loads((h100 / "streams.pickle").read_bytes())))
    assert opened(tmp_path / "any name") == {"cuda:0": H100["streams"]}


def test_the_oldest_schema_has_no_trace_and_no_addresses(tmp_path):
    history = [{"addr": 4096, "real_size": 1000, "frames": [{"filename": "C:\\me\\a.py", "name": "f", "line": 3}]}]
    blocks = [{"size": 512, "state": "inactive"}, {"size": 1024, "state": "active_allocated", "history": history}]
    (tmp_path / "old").write_bytes(pickle.dumps([{"device": 1, "address": 4096, "total_size": 1536, "blocks": blocks}]))
    (row,) = gpuviz.open(tmp_path / "old").allocations().to_pylist()
    assert (row["device"], row["address"], row["requested"], row["line"], row["allocated_at"]) == (
        "cuda:1",
        4608,
        1000,
        3,
        None,
    )


def test_an_inconsistent_snapshot_opens_with_a_warning(h100, tmp_path, capsys):
    snapshot = pickle.loads((h100 / "streams.pickle").read_bytes())
    snapshot["device_traces"][0].append({"action": "alloc", "addr": 512, "size": 512, "stream": 0, "time_us": 2**51})
    (tmp_path / "odd").write_bytes(pickle.dumps(snapshot))
    (device,) = gpuviz.open(tmp_path / "odd").report()["devices"]
    assert device["inexact"] and device["allocated"] == H100["streams"][0]
    assert "odd: its events do not add up" in capsys.readouterr().err


def snapshot_a_random_job(seed):
    import random

    import torch

    choose, live = random.Random(seed), []
    torch.cuda.init()
    torch.cuda.memory._record_memory_history(stacks="python", max_entries=300 if seed % 2 else 10**6)
    for _ in range(600):
        live.append(empty(choose.randrange(1, 30 * MIB) >> choose.choice([0, 0, 8]), f"cuda:{choose.randrange(2)}"))
        choose.shuffle(live)
        del live[: choose.choice([0, 0, 2, 1])]
        if choose.random() < 0.02:
            torch.cuda.empty_cache()
    torch.cuda.memory._dump_snapshot("dump")
    session = gpuviz.open("dump")
    assert_same_blocks(session)
    assert not session.report()["warnings"]
    if not seed % 2:
        assert_exact(session.report())


@pytest.mark.parametrize(
    ("seed", "settings"),
    [(0, "roundup_power2_divisions:[4:2,16:8,>:4],max_split_size_mb:24"), (1, "expandable_segments:True"), (3, "")],
)
def test_snapshots_of_the_real_allocator(fake_gpus, seed, settings):
    fake_gpus.call(snapshot_a_random_job, seed, settings=settings)


def snapshot_the_host():
    import torch

    if torch.__version__ < "2.14":
        return None
    torch.cuda.init()
    torch.cuda.memory._record_memory_history(stacks="python", record_pinned_host_memory=True)
    kept = [empty(size, "cpu", pin_memory=True) for size in (4096, 1 << 20)][:1]
    torch.cuda.memory._dump_snapshot("dump")
    last = gpuviz.open("dump").pinned().to_pylist()[-1]
    return last["held"], last["in_use"], len(gpuviz.open("dump").allocations(device="pinned")), len(kept)


def test_a_host_trace(fake_gpus):
    assert fake_gpus.call(snapshot_the_host) in (None, [4096 + MIB, 4096, 2, 1])


def profile_the_cpu():
    import torch

    model = torch.nn.Linear(256, 256)
    with torch.profiler.profile(profile_memory=True, with_stack=True, record_shapes=True) as profile:
        model(torch.ones(512, 256)).sum().backward()
    profile.export_chrome_trace("trace.json")
    with open("trace.json") as file:  # noqa: PTH123
        peak = max(e["args"]["Total Allocated"] for e in json.load(file)["traceEvents"] if e["name"] == "[memory]")
    session = gpuviz.open("trace.json")
    assert session.report()["devices"][0]["peak_allocated"] == peak
    described = [(row["operator"], row["dtype"], row["shape"]) for row in session.allocations().to_pylist()]
    assert described[:2] == [("aten::ones", "float32", [512, 256]), ("aten::addmm", "float32", [512, 256])]
    assert ("aten::mm", "float32", [256, 256]) in described
    return sorted({(row["module"] or "", row["phase"]) for row in session.allocations().to_pylist() if row["phase"]})


def test_a_profilers_memory_events(cpu):
    assert cpu.call(profile_the_cpu) == [["", "backward"], ["Linear_0", "forward"]]


@pytest.mark.parametrize("kept", ["*", "nccl*", "profile*"])
def test_a_straggler_shows_in_either_file_and_counts_once(h100, tmp_path, kept):
    for file in (h100 / "ddp-straggler").glob(kept):
        shutil.copy(file, tmp_path)
    assert [verdict for verdict in verdicts(tmp_path) if verdict[0] != "fragmentation"] == [("straggler", [1])]
    assert gpuviz.open(tmp_path).report()["collectives"]["count"] == (26 if kept == "profile*" else 32)


def test_coalesced_messages_are_no_hang(h100):
    assert verdicts(h100 / "fsdp") == [("slow_step", [])]  # Its tiny model spends 95% of each step in collectives.


@pytest.mark.parametrize("name", ["dump-{}.bin", "job77/rank{}/fr", "2026-01-31_{}_of_3.json.gz", "node_{}"])
def test_a_hang_under_any_names_beside_unrelated_files(h100, tmp_path, name, capsys):
    for rank in range(3):
        (file := tmp_path / name.format(rank)).parent.mkdir(parents=True, exist_ok=True)
        data = (h100 / f"hang/nccl_trace_rank_{rank}").read_bytes()
        file.write_bytes(gzip.compress(json.dumps(pickle.loads(data)).encode()) if "json" in name else data)
    (tmp_path / "config.json").write_text('{"lr": 1}')
    (tmp_path / "model.pt").write_bytes(zipped(pickle.dumps(print)))
    (tmp_path / "empty.log").touch()
    assert verdicts(tmp_path) == [("hang", [1])] and not capsys.readouterr().err


def test_dumps_of_unfinished_calls_only(tmp_path):
    """Rank 1's GPU stopped inside a call that rank 0 finished. Rank 2 waits for rank 0, and rank 3 has no entry."""
    groups = {"1": [0, 1], "2": [0, 2], "3": [3]}
    for rank, pending in enumerate([[("1", 8), ("2", 5)], [("1", 7), ("1", 8)], [("2", 5)], []]):
        entries = [
            {
                "record_id": n,
                "process_group": (group, ""),
                "collective_seq_id": sequence,
                "profiling_name": "nccl:all_reduce",
            }
            | {"time_created_ns": 10**18 + n, "state": "scheduled", "retired": False}
            for n, (group, sequence) in enumerate(pending)
        ]
        mine = {name: {"ranks": str(members)} for name, members in groups.items() if rank in members}
        (tmp_path / f"x{rank}").write_bytes(pickle.dumps({"version": "2.9", "pg_config": mine, "entries": entries}))
    assert verdicts(tmp_path) == [("hang", [1])]


@pytest.mark.parametrize("damage", [b"", b"\x80\x04garbage", None])
def test_one_bad_rank_leaves_the_rest(h100, tmp_path, capsys, damage):
    folder = shutil.copytree(h100 / "fsdp", tmp_path / "run")
    bad = folder / "memory_1.pickle"
    bad.write_bytes(bad.read_bytes()[:9000] if damage is None else damage)
    report = gpuviz.open(folder).report()
    assert [device["rank"] for device in report["devices"]] == [0] and report["collectives"]["count"] == 152
    (line,) = capsys.readouterr().err.splitlines()
    assert "memory_1.pickle" in line and "left out" in line


def test_a_long_load_shows_progress(h100, monkeypatch, capsys):
    monkeypatch.setattr(progress, "QUIET_S", 0)
    monkeypatch.delitem(sys.modules, "ipykernel", raising=False)  # which another test may have imported
    gpuviz.open(h100 / "fsdp")
    assert "reading" in capsys.readouterr().err


def test_opening_imports_neither_torch_nor_bokeh(h100, cpu):
    assert cpu.report_without_torch(h100 / "ddp-straggler")["collectives"]["count"] == 32
