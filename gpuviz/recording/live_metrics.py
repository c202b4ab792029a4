"""Keeps a run's metrics and findings at hand, so that a training loop can ask for them at every step."""

from __future__ import annotations

import time
import weakref

from gpuviz.analysis.finding import Finding
from gpuviz.analysis.findings import findings
from gpuviz.analysis.report.metrics import Metrics, metrics
from gpuviz.diagnostics import optional
from gpuviz.session.run import Run
from gpuviz.threads import background_thread
from gpuviz.throttle import Throttle

from .lifecycle import OwnJob

EVERY_S = 0.5
_SHARE = 0.005  # Of one core, for reading and again for findings. This may be the job's own process.
_SLOWING = 8  # A full garbage collection can fall in one search, which would put off the next for minutes.


class LiveMetrics:
    """A thread follows the run for as long as it grows."""

    def __init__(self, run: Run) -> None:
        self._run = run
        self._reading = Throttle(_SHARE, shortest=EVERY_S, longest=5, cost_clock=time.thread_time)
        self._judging = Throttle(_SHARE, shortest=EVERY_S, max_growth=_SLOWING, cost_clock=time.thread_time)
        self._latest = Metrics(None, {})
        self.findings: list[Finding] = []
        self.update()
        if run.can_change:
            reference = weakref.ref(self)
            background_thread("metrics", lambda: _follow(reference)).start()

    def update(self, *, with_findings: bool = True) -> None:
        with self._run.lock:
            with self._reading.running():
                self._run.refresh()
                self._latest = metrics(self._run)
            if with_findings or not self._run.live:
                with self._judging.running():
                    self.findings = findings(self._run)

    def update_if_due(self) -> bool:
        """Returns whether the run can still change."""
        if self._reading.due:
            with optional("updating metrics"):
                self.update(with_findings=self._judging.due)
        return self._run.can_change

    def current(self, job: OwnJob | None) -> dict[str, int]:
        """With the job's own process at hand, allocated and reserved bytes are those of this moment."""
        device, known = self._latest
        numbers = known | {"findings": len(self.findings)}
        if job and device is not None and (now := job.in_use(device)):
            allocated, reserved = now
            numbers.update(
                allocated=allocated, reserved=reserved, peak_allocated=max(known["peak_allocated"], allocated)
            )
        return numbers


def _follow(reference: weakref.ref[LiveMetrics]) -> None:
    while (live := reference()) and live.update_if_due():
        del live
        time.sleep(EVERY_S / 5)
