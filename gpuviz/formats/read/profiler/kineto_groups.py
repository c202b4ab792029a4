"""Reads the members of a process group from a torch.profiler trace, in which a long list of ranks is cut short."""

from __future__ import annotations

from typing import Any

from gpuviz.formats.read.builder import integer
from gpuviz.formats.read.flight_recorder import rank_list
from gpuviz.session.run import MAX_RANKS


def members(ranks: Any, size: Any) -> list[int]:
    """The members, or an empty list if the trace does not tell them.

    Kineto cuts a long list to `[0, 1, 2, ...]` or `[0, 1, 2, ..., 63]`. It is filled in only if its ranks are evenly
    spaced, and that agrees with the group's `size` and its last rank, where they are given.
    """
    if not (isinstance(ranks, str) and "..." in ranks):
        return rank_list(ranks or [])
    first, last = (rank_list(f"[{part.strip('[], ')}]") for part in ranks.split("...", 1))
    if len(first) < 2 or first[1] <= first[0] or not (size or last):
        return []
    step = first[1] - first[0]
    whole = range(first[0], first[0] + step * integer(size) if size else last[-1] + 1, step)
    fits = list(whole[: len(first)]) == first and last in ([], [whole[-1]]) and whole[-1] < MAX_RANKS
    return list(whole) if fits else []
