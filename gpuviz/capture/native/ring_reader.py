"""Runs the native tracker, and moves events from its ring buffer into the pipeline."""

from __future__ import annotations

from collections.abc import Callable

from gpuviz.capture import clock, ranges
from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.source import Source
from gpuviz.core import Action, survey
from gpuviz.core.array_types import Events
from gpuviz.errors import GpuvizError
from gpuviz.session.file import collectives
from gpuviz.session.tables.group_rows import DroppedCalls
from gpuviz.session.tables.rows import decode

from .ring_rows import RingRows
from .tracker import RING_SLOTS, Tracker


class RingReader(Source):
    def __init__(self, tracker: Tracker, correct_owners: Callable[[Pipeline, Events], None]) -> None:
        self._tracker, self._correct_owners = tracker, correct_owners
        self._rows = RingRows()
        tracker.start()
        ranges.end_step = tracker.end_step
        ranges.make_own_calls = tracker.make_own_calls

    def close(self) -> None:
        ranges.end_step = ranges.make_own_calls = None
        self._tracker.stop()

    def is_filling_up(self) -> bool:
        self._tracker.sample_line()
        return self._tracker.backlog() > RING_SLOTS // 32

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        tracker = self._tracker
        if tracker.failed():
            raise GpuvizError("the tracker ran out of host memory")
        if dropped := tracker.dropped_notes():
            pipeline.note([DroppedCalls(clock.now(), dropped)])
        if urgent:
            tracker.catch_up_with_steps()
        tracker.log_debug_lines()
        for device in pipeline.mirror:
            if device >= 0 and tracker.watches_device:
                tracker.check(device)
        transfers = tracker.take_transfers(all_are_wanted=urgent)
        self.read_backlog(pipeline, urgent)  # This names the owners of those rows.
        pipeline.note(transfers)
        if tracker.dropping() or pipeline.drifted:
            tracker.snapshot()
            self.read_backlog(pipeline, urgent)

    def read_backlog(self, pipeline: Pipeline, urgent: bool = False) -> None:
        """Read what is queued now. Events that arrive meanwhile wait, or a fast job could keep us here forever."""
        tracker = self._tracker
        remaining = tracker.backlog()
        while True:
            events, journal, end = tracker.take(remaining)
            notable = survey(events).notable
            actions = events["action"][notable]
            pipeline.ooms += (ooms := int((actions == Action.OOM).sum()))
            rows = self._rows.among(events, are_wanted=urgent or ooms > 0)
            pipeline.note([*pipeline.with_source(decode(journal)), *rows])
            pipeline.collectives(collectives.from_journal(journal))
            self._correct_owners(pipeline, events)
            begin = 0
            for cut in notable[actions == Action.CUT].tolist():
                pipeline.feed(events[begin:cut], end - len(events) + cut)
                device, number, time, dropped = events[["device", "address", "time", "requested"]][cut].tolist()
                pipeline.resynchronise(device, tracker.snapshot_rows(number, device), time, dropped)
                begin = cut + 1
            pipeline.feed(events[begin:], end)
            tracker.release()
            remaining -= len(events)
            if remaining <= 0 or not len(events):
                return
