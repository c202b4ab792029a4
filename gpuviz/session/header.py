"""The first record of a recording, which says what process wrote it."""

from __future__ import annotations

from typing import NotRequired, TypedDict


class Header(TypedDict):
    time: int
    mode: str
    job: str  # The launcher's name for the job, or else `family`.
    family: str  # A random name that a process and all its descendants share.
    descendant: bool  # Whether it records only because an ancestor does.
    attempt: int  # How many times the launcher had restarted the job.
    rank: int | None
    host: str | None
    pid: int | None
    world_size: NotRequired[int]
    program: NotRequired[str]
    imported: NotRequired[bool]  # Whether it was converted from another tool's file.
