"""What the callbacks for trainers share: one recording, its marks, and what is new for the trainer's loggers."""

from __future__ import annotations

import textwrap
from collections.abc import Callable
from pathlib import Path
from typing import Unpack

from gpuviz import api
from gpuviz.analysis.report.text import finding_lines
from gpuviz.capture import ranges
from gpuviz.diagnostics import boundary
from gpuviz.environment import is_launched
from gpuviz.recording import children
from gpuviz.recording.lifecycle import OwnJob, latest_job
from gpuviz.recording.recorder import Recording
from gpuviz.session.tables.facts import TrainerFacts, info_rows
from gpuviz.session.tables.rows import Range
from gpuviz.terminal import say

from .destination import Destination, keep_out_of_git

PREFIX = "gpuviz/"


def as_code_block(text: str) -> str:
    """TensorBoard renders text as Markdown and HTML. Indented text stays as it is there, and reads well anywhere."""
    return textwrap.indent(text, " " * 4)


class Training:
    """No method raises, since the training matters more than its recording."""

    def __init__(self) -> None:
        self.session: api.Session | None = None
        self._own_job: OwnJob | None = None
        self._marks: dict[str, Range] = {}
        self._told: set[object] = set()

    def start(self, choose: Callable[[], Destination], *, is_main: bool, **facts: Unpack[TrainerFacts]) -> None:
        """Under `gpuviz run`, the recording that is running already is used."""
        self.stop()
        with boundary("the training is not recorded"):
            job = latest_job() if is_launched() or children.has_a_recording_ancestor() else None
            if job is None or not job.is_running:
                place, detour = choose()
                job = self._own_job = OwnJob(Recording(place, cpu=None, max_disk=None, logs_hangs=True))
                if isinstance(place, Path):
                    keep_out_of_git(place)
                if detour and is_main:
                    say(f"recording to {place}, and not under the trainer's folder: {detour}")
            self.session = api.session_of(job)
            ranges.post(*info_rows(trainer=TrainerFacts(**facts)))

    def begin(self, name: str) -> None:
        if name not in self._marks:
            self._marks[name] = ranges.begin("mark", name)

    def end(self, name: str) -> None:
        if span := self._marks.pop(name, None):
            ranges.end(span)

    def metrics(self) -> dict[str, int]:
        with boundary(self._stop_logging):
            if self.session:
                return {PREFIX + name: value for name, value in self.session.metrics().items()}
        return {}

    def new_findings(self, *, is_last: bool = False) -> str | None:
        """The text of the findings that have not been given before."""
        with boundary(self._stop_logging):
            if self.session:
                live = api.live_metrics_of(self.session)
                if is_last:
                    api.run_of(self.session).catch_up()
                    live.update()
                new = [finding for finding in live.findings if finding.identity not in self._told]
                self._told.update(finding.identity for finding in new)
                return "\n\n".join("\n".join(finding_lines(finding.as_data())) for finding in new) or None
        return None

    def stop(self, error: BaseException | None = None) -> None:
        with boundary("the recording could not be finished"):
            for name in list(self._marks):
                self.end(name)
            job, self._own_job = self._own_job, None
            if job and self.session:
                job.error = error
                self.session.stop()

    def _stop_logging(self, cause: str) -> None:
        self.stop()
        self.session = None
        say(f"no more metrics are logged: {cause}")
