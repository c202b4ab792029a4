"""The objects that hold a growing recording in a store, where an object cannot be appended to.

docs/reference/format.md describes the layout.
"""

from __future__ import annotations

import re
import struct
from typing import NamedTuple

from gpuviz.paths import SUFFIX
from gpuviz.units import KIB, MIB

FOLDER = ".parts"
# The newest bytes go to the smallest tail that can hold them, which is overwritten. So an upload is one request and
# deletes nothing, and it sends few bytes again.
TAIL_SIZES = 64 * KIB, 256 * KIB, MIB, 4 * MIB
LARGEST_PART = 9 * MIB  # From 10 MiB, Arrow makes a multipart upload of at least three requests.
TAIL_HEADER = struct.Struct("<QQQ")  # The generation, start and end of the bytes that follow.

_FILE = rf"([^/]+{re.escape(SUFFIX)})"
_PART = re.compile(rf"{re.escape(FOLDER)}/{_FILE}/(\d+)/(\d+)-(\d+)")
_FLAT_PART = re.compile(rf"{_FILE}\.part-(\d+)-(\d+)-(\d+)")  # Earlier versions stored these, and no tails.
_TAIL = re.compile(rf"{re.escape(FOLDER)}/{_FILE}/tail-\d")


class Part(NamedTuple):
    """An object that holds a span of a file, and never changes."""

    file: str
    generation: int  # It rises each time that the file is written anew, as when it is trimmed to max_disk.
    start: int
    end: int
    name: str

    @classmethod
    def named(cls, name: str) -> Part | None:
        found = _PART.fullmatch(name) or _FLAT_PART.fullmatch(name)
        return cls(found[1], int(found[2]), int(found[3]), int(found[4]), name) if found else None


def folder_of(file: str, generation: int | None = None) -> str:
    """Each file has its own folder, because Arrow writes a folder's marker object whenever it deletes from it."""
    return f"{FOLDER}/{file}" if generation is None else f"{FOLDER}/{file}/{generation}"


def part_name(file: str, generation: int, start: int, end: int) -> str:
    return f"{folder_of(file, generation)}/{start}-{end}"


def tail_name(file: str, level: int) -> str:
    return f"{folder_of(file)}/tail-{level}"


def file_of_tail(name: str) -> str | None:
    return found[1] if (found := _TAIL.fullmatch(name)) else None
