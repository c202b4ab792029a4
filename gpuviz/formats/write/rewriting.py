"""Writes a run as a .gpuviz file, optionally cut to a span of time and redacted."""

from __future__ import annotations

import tempfile
import zipfile
from collections.abc import Callable, Iterable
from pathlib import Path

from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.core import NEVER, select
from gpuviz.core.array_types import Events
from gpuviz.paths import SUFFIX
from gpuviz.session.copies import COPIED_AFTER_A_KILL, COPIED_WHILE_RUNNING
from gpuviz.session.file.chunk import Checkpoint
from gpuviz.session.file.collectives import Calls
from gpuviz.session.file.header import Header
from gpuviz.session.file.mirror import Mirror
from gpuviz.session.file.writer import CHUNK_CALLS, Writer
from gpuviz.session.run import Run
from gpuviz.session.status import State, process_status
from gpuviz.session.tables.facts import InfoRow
from gpuviz.session.tables.model_rows import TensorRow
from gpuviz.session.tables.rows import Note
from gpuviz.session.trace import Trace

from .redaction import Redaction

_FACTS = {State.UNFINISHED: COPIED_WHILE_RUNNING, State.KILLED: COPIED_AFTER_A_KILL}


def _calls_as_at(calls: Calls, end: int) -> Calls:
    calls = calls.copy()
    calls["error"][calls["ended_at"] > end] = 0
    for name in ("started_at", "ended_at"):
        calls[name][calls[name] > end] = 0
    return calls


def _same(first: Events, second: Events) -> bool:
    return len(first) == len(second) and all(
        (first[name] == second[name]).all() for name in ("address", "size", "action")
    )


class _Copier:
    def __init__(self, writer: Writer, start: int, end: int) -> None:
        self._writer, self._start, self._end = writer, start, end
        self._mirror = Mirror()  # The state of the original, as far as it has been read.
        self._begun = False

    def begin(self) -> None:
        if not self._begun:
            self._begun = True
            for device, replay in self._mirror.items():
                self._writer.checkpoint(device, replay.checkpoint(), max(self._start, replay.now))

    def checkpoint(self, device: int, state: Events, time: int) -> None:
        if time > self._end:
            return
        if time > self._start:
            self.begin()
        known = device in self._mirror and _same(self._mirror[device].checkpoint(), state)
        self._mirror.restore(device, state, time)
        self._mirror[device].forget_history(0)
        if self._begun and not (known and self._writer.has(device)):
            self._writer.checkpoint(device, state, time)

    def events(self, events: Events) -> None:
        self._mirror.feed(select(events, events["time"] <= self._start))
        if len(inside := select(events, (events["time"] > self._start) & (events["time"] <= self._end))):
            self.begin()
            self._mirror.feed(inside.copy())
            self._writer.stream(inside)


def _labels_of_later_blocks(trace: Trace, end: int) -> set[tuple[int, int]]:
    """The address and time of each. In a copy cut at `end`, they would name whichever block had that address then."""
    found = set[tuple[int, int]]()
    for time in {label.time for label in trace.notes.tensors.values() if label.time > end}:
        for device in trace.devices:
            if (live := live_at(trace, device, time)) is not None:
                found.update((address, time) for address in live["address"][live["allocated_at"] > end].tolist())
    return found


def rewrite(
    trace: Trace,
    path: Path,
    start: int,
    end: int,
    redaction: Redaction | None,
    *,
    amend: Callable[[list[Note]], Iterable[Note]] | None = None,
) -> None:
    """Copy one trace to `path`. `start` and `end` are on the trace's own clock.

    `amend` is for a job that gpuviz itself stopped. It gives the notes to write, and the copy counts as finished.
    """
    first, last = min(max(start, trace.start), trace.end), max(min(end, trace.end), trace.start)
    header: Header = {**trace.header, "time": first, "rank": trace.own_rank}
    later, notes = _labels_of_later_blocks(trace, end), trace.notes.between(start, end)
    notes = [note for note in notes if not (isinstance(note, TensorRow) and (note.address, note.time) in later)]
    notes += [
        loss for loss in trace.damage.all_losses() if loss not in notes and loss.start <= end and loss.end >= start
    ]
    notes, is_finished = (list(amend(notes)), True) if amend else (notes, trace.finished)
    # Only the job's host can tell a running job from a killed one, and only by its pid, so the copy notes which it was.
    if not is_finished and (fact := _FACTS.get(process_status(trace, followed=False).state)):
        notes.append(InfoRow(fact, True))
    failure = trace.failure
    if redaction:
        notes, header, failure = redaction.notes(trace, notes), redaction.header(header), redaction.failure(failure)
    writer = Writer(path, header)
    try:
        writer.notes(notes)
        calls = _calls_as_at(trace.collectives.between(start, end), end)
        for begin in range(0, len(calls), CHUNK_CALLS):
            writer.collectives(calls[begin : begin + CHUNK_CALLS])
            writer.end_chunk_if_full(first)
        copier, chunks = _Copier(writer, start, end), trace.all_chunks()
        for chunk, following in zip(chunks, [*chunks[1:], None], strict=True):
            began, ended = chunk.span or (0, NEVER)
            next_began, _ = (following and following.offset and following.span) or (NEVER, NEVER)
            if began > end or next_began <= start:
                continue
            if not chunk.offset and chunk.overviews and began >= start:
                copier.begin()
                writer.notes([oom for oom in trace.notes.ooms if began <= oom.time <= ended])
                writer.overview_only(chunk.overviews)
            for content in trace.contents(chunk):
                copier.checkpoint(*content) if isinstance(content, Checkpoint) else copier.events(content)
        copier.begin()
        writer.close_like(last, is_finished, failure, trace.python_stalled if last == trace.end else 0)
    finally:
        writer.abandon()


def join(files: list[Path], path: Path) -> None:
    """One rank is kept as a plain recording, and several as a zip archive of recordings."""
    if len(files) == 1:
        files[0].replace(path)
        return
    with zipfile.ZipFile(path, "w") as archive:
        for file in files:
            archive.write(file, file.name)


def write(run: Run, path: Path) -> None:
    with tempfile.TemporaryDirectory(dir=path.parent) as folder:
        files = [Path(folder, f"rank{trace.rank}{SUFFIX}") for trace in run.traces]
        for trace, file in zip(run.traces, files, strict=True):
            with trace.decoding(passing=OSError):
                rewrite(trace, file, 0, NEVER, None)
        join(files, path)
