"""The row that says which line the time between passes goes to."""

from __future__ import annotations

from typing import NamedTuple


class LineSample(NamedTuple):
    """Where the main thread was at `time`, outside any forward or backward pass."""

    time: int
    owner: int
