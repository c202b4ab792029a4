"""The Arrow table behind `session.collectives()`."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gpuviz.analysis.attribution.owners import Owners, owners_of
from gpuviz.analysis.ranks.calls.bandwidth import bandwidths
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.ranks.calls.communicators import Communicator, communicators
from gpuviz.analysis.ranks.calls.matching import matched_calls
from gpuviz.analysis.selection import device_filter, on_own_clock, span_arguments
from gpuviz.core import select
from gpuviz.core.array_types import Mask, Numbers
from gpuviz.session.file.collectives import Calls, Flag, has
from gpuviz.session.file.mirror import device_name
from gpuviz.session.run import Run
from gpuviz.session.tables.notes import Notes

from .columns import concatenated, looked_up, nullable, owner_columns

_INT, _TEXT = pa.int64(), pa.string()
_TIMES = ("issued_at", "started_at", "ended_at")
SCHEMA = pa.schema(
    {"rank": _INT, "device": _TEXT, "group": _TEXT, "group_size": _INT, "sequence": _INT}
    | {"operation": _TEXT, "dtype": _TEXT} | dict.fromkeys(["bytes", "output_bytes", "peer", "stream", *_TIMES], _INT)
    | {"estimated": pa.bool_(), "captured": pa.bool_(), "source": _TEXT, "error": _TEXT}
    | {"file": _TEXT, "line": _INT, "function": _TEXT, "module": _TEXT, "phase": _TEXT}
    | {"stack": pa.dictionary(pa.int32(), _TEXT)}
)  # fmt: skip
# These need every rank's calls, so a hook's events do not have them.
_BANDWIDTHS = ("algorithm_bandwidth", "bus_bandwidth")
_WHOLE_SCHEMA = pa.schema([*SCHEMA, *(pa.field(name, pa.float64()) for name in _BANDWIDTHS)])


def members_of(notes: Notes, label: int) -> Sequence[int]:
    return notes.members(notes.label(label))


def _size(notes: Notes, label: int) -> int | None:
    direct = notes.communicators.get(notes.label(label) or "")
    return direct.size if direct else len(members_of(notes, label)) or None


def _peer(notes: Notes, direct: Mapping[str, Communicator], key: int) -> int | None:
    known, index = direct.get(notes.label(key >> 32) or ""), (key & 0xFFFFFFFF) - 1
    members = known.members if known and not known.is_partial else members_of(notes, key >> 32)
    return members[index] if 0 <= index < len(members) else None


def _may_be_unnumbered(calls: Calls, notes: Notes) -> Mask:
    """A captured call has no number, and a direct send or receive gets one only once NCCL has named its peer."""
    return has(calls, Flag.CAPTURED) | bool(notes.communicators)


def _source(notes: Notes, key: int) -> str:
    return "nccl" if notes.label(key >> 1) in notes.communicators else "replay" if key & 1 else "call"


def as_table(
    calls: Calls, notes: Notes, owners: Owners, rank: int, ahead: int, direct: Mapping[str, Communicator] | None = None
) -> pa.Table:
    """`direct` are the run's communicators. Without them, a call that was made straight to NCCL has no peer."""

    def described(name: str, numbers: Numbers, describe: Any) -> dict[str, pa.Array]:
        return looked_up(numbers, lambda number: {name: describe(number)}, SCHEMA)

    columns: dict[str, Any] = {
        "sequence": nullable(calls["sequence"], (calls["sequence"] == 0) & _may_be_unnumbered(calls, notes))
    }
    for name in ("bytes", "output_bytes"):
        columns[name] = nullable(calls[name], (calls[name] == 0) & has(calls, Flag.UNSIZED))
    columns |= {name: nullable(calls[name] - ahead, calls[name] == 0) for name in _TIMES}
    for name in _TIMES[1:] if has(calls, Flag.UNTIMED).any() else ():
        columns[name] = nullable(calls[name] - ahead, (calls[name] == 0) | has(calls, Flag.UNTIMED))
    for name in ("group", "operation", "dtype", "error"):
        columns |= described(name, calls[name], notes.label)
    columns |= described("device", calls["device"], device_name)
    columns |= described("group_size", calls["group"], lambda label: _size(notes, label))
    groups = calls["group"].astype(np.int64)
    columns |= described("peer", groups << 32 | (calls["peer"] + 1), lambda key: _peer(notes, direct or {}, key))
    columns |= described("source", groups << 1 | has(calls, Flag.REPLAY), lambda key: _source(notes, key))
    columns |= {
        "rank": pa.repeat(rank, len(calls)),
        "stream": nullable(calls["stream"], calls["device"] < 0),
    }
    columns |= {"estimated": has(calls, Flag.ESTIMATED), "captured": has(calls, Flag.CAPTURED)}
    columns |= owner_columns(owners, calls["owner"], SCHEMA)
    return pa.table({name: columns[name] for name in SCHEMA.names}, SCHEMA)


def collectives(run: Run, rank: int | None, device: Any, start: int | None, end: int | None) -> pa.Table:
    (first, last), wanted, ahead = span_arguments(start, end), device_filter(device), offsets(run)
    matched, parts = matched_calls(run), []
    if not matched.complete and end is not None:
        matched = matched_calls(run, last)
    for trace in run.select(rank):
        with trace.decoding():
            calls = trace.collectives.between(*(on_own_clock(time, ahead[trace.rank]) for time in (first, last)))
            calls = select(calls, np.isin(calls["device"], list(filter(wanted, np.unique(calls["device"]).tolist()))))
            table = as_table(calls, trace.notes, owners_of(trace), trace.rank, ahead[trace.rank], communicators(run))
            speeds = [pa.array(row, mask=np.isnan(row)) for row in bandwidths(matched, trace.rank, calls)]
            parts.append(pa.table([*table.columns, *speeds], schema=_WHOLE_SCHEMA))
    return concatenated(run, _WHOLE_SCHEMA, parts)
