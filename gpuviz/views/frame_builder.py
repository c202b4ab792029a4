"""Resolves a viewer's focus into the scene for one frame: its rank, device, window, cursor and colours."""

from __future__ import annotations

import time

import numpy as np

from gpuviz.analysis import timeline
from gpuviz.analysis.finding import Finding
from gpuviz.analysis.findings import findings
from gpuviz.analysis.owners import owners_of
from gpuviz.analysis.ranks.clocks import offsets
from gpuviz.analysis.roles import roles_of
from gpuviz.analysis.timeline import Columns
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.throttle import Throttle

from .focus import Call, Focus, Scene
from .palette import BANDS, Palette
from .style import COLUMN_PX

_SHORTEST, _APART = 1000, 600 * 10**9
_FINDINGS_BUDGET = 0.005  # The share of one core to spend on findings while the run grows.
_WHILE_WAITING_S = 1.5  # While a rank waits in a collective, they are updated this often, so that a hang shows soon.


def last_activity(trace: Trace) -> int:
    """Where the time axis ends. An idle kernel keeps recording, which would squeeze its work into a corner."""
    notes = trace.notes
    if any(span.end is None for span in notes.ranges.values()) or trace.collectives.any_in_flight:
        return trace.end
    times = [span.end or 0 for span in notes.ranges.values()] + notes.pinned.rows["time"][-1:].tolist()
    return max([trace.last_event, *times, *(gap.end for gap in notes.gaps[-1:])])


def first_activity(trace: Trace) -> int:
    """Where the time axis starts. Importing torch and starting CUDA are left out, since they can dwarf the rest."""
    starts = [trace.chunks(device)[0][0] for device in trace.devices]
    starts += [group.created_at for group in trace.notes.groups.values()]
    return max(min(starts, default=trace.end), trace.start)


class FrameBuilder:
    def __init__(self, focus: Focus) -> None:
        self._focus = focus
        self._palettes: dict[object, Palette] = {}
        self._findings: list[Finding] = []
        self._findings_final = False
        self._throttle = Throttle(_FINDINGS_BUDGET, shortest=0.8, longest=20, cost_clock=time.thread_time)

    def findings(self, run: Run) -> list[Finding]:
        """While the run grows, these are updated only now and then."""
        overdue = run.waiting and time.monotonic() >= self._throttle.last_run + _WHILE_WAITING_S
        if not self._findings_final and (self._throttle.due or overdue or not run.live):
            with self._throttle.running():
                self._findings_final, self._findings = not run.live, findings(run)
        return self._findings

    def _go_to(self, run: Run, finding: Finding) -> None:
        focus, known = self._focus, {trace.rank for trace in run.traces}
        involved = finding.details.get("rank"), *finding.ranks, *finding.details.get("waiting", [])
        ranks = [rank for rank in involved if rank in known]
        focus.set(rank=ranks[0] if ranks else focus.rank, wanted=None, block=None, owner=None, call=None)
        focus.set(device=focus.device if finding.device is None else finding.device, window=None, moved=True)
        if "sequence" in finding.details and ranks:
            present = finding.details.get("inside", ranks)[0]
            focus.set(call=Call(present, finding.details["group"], finding.details["sequence"]))
        focus.set(tab=finding.view)

    def _trace(self, run: Run) -> Trace:
        """The selected rank, or else the first that has allocated anything. A process that only spawns has not."""
        chosen = next((trace for trace in run.traces if trace.rank == self._focus.rank), None)
        return chosen or next((trace for trace in run.traces if trace.devices), run.traces[0])

    def scene(self, run: Run) -> tuple[Scene, Columns | None]:
        focus = self._focus
        if wanted := focus.wanted:
            self._go_to(run, wanted)
        trace, ahead = self._trace(run), offsets(run)
        shifts = [(other, ahead[trace.rank] - ahead[other.rank]) for other in run.traces]
        device = focus.device if focus.device in trace.devices else next(iter(trace.devices), None)
        # Unrelated files in one folder would squeeze each other off the axis.
        shifts = [
            (t, shift)
            for t, shift in shifts
            if t.start + shift - _APART < trace.end and trace.start < t.end + shift + _APART
        ]
        focus.move_origin(origin := min(other.start + shift for other, shift in shifts))
        if wanted:
            focus.cursor = wanted.time + ahead[trace.rank]
        latest = focus.paused_at or max(last_activity(other) + shift for other, shift in shifts)
        first = min(*(first_activity(other) + shift for other, shift in shifts), latest)
        margin = max((latest - first) // 200, _SHORTEST)
        start, end = focus.window or (max(first - margin, origin), latest + margin)
        cursor = focus.cursor
        if cursor is None:  # A finished recording often ends with everything freed, so show its peak.
            cursor = latest if (run.live and not focus.exporting) or device is None else trace.totals(device).peak_at
        cursor = min(max(cursor, origin), latest)

        grouping = roles_of(trace) if focus.stack_by == "role" else owners_of(trace).grouping(focus.stack_by)
        palette = self._palettes.setdefault(grouping, Palette(grouping))
        scene = Scene(
            run, self._findings, ahead[trace.rank], trace, device, origin, start, end, latest, cursor, palette
        )
        if device is None:
            return scene, None
        count = focus.width // COLUMN_PX
        columns = timeline.columns(trace, device, grouping, start, end, count, BANDS)
        past = start + np.arange(count) * ((end - start) / count) <= latest
        for values in (columns.time, columns.allocated, columns.reserved, columns.stacked):
            values[~past] = 0
        palette.assign(columns.groups.tolist())
        return scene, columns
