"""Finds the members of NCCL's communicators. Each rank knows only a communicator's hash and its own place in it."""

from __future__ import annotations

from collections.abc import Sequence
from typing import NamedTuple

from gpuviz.session.run import Run
from gpuviz.session.tables.versions import Table


class Communicator(NamedTuple):
    members: Sequence[int]  # In the communicator's own order.
    is_partial: bool  # Some members have no recording, and cannot be named. A peer's number then means nothing.
    description: str | None


def _communicator(size: int, ranks: dict[int, int], world_size: int, description: str) -> Communicator:
    """`ranks` are the recorded members, by their places."""
    if size == world_size and all(place == rank for place, rank in ranks.items()):
        return Communicator(tuple(range(size)), False, description or None)
    return Communicator(tuple(ranks[place] for place in sorted(ranks)), len(ranks) != size, description or None)


def communicators(run: Run) -> dict[str, Communicator]:
    def find() -> dict[str, Communicator]:
        rows, ranks = {}, dict[str, dict[int, int]]()
        for trace in (each for each in run.traces if each.notes.communicators):
            with trace.decoding():
                for row in trace.notes.communicators.values():
                    rows[row.name] = row
                    ranks.setdefault(row.name, {})[int(row.position)] = trace.rank
        world_size = max(trace.world_size for trace in run.traces) if rows else 0
        return {name: _communicator(row.size, ranks[name], world_size, row.description) for name, row in rows.items()}

    return run.cache.get(communicators, find, reads=Table.GROUPS)
