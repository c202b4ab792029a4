"""A small file that expands hugely gets one line, within 1 GiB of memory and a few seconds of CPU time."""

import bz2
import io
import struct
import zipfile

import pyarrow as pa
import pytest
from processes import Python

from gpuviz.session.file import records

CAPPED = """
import resource, sys, gpuviz.cli
used = sum(resource.getrusage(resource.RUSAGE_SELF)[:2])
resource.setrlimit(resource.RLIMIT_CPU, (int(used) + 15,) * 2)
resource.setrlimit(resource.RLIMIT_DATA, (1 << 30,) * 2)
gpuviz.cli.main()
"""


def zstd(data):
    return pa.Codec("zstd").compress(data, asbytes=True)


def zipped(data, depth, copies=30):
    with zipfile.ZipFile(out := io.BytesIO(), "w", zipfile.ZIP_DEFLATED) as archive:
        for number in range(copies):
            archive.writestr(str(number), data)
    return zipped(out.getvalue(), depth - 1, copies) if depth > 1 else out.getvalue()


def huge_header():
    spaces = zstd(b" " * (64 << 20)) * 31
    part = struct.pack("<II", len(spaces), 31 << 26) + spaces
    return records.PREAMBLE.pack(records.MAGIC, 1, 0) + records.frame(records.HEADER, part)


BOMBS = {
    "zstd": (lambda: zstd(b'{"segments":') + zstd(b" " * (64 << 20)) * 64, "expand past the limit"),
    "bzip2": (lambda: bz2.compress(b"[") + bz2.compress(b" " * (16 << 20)) * 200, "expand past the limit"),
    "header": (huge_header, "over the limit"),
    "deep zips": (lambda: zipped(b"x", 5), "more than 4 archives"),
    "wide zips": (lambda: zipped(b"x", 3, 60), "more files than the limit"),
    "many objects": (lambda: zstd(b"\x80\x02](" + b"}" * (20 << 20) + b"e."), "expand past the limit"),
    "too large for memory": (lambda: b"\x80\x02](" + b"}" * (20 << 20) + b"e.", "not enough memory"),
}


@pytest.mark.parametrize("name", BOMBS)
def test_it_is_refused_in_one_line(tmp_path, name):
    make, cause = BOMBS[name]
    (tmp_path / "small").write_bytes(make())
    python = Python(tmp_path, {})
    assert python.run("-c", CAPPED, "report", "small", status=2) == ""
    (line,) = [line for line in python.stderr.splitlines() if not line.startswith("gpuviz: reading ")]
    assert line.startswith(f"gpuviz: {tmp_path}/small") and cause in line
