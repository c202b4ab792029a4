"""The tables of a recording that a cached result can depend on, and a version for each."""

from __future__ import annotations

import itertools
from collections.abc import Sequence
from enum import IntFlag, auto


class Table(IntFlag):
    NONE = 0
    EVENTS = auto()  # The allocators' events, on every device.
    COLLECTIVES = auto()
    CLOCK = auto()  # How far the recording has come: its end and its last event.
    ENDING = auto()  # Whether it has finished.
    # A name is noted before anything refers to it. So this changes when something is renamed, and not with a new name.
    NAMES = auto()
    SHAPES = auto()
    TENSORS = auto()
    MODELS = auto()  # And optimizers.
    RANGES = auto()
    INFO = auto()
    WHEREABOUTS = auto()  # The main thread's sampled stacks.
    GROUPS = auto()
    OOMS = auto()
    HOLDERS = auto()
    VARIABLES = auto()
    GAPS = auto()
    THINNED = auto()
    STEPS = auto()
    TRANSFERS = auto()  # And the GPUs' utilisation.
    PAUSES = auto()
    RETRIES = auto()
    PINNED = auto()
    HOST = auto()
    DRIVER = auto()


EVERYTHING = ~Table.NONE
# Samples of the host come all the time, and few results read them.
NOTES = ~(Table.EVENTS | Table.COLLECTIVES | Table.CLOCK | Table.ENDING | Table.HOST)

_STORED_IN = {
    Table.NAMES: (
        *("frames", "source", "excerpts", "stacks", "modules", "owners", "origins", "compiled", "cell_files", "inputs"),
    ),
    Table.SHAPES: ("shapes",),
    Table.TENSORS: ("tensors",),
    Table.MODELS: ("models", "optimizers", "module_facts", "censuses", "loaders"),
    Table.RANGES: ("ranges", "cells"),
    Table.INFO: ("info", "devices", "settings"),
    Table.GROUPS: ("groups", "communicators", "labels", "destroyed", "registered", "progress"),
    Table.OOMS: ("ooms", "fatal"),
    Table.VARIABLES: ("variables",),
    Table.HOLDERS: ("holders", "unused"),
    Table.GAPS: ("gaps", "losses", "dropped"),
    Table.THINNED: ("thinned",),
    Table.STEPS: ("steps", "device_steps", "calls", "fetches", "line_samples"),
    Table.TRANSFERS: ("transfers", "utilisation"),
    Table.PAUSES: ("pauses",),
    Table.RETRIES: ("retries",),
    Table.PINNED: ("pinned",),
    Table.HOST: ("host", "children", "host_errors"),
    Table.DRIVER: ("driver",),
}
TABLE_OF_NOTES = {name: table for table, names in _STORED_IN.items() for name in names}  # By their name in the file.
_TABLE_OF_FACT = {
    **dict.fromkeys(("where", "where_since", "stays"), Table.WHEREABOUTS),
    "library_pools": Table.DRIVER,
    "folders": Table.NAMES,
}

# All recordings share it, so a trace that is opened again, or replaced by another, never repeats a version.
_next_version = itertools.count().__next__


def table_of_fact(name: str) -> Table:
    """Facts that are sampled again and again are kept apart from `INFO`, which then seldom changes."""
    return _TABLE_OF_FACT.get(name, Table.INFO)


class Versions:
    """The versions of one trace's tables."""

    def __init__(self) -> None:
        self._first = _next_version()
        self._latest: dict[int, int] = {}

    def touch(self, table: Table) -> None:
        self._latest[table] = _next_version()

    def of(self, tables: Table) -> int:
        """A number that rises whenever any of these tables changes."""
        is_wanted = int(tables).__and__  # It is many times faster than a flag's own operator.
        return max((version for table, version in self._latest.items() if is_wanted(table)), default=self._first)


class RunVersions:
    """The same for all of a run's traces. A job can have thousands, so they are asked only once after each change."""

    def __init__(self) -> None:
        self.arrange([])

    def arrange(self, traces: Sequence[Versions]) -> None:
        """Every table changes when the run has other traces, or ranks them differently."""
        self._first = _next_version()
        self.update(traces)

    def update(self, traces: Sequence[Versions]) -> None:
        self._traces, self._known = traces, dict[Table, int]()

    def of(self, tables: Table) -> int:
        if tables not in self._known:
            self._known[tables] = max([self._first, *(trace.of(tables) for trace in self._traces)])
        return self._known[tables]
