"""The first record of a recording, which says what process wrote it."""

from __future__ import annotations

from pathlib import Path
from typing import NotRequired, TypedDict

from gpuviz.errors import GpuvizError

from . import records


class Header(TypedDict):
    time: int
    mode: str
    job: str  # The launcher's name for the job, or else `family`.
    family: str  # A random name that a process and all its descendants share.
    descendant: bool  # Whether it records only because an ancestor does.
    attempt: int  # How many times the launcher had restarted the job. Hosts can differ in this.
    rank: int | None
    host: str | None
    pid: int | None
    world_size: NotRequired[int]
    rendezvous: NotRequired[str | None]  # Where the ranks meet, if that was known when the recording began.
    agent: NotRequired[str | None]  # A name for the torchrun that started this process.
    program: NotRequired[str]
    temporary: NotRequired[str | None]  # FOLDER/FILE, if gpuviz chose that place, and so may remove the file from it.
    upload_lag: NotRequired[int]  # For a recording to a URL: how far behind the copy in the store may be.
    imported: NotRequired[bool]  # Whether it was converted from another tool's file.


def read_header(path: Path) -> Header:
    """Read the header alone, which is quick however large the file is."""
    file = records.RecordFile(path)
    first = file.record_at(records.PREAMBLE.size, file.size())
    if first is None or first.kind != records.HEADER:
        raise GpuvizError(f"{path}: the header is cut off or damaged")
    return records.unpack(first.payload).meta
