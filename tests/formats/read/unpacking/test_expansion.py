"""A file that expands past a limit is refused after little work, and one that only compresses well is not."""

import bz2
import functools
import gzip
import io
import json
import lzma
import random
import struct
import tarfile
import tracemalloc
import zipfile

import pyarrow as pa
import pytest
import traces

import gpuviz
from gpuviz.formats.read.unpacking import bounds, compression, inputs
from gpuviz.session.file import columns, records
from gpuviz.units import KIB, MIB

# Everything is scaled down, so that unpacking as far as the limit would be 64 times the patience.
LIMIT, PATIENCE, PIECE = 256 * MIB, 4 * MIB, MIB
START = b'{"traceEvents":['
PADDING = random.Random(0).randbytes(300 * KIB)  # It lifts the limit on the ratio above the limit on the size.
FILLERS = {"spaces": b" ", "events": b'{"ph":"X","name":"aten::mm"},'}
COMPRESS = {
    "gzip": gzip.compress,
    "bzip2": functools.partial(bz2.compress, compresslevel=1),
    "xz": functools.partial(lzma.compress, preset=0),
    "zstd": lambda data: pa.Codec("zstd").compress(data, asbytes=True),
}


@pytest.fixture
def unpacked(monkeypatch):
    """The size of each piece that was unpacked to measure a file."""
    monkeypatch.setattr(bounds, "LARGEST_FILE", LIMIT)
    monkeypatch.setattr(inputs, "_PIECE", PIECE)
    for magic, each in compression._BY_MAGIC.items():
        monkeypatch.setitem(compression._BY_MAGIC, magic, each._replace(patience=PATIENCE))
    pieces, foresee = [], bounds.Budget.foresee

    def counting(budget, consumed, size, **rest):
        pieces.append(size)
        foresee(budget, consumed, size, **rest)

    monkeypatch.setattr(bounds.Budget, "foresee", counting)
    return pieces


def bomb(compress, filler=b" ", start=START):
    return compress(start + PADDING) + compress(filler * (MIB // len(filler))) * 1000


def zipped(members, method=zipfile.ZIP_STORED):
    with zipfile.ZipFile(out := io.BytesIO(), "w", method) as archive:
        for number, member in enumerate(members):
            archive.writestr(f"{number}.json", member)
    return out.getvalue()


def tar_header(size):
    (entry := tarfile.TarInfo("trace.json")).size = size
    return entry.tobuf()


def as_bzip2_member(stream):
    """A zip whose one member is that bzip2 stream, and claims to be small."""
    data = bytearray(zipped([stream]))
    for offset in (8, data.rindex(b"PK\x01\x02") + 10):
        struct.pack_into("<H", data, offset, zipfile.ZIP_BZIP2)
    return bytes(data)


BOMBS = {
    **{
        f"{name} of {kind}": functools.partial(bomb, compress, filler)
        for name, compress in COMPRESS.items()
        for kind, filler in FILLERS.items()
    },
    "tar.gz": lambda: bomb(gzip.compress, start=tar_header(1000 * MIB)),
    "recording.gz": lambda: bomb(gzip.compress, start=records.MAGIC),
    "gzip in xz": lambda: COMPRESS["xz"](bomb(gzip.compress)),
    "gzip in zip": lambda: zipped([bomb(gzip.compress)], zipfile.ZIP_DEFLATED),
    "many xz in zip": lambda: zipped([COMPRESS["xz"](START + b" " * 2 * MIB)] * 500),
    "zip's own bzip2": lambda: as_bzip2_member(bomb(COMPRESS["bzip2"])),
}


@pytest.mark.parametrize("name", BOMBS)
def test_it_is_refused_long_before_the_limit_and_nothing_is_kept(tmp_path, unpacked, name):
    (path := tmp_path / "small").write_bytes(BOMBS[name]())
    tracemalloc.start()
    try:
        with pytest.raises(gpuviz.GpuvizError, match="expand past the limit"):
            gpuviz.open(path)
        assert tracemalloc.get_traced_memory()[1] < 16 * MIB
    finally:
        tracemalloc.stop()
    assert PATIENCE <= sum(unpacked) <= 5 * PATIENCE


def test_members_that_an_archive_lists_as_too_large_are_never_unpacked(tmp_path, monkeypatch):
    (path := tmp_path / "small.zip").write_bytes(zipped([START + b" " * 2 * MIB] * 8, zipfile.ZIP_LZMA))
    monkeypatch.setattr(zipfile.ZipFile, "open", None)
    with pytest.raises(gpuviz.GpuvizError, match="expand past the limit"):
        gpuviz.open(path)


def snapshot(spaces):
    """A regular start, which alone would put it on course for the limit, and then an irregular rest."""
    segment = {"device": 0, "address": MIB, "total_size": 2 * MIB, "stream": 0, "segment_type": "small"}
    segment["blocks"] = [{"size": 2 * MIB, "requested_size": 2 * MIB, "state": "active_allocated", "frames": []}]
    document = json.dumps({"segments": [segment], "device_traces": [[]], "note": PADDING.hex()}).encode()
    return document.replace(b'"note"', b" " * spaces + b'"note"')


@pytest.mark.parametrize("name", [*COMPRESS, zipfile.ZIP_DEFLATED, zipfile.ZIP_BZIP2, zipfile.ZIP_LZMA])
def test_a_file_that_compresses_very_well_in_part_still_opens(tmp_path, unpacked, name):
    data = snapshot(3 * MIB)
    (path := tmp_path / "a").write_bytes(COMPRESS[name](data) if name in COMPRESS else zipped([data], name))
    assert gpuviz.open(path).report()["devices"][0]["allocated"] == 2 * MIB


def test_a_file_that_compresses_very_well_throughout_opens_if_it_is_within_the_limits(tmp_path, unpacked):
    data = snapshot(0).replace(PADDING.hex().encode(), b" " * 10 * PATIENCE)
    (path := tmp_path / "a").write_bytes(gzip.compress(data))
    assert gpuviz.open(path).report()["devices"][0]["allocated"] == 2 * MIB


@pytest.mark.parametrize("damage", [b"", b"junk"])
def test_records_that_are_too_large_together_are_never_unpacked(tmp_path, monkeypatch, damage):
    traces.write(path := tmp_path / "a.gpuviz", traces.random_rows(0, 10), finish=False)
    record = records.frame(records.NOTES, records.compress(b"[" + b" " * 3 * MIB + b"]"))
    path.write_bytes(path.read_bytes() + damage + record * 1000)
    monkeypatch.setattr(records, "decompress", None)
    with pytest.raises(gpuviz.GpuvizError, match="expand past the limit"):
        gpuviz.open(path)


def test_columns_that_arrow_would_unpack_with_no_limit_are_refused():
    batch, sink = pa.record_batch({"time": [0] * 1000}), pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema, options=pa.ipc.IpcWriteOptions(compression="zstd")) as stream:
        stream.write_batch(batch)
    with pytest.raises(ValueError, match="uncompressed"):
        columns.decode(records.compress(sink.getvalue()))
