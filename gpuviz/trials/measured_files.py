"""Turns a trial's files into a recording to keep: cut at the last step, and with the job's own limit and settings."""

from __future__ import annotations

import functools
import os
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import NamedTuple

from gpuviz.analysis.blocks.ledger import driver_at
from gpuviz.core import CPU, NEVER
from gpuviz.errors import GpuvizError
from gpuviz.formats.write import rewriting
from gpuviz.paths import SUFFIX, StrPath, as_path, note_last
from gpuviz.recording import places, retention
from gpuviz.recording.recorder import make_folder
from gpuviz.session.run import Run
from gpuviz.session.tables.facts import InfoRow, Measurement, info_rows
from gpuviz.session.tables.rows import DriverSample, Note, Retries, SettingsRow
from gpuviz.session.trace import Trace

from .progress import Spilled
from .spilling.job_settings import as_the_job_set_them


class Measured(NamedTuple):
    """How one process's steps went."""

    stopped_at: int | None = None
    spilled: Spilled = Spilled()
    is_cut_short: bool = False
    is_inside_a_step: bool = False  # Whether it was stopped just before an optimizer's step was recorded.


def checked_place(output: StrPath) -> Path:
    """Call this before the job runs, so that no run is wasted."""
    place = as_path(output)
    if place.suffix == SUFFIX and os.path.lexists(place):
        raise GpuvizError(f"{place}: exists already; remove it, or give another name")
    if place.suffix != SUFFIX and any(place.glob(f"*{SUFFIX}")):
        raise GpuvizError(f"{place}: holds a recording already; give another folder")
    nearest = next(each for each in (place, *place.parents) if each.exists())
    if not nearest.is_dir():
        raise GpuvizError(f"{nearest}: is a file; give a folder, or a name that ends in {SUFFIX}")
    if not os.access(nearest, os.W_OK | os.X_OK):
        raise GpuvizError(f"{nearest}: Permission denied")
    return place


def _end(trace: Trace, measured: Measured) -> int:
    if measured.stopped_at is None:
        return NEVER
    ends = trace.notes.steps.rows["time"]
    later = ends[ends >= measured.stopped_at]
    return int(later[0]) if measured.is_inside_a_step and len(later) else measured.stopped_at


def _measurement(trace: Trace, measured: Measured, given: int | None) -> Measurement:
    capacities, spilled, of_process = {}, measured.spilled, bool(given)
    for device in trace.devices:
        own, available = spilled.own_limits.get(str(device)), spilled.capacities.get(str(device))
        if device >= 0:
            available = available or driver_at(trace, device, trace.end).total
        if (device >= 0 or (device == CPU and max(trace.devices) < 0)) and (given or own is not None or available):
            capacities[str(device)] = given or min(each for each in (own, available) if each is not None)
            of_process |= capacities[str(device)] == own
    return Measurement(
        capacities=capacities, of_process=of_process, spilled=spilled.most, is_cut_short=measured.is_cut_short
    )


def _driver_sample(sample: DriverSample, spilled: Spilled, fact: Measurement) -> DriverSample:
    """Correct a driver sample: the trial lifted the limit, and some reserved memory was on the host."""
    name = str(sample.device)
    if fact["of_process"]:
        sample = sample._replace(limit=fact["capacities"].get(name))
    available = spilled.capacities.get(name)
    if available and spilled.most and sample.total and sample.used is not None and sample.reserved is not None:
        on_device = max(sample.used - (sample.total - available), 0)
        if sample.time >= spilled.since or sample.reserved > sample.used:
            return sample._replace(reserved=min(sample.reserved, on_device))
    return sample


def _amended(notes: list[Note], measured: Measured, fact: Measurement) -> Iterator[Note]:
    ending = [] if measured.is_cut_short else info_rows(succeeded=True, error=None)
    for note in notes:
        if isinstance(note, SettingsRow):
            yield note._replace(text=as_the_job_set_them(note.text))
        elif isinstance(note, DriverSample):
            yield _driver_sample(note, measured.spilled, fact)
        elif isinstance(note, Retries):
            yield from [] if fact["spilled"] else [note]  # Spilling causes them.
        elif not (isinstance(note, InfoRow) and note[0] in {each[0] for each in ending}):
            yield note
    yield from (*ending, *info_rows(measured=fact))


def _write(trace: Trace, measured: Measured, capacity: int | None, file: Path) -> None:
    amend = functools.partial(_amended, measured=measured, fact=_measurement(trace, measured, capacity))
    with trace.decoding(passing=OSError):
        rewriting.rewrite(trace, file, 0, _end(trace, measured), None, amend=amend)


def write(
    run: Run, processes: Mapping[int, Measured], capacity: int | None, place: Path, *, is_unnamed: bool = False
) -> None:
    make_folder(folder := place.parent if place.suffix == SUFFIX else place)
    # A process that allocated nothing, such as one of torch.compile's workers, is no part of the step.
    traces = [each for each in run.traces if any(each.totals(device).peak_allocated for device in each.devices)]
    with tempfile.TemporaryDirectory(dir=folder, prefix=".gpuviz-") as unfinished:
        files = [Path(unfinished, places.stem_for(trace.header) + SUFFIX) for trace in traces or run.traces]
        for trace, file in zip(traces or run.traces, files, strict=True):
            trace.header["temporary"] = f"{place.name}/{file.name}" if is_unnamed else None
            _write(trace, processes.get(trace.header["pid"] or 0, Measured()), capacity, file)
        if place.suffix == SUFFIX:
            rewriting.join(files, whole := Path(unfinished, "whole"))
            whole.replace(place)
        else:
            for file in files:
                file.replace(place / file.name)


def keep(run: Run, processes: Mapping[int, Measured], capacity: int | None, output: Path | None) -> Path:
    """Returns the place: `output`, or else a new folder among the recordings that have no path."""
    write(run, processes, capacity, place := output or retention.new_folder(), is_unnamed=not output)
    if not output:
        retention.keep(place)
    note_last(place)
    return place
