"""Merges the summaries of a recording's oldest chunks, when even those have outgrown `max_disk`.

Totals, peaks, names and counts stay exact, and each step that is kept keeps its number. The overview gets coarser, and
so do the samples and marks.
"""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, TypeVar

import numpy as np

from gpuviz.core import Totals
from gpuviz.core.array_types import Changes, Indexes, Numbers, Times
from gpuviz.session.tables import group_rows, model_rows, rows, step_rows, transfers, variable_rows
from gpuviz.session.tables.host_rows import ChildSample, HostSample
from gpuviz.session.tables.rows import Note, Thinned
from gpuviz.session.tables.step_numbers import step_numbers

from . import columns, records
from .chunk import Overview, overviews_of, pack_summary

MOST_BINS = 64
MOST_OF_A_KIND = 32
MOST_OOMS, MOST_TENSORS = 100, 20_000
Item = TypeVar("Item")


def _summed(changes: Changes) -> Changes:
    """Add up the changes that have the same sample and owner."""
    keys, index = np.unique(changes["sample"].astype(np.int64) << 32 | changes["owner"], return_inverse=True)
    summed = np.zeros(len(keys), changes.dtype)
    summed["sample"], summed["owner"] = keys >> 32, keys & 0xFFFFFFFF
    np.add.at(summed["bytes"], index, changes["bytes"])
    return summed[summed["bytes"] != 0]


def _merged_overview(parts: list[Overview]) -> Overview:
    levels, changes, totals = np.concatenate([part.levels for part in parts]), [], parts[0].totals
    first = 0
    for part in parts:
        own = part.changes()
        own["sample"] += first
        first += len(part.levels)
        undone = own.copy()  # Each chunk's changes start from nothing, so the previous chunk's must be cancelled.
        undone["bytes"], undone["sample"] = -own["bytes"], first
        changes += [own, undone]
    for part in parts[1:]:
        totals = Totals.then(totals, part.totals)
    bins = [each for each in np.array_split(np.arange(len(levels)), MOST_BINS) if len(each)]
    highest = [int(each[levels["allocated"][each].argmax()]) for each in bins]
    kept = np.unique([0, *highest, int(levels["reserved"].argmax()), len(levels) - 1])
    every = np.concatenate(changes)
    every["sample"] = np.searchsorted(kept, every["sample"])
    encoded = columns.encode_rows(levels[kept]), columns.encode_rows(_summed(every[every["sample"] < len(kept)]))
    return Overview(parts[0].start, parts[-1].end, totals, *encoded)


def _evenly(items: Sequence[Item]) -> list[Item]:
    """A few of the items, evenly spaced and including the last."""
    return list(items[::-1][:: len(items) // MOST_OF_A_KIND + 1][::-1])


def _landmarks(ends: Times, numbers: Numbers) -> Indexes:
    """The indexes of the steps from which the others' times can best be interpolated.

    Half are evenly spaced. The rest are where the pace changes, as after a warm-up or around an evaluation.
    """
    if len(ends) <= MOST_OF_A_KIND:
        return np.arange(len(ends))
    elapsed = ends - ends[0]
    kept = np.unique(np.searchsorted(numbers, np.linspace(numbers[0], numbers[-1], MOST_OF_A_KIND // 2)))
    for _ in range(MOST_OF_A_KIND - len(kept)):
        error = abs(np.interp(elapsed, elapsed[kept], numbers[kept]) - numbers)
        kept = np.union1d(kept, [error.argmax()])
    return kept


def _thinned_steps(steps: list[step_rows.Step], earlier: list[Thinned]) -> list[Note]:
    steps = sorted(steps)
    numbers = step_numbers(ends := np.array([step.time for step in steps], np.int64), earlier)
    kept = _landmarks(ends, numbers)
    left_out = zip(ends[kept].tolist(), (np.diff(numbers[kept], prepend=-1) - 1).tolist(), strict=True)
    return [*(steps[index] for index in kept), *(Thinned(end, "steps", count) for end, count in left_out if count)]


def _extent(sample: step_rows.Call | step_rows.Fetch) -> int:
    return sample.elements or 0 if isinstance(sample, step_rows.Call) else sample.time - sample.start


def _added_up(counts: list[Thinned], time: int) -> list[Thinned]:
    """One row for each table and device."""
    totals: dict[tuple[str, int | None], Thinned] = {}
    for row in counts:
        total = totals.get(key := (row.table, row.device), Thinned(time, row.table, 0, 0, row.device))
        duration = None if row.duration is None or total.duration is None else total.duration + row.duration
        totals[key] = total._replace(removed=total.removed + row.removed, duration=duration)
    return [row for row in totals.values() if row.removed]


def _thinned_notes(notes: list[Note], time: int) -> list[Note]:
    by_type: dict[type, list[Any]] = {}
    for note in notes:
        by_type.setdefault(type(note), []).append(note)
    earlier = by_type.pop(Thinned, [])
    removed = [row for row in earlier if row.table != "steps"]
    kept: list[Note] = []
    for kind, found in by_type.items():
        if issubclass(kind, rows.KeyedNote | rows.Range):
            found = list({rows.key_of(note): note for note in found}.values())
        if kind is rows.Range:
            marks = sorted((s for s in found if s.kind == "mark" and s.end), key=lambda span: span.start - span.end)
            brief = {span.number for span in marks[MOST_OF_A_KIND:]}
            found = [span for span in found if span.number not in brief]
            removed.append(Thinned(time, "marks", len(brief)))
        elif kind is step_rows.Step:
            found = _thinned_steps(found, earlier)
        elif kind is step_rows.Pause:
            found.sort(key=lambda pause: pause.start - pause.time)
            found, shorter = sorted(found[:MOST_OF_A_KIND]), found[MOST_OF_A_KIND:]
            removed.append(Thinned(time, "pauses", len(shorter), sum(pause.time - pause.start for pause in shorter)))
        elif kind is rows.Oom:
            removed += [Thinned(time, "ooms", 1, device=oom.device) for oom in found[:-MOST_OOMS]]
            found = found[-MOST_OOMS:]
        elif kind in (step_rows.Call, step_rows.Fetch):
            found = list({sample[:2]: sample for sample in found}.values())  # A later row of a call corrects it.
            largest = max(found, key=_extent)
            left = sorted({largest, *_evenly(found), *found[-MOST_OF_A_KIND:]}, key=lambda sample: sample.time)
            removed.append(Thinned(time, "calls" if kind is step_rows.Call else "fetches", len(found) - len(left)))
            found = left
        elif kind is transfers.Transfer:
            found = transfers.summed(found)
        elif kind is transfers.Utilisation:
            found = transfers.averaged(found, MOST_OF_A_KIND)
        elif kind in (step_rows.DeviceStep, rows.LineSample):
            found = _evenly(found)
        elif kind in (rows.Retries, group_rows.DroppedCalls):
            found = [kind(found[-1].time, sum(count for _, count in found))]
        elif kind is rows.PinnedSample:
            found = sorted({*_evenly(found), max(found, key=lambda sample: sample.peak_held)}, key=lambda s: s.time)
        elif kind is HostSample:
            extremes = max(found, key=lambda sample: sample.resident), min(found, key=lambda sample: sample.free)
            found = sorted({found[0], *_evenly(found), *extremes}, key=lambda sample: sample.time)
        elif kind is ChildSample:
            times = set(_evenly(sorted({sample.time for sample in found})))
            found = [sample for sample in found if sample.time in times]
        elif kind is rows.DriverSample:
            devices = {sample.device for sample in found}
            found = [each for device in devices for each in _evenly([s for s in found if s.device == device])]
        elif kind is rows.Gap and len(found) > MOST_OF_A_KIND:
            by_device = [[gap for gap in found if gap.device == device] for device in {gap.device for gap in found}]
            found = [own[0]._replace(end=own[-1].end, dropped=sum(gap.dropped for gap in own)) for own in by_device]
        elif kind is variable_rows.VariablesRow:
            found = list({row.moment: row for row in found}.values())
        elif kind is rows.CellRow:
            found = [cell._replace(source=cell.source[:200]) for cell in found]
        elif most := {
            model_rows.TensorRow: MOST_TENSORS,
            rows.SettingsRow: MOST_OF_A_KIND,
            model_rows.Census: MOST_OF_A_KIND,
        }.get(kind):
            found = found[-most:]
        kept += found
    return [*kept, *_added_up(removed, time)]


def merged(payloads: list[bytes]) -> bytes:
    """One summary in place of these neighbouring ones, whose events are gone. The payloads have no links."""
    summaries = [records.unpack(payload) for payload in payloads]
    by_device: dict[int, list[Overview]] = {}
    for summary in summaries:
        for device, overview in overviews_of(*summary).items():
            by_device.setdefault(device, []).append(overview)
    metas = [meta for meta, _ in summaries]
    notes = _thinned_notes([note for meta in metas for note in rows.decode(meta["notes"])], metas[-1]["time"])
    meta = {"time": metas[-1]["time"], "position": metas[-1]["position"], "notes": rows.encode(notes)}
    if calls := [each["collectives"] for each in metas if "collectives" in each]:
        meta["collectives"] = calls[-1] | {"start": calls[0]["start"], "new": sum(each["new"] for each in calls)}
    return pack_summary(meta, {device: _merged_overview(parts) for device, parts in by_device.items()})
