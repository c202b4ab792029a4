"""Works out the scene from a recording and from what one viewer has chosen."""

from __future__ import annotations

from typing import NamedTuple

import numpy as np

from gpuviz.analysis import fatal_errors
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.attribution.roles import roles_of
from gpuviz.analysis.blocks import timeline
from gpuviz.analysis.blocks.folds import TimeScale, time_scale
from gpuviz.analysis.finding import Finding
from gpuviz.analysis.findings import findings
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.timing.start_up import start_up
from gpuviz.session.run import Run
from gpuviz.session.status import Status, job_status, process_statuses
from gpuviz.session.tables.versions import EVERYTHING
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND
from gpuviz.views.palette import Palette, ShownRoles

from . import holders
from .calls_in_view import call_of, ranks_in, span_around
from .focus import NO_SELECTION, Focus
from .forecasts import Forecast, forecast
from .refreshing import Progress, Refreshed
from .scene import Dated, Scene

COLUMN_PX = 2  # A spike that is one pixel wide would be smoothed away.
# The shares of one core to spend on these while the recording grows.
FINDINGS_SHARE, FORECAST_SHARE = 0.005, 0.02
_SHORTEST, _APART = 1000, 600 * SECOND
_WIDE_ENOUGH = 0.25  # Of the axis.
_AT_REST_AFTER = SECOND
_CHUNKS_JUDGED_AT_ONCE, _EVENTS_JUDGED_AT_ONCE = 32, 100_000
Clocks = list[tuple[Trace, int]]  # Traces, each with what to add to its times to get the selected rank's.


def _clocks(run: Run, trace: Trace) -> Clocks:
    """Files that are far apart in time are left out, since they would squeeze each other off the axis."""
    ahead = offsets(run)
    every = ((other, ahead[trace.rank] - ahead[other.rank]) for other in run.traces)
    return [
        (t, shift)
        for t, shift in every
        if t.start + shift - _APART < trace.end and trace.start < t.end + shift + _APART
    ]


def _ran_out(trace: Trace) -> int | None:
    """The device of the last out-of-memory error that the job did not survive."""
    devices = dict.fromkeys(oom.device for oom in reversed(trace.notes.ooms) if oom.device in trace.devices)
    return next((device for device in devices if fatal_errors.fatal_ooms(trace, device)), None)


def _usual_trace(run: Run) -> Trace:
    """The rank that ran out of memory, or else the first that has allocated.

    A process that only spawns others has not.
    """
    failed = (trace for trace in run.traces if _ran_out(trace) is not None)
    return next(failed, None) or next((trace for trace in run.traces if trace.devices), run.traces[0])


def usual_device(trace: Trace) -> int | None:
    return next(iter(trace.devices), None) if (device := _ran_out(trace)) is None else device


def usual_stacking(trace: Trace) -> str:
    return "role" if trace.notes.modules or trace.notes.tensors else "line"


def _telling_moment(trace: Trace, device: int, peak_at: int) -> int:
    """Where the cursor rests: at the OOM or the peak, since a job often ends with everything freed."""
    fatal = fatal_errors.fatal_ooms(trace, device)[:1] if trace.notes.ooms else []
    return next((oom.time for oom in fatal if not fatal_errors.fixed_in(trace, oom)), peak_at)


def _failed_step(trace: Trace, oom: int, scale: TimeScale) -> tuple[int, int] | None:
    """The climb to an OOM, unless the whole axis shows it well enough."""
    first = timeline.first_activity(trace)
    cells = [span.start for span in trace.notes.ranges.values() if span.kind == "cell" and span.start < oom]
    start = max([first, *cells, *trace.notes.steps.between(0, oom)["time"][-1:].tolist()])
    width = scale.position(oom) - scale.position(start)
    if not _SHORTEST < width < _WIDE_ENOUGH * (scale.position(timeline.last_activity(trace)) - scale.position(first)):
        return None
    return start, scale.time(scale.position(oom) + width / 20)


def _is_large(run: Run) -> bool:
    """Chunks are counted first, since counting events replays each rank's unfinished chunk."""
    if sum(len(trace.all_chunks()) for trace in run.traces) > _CHUNKS_JUDGED_AT_ONCE:
        return True
    return sum(trace.totals(device).events for trace in run.traces for device in trace.devices) > _EVENTS_JUDGED_AT_ONCE


def _progress(run: Run, statuses: list[Status], now: int) -> Progress:
    traces = run.traces
    at_rest = all(trace.end - trace.last_event > _AT_REST_AFTER for trace in traces)
    # A hang shows only as time passes, so each second of a wait counts.
    rest = (run.end // SECOND if run.waiting else 0, [trace.last_event for trace in traces]) if at_rest else None
    incidents = sum(
        len(t.notes.ooms) + len(t.notes.fatal) + len(t.notes.holders) + len(t.notes.host_errors) for t in traces
    )
    detail = [(trace.last_event, trace.notes.count, trace.collectives.version) for trace in traces]
    return Progress(now, detail, (statuses, incidents, rest, run.waiting and run.end // SECOND), not run.live)


def _shifted(span: tuple[int, int], shift: int) -> tuple[int, int]:
    start, end = span
    return start + shift, end + shift


class _Subject(NamedTuple):
    trace: Trace
    device: int | None


class Viewer:
    """Hold `run.lock` while using it. Several screens can share one, and then they share the cursor."""

    def __init__(self, run: Run, focus: Focus | None = None) -> None:
        self.run, self.focus = run, focus or Focus()
        self._findings = Refreshed[list[Finding]](FINDINGS_SHARE, longest=20)
        self._forecast = Refreshed[Forecast | str | None](FORECAST_SHARE)
        self._palettes: dict[str, Palette] = {}
        self._generation = run.generation
        self._subject: _Subject | None = None
        self._ahead = 0
        self._latest: Scene | None = None
        self._latest_inputs: object = None
        self._answered: int | None = None  # The version of the focus that the latest scene is for.
        self._scaled: tuple[object, TimeScale] | None = None
        self._held: tuple[object, dict[int, int] | None] | None = None
        self._sampled: tuple[object, timeline.Columns] | None = None

    @property
    def findings_would_hold_up_the_first_picture(self) -> bool:
        return self._latest is None and _is_large(self.run)

    def scene(self, *, with_findings: bool = True, more_to_come: bool = False) -> Scene | None:
        """None until there is a recording. It is the same object for as long as nothing has changed.

        With `more_to_come`, the first answer to an action may have a provisional palette.
        """
        run, focus = self.run, self.focus
        if not run.traces:
            return None
        trace, device, clocks = self._resolve()
        statuses = process_statuses(run)
        now = max(timeline.last_activity(other) + shift for other, shift in clocks)
        if focus.paused_at is not None and focus.wanted and (focus.cursor or 0) > focus.paused_at:
            focus.paused_at = now  # The finding is newer than the pause, so the pause moves on.
        if focus.asking:
            focus.holders = holders.ask(run, trace, device, focus, now)
        focus.wanted, focus.asking = None, False

        progress = _progress(run, statuses, now)
        found, findings_until = self._findings.get(
            (tuple(run.traces), with_findings), progress, lambda: findings(run) if with_findings else []
        )
        predicted, forecast_until = self._forecast.get(
            (trace, device, focus.what_if), progress, lambda: forecast(trace, device, focus.what_if)
        )
        dated = Dated(findings_until, forecast_until, findings_to_come=not with_findings)
        inputs = (
            focus.version,
            clocks,
            now,
            progress.detail,
            statuses,
            run.known_warnings,
            dated,
            id(found),
            id(predicted),
        )
        if self._latest is None or self._latest_inputs != inputs or self._latest.palette.is_provisional:
            is_long = device is not None and trace.totals(device).events > _EVENTS_JUDGED_AT_ONCE
            palette = self._palette(trace, in_a_hurry=more_to_come and is_long and self._answered != focus.version)
            self._latest = self._build(trace, device, clocks, now, statuses, found, predicted, dated, palette)
            self._latest_inputs, self._answered = inputs, focus.version
        return self._latest

    def _resolve(self) -> tuple[Trace, int | None, Clocks]:
        """Find the rank and device to show, and drop every choice that does not apply to them."""
        run, focus = self.run, self.focus
        if self._generation != run.generation:  # Another job has taken the place of the one that was shown.
            self._generation, self._subject = run.generation, None
            vars(focus).update(NO_SELECTION, window=None, cursor=None, paused_at=None, call=None, wanted=None)
            focus.step = None
        if focus.wanted:
            self._go_to(focus.wanted)
        # The screen switches to another device's OOM only if the user has selected nothing.
        has_chosen = any(each is not None for each in (focus.device, focus.paused_at, focus.window, focus.cursor))
        if has_chosen and self._subject and self._subject.device is not None:
            focus.rank = self._subject.trace.rank if focus.rank is None else focus.rank
            focus.device = self._subject.device if focus.device is None else focus.device
        trace = next((each for each in run.traces if each.rank == focus.rank), None) or _usual_trace(run)
        device = focus.device if focus.device in trace.devices else usual_device(trace)
        if self._subject not in (None, (trace, device)):
            vars(focus).update(NO_SELECTION, map_zoom=None, step=None)
        ahead = offsets(run)[trace.rank]
        shift = ahead - self._ahead if self._subject else 0  # Changing to another rank's clock must not move the view.
        focus.window = focus.window and _shifted(focus.window, shift)
        focus.cursor, focus.paused_at = (time and time + shift for time in (focus.cursor, focus.paused_at))
        if focus.wanted:
            focus.cursor = focus.wanted.time + ahead
            if span := focus.call and span_around(run, focus.call, focus.wanted):
                focus.window = _shifted(span, ahead)
            elif focus.wanted.kind == "oom":
                focus.window = _failed_step(trace, focus.cursor, focus.scale)
        clocks = _clocks(run, trace)
        if self._subject and self._subject.trace not in dict(clocks):
            focus.window = focus.cursor = focus.paused_at = None
        self._subject, self._ahead = _Subject(trace, device), ahead
        return trace, device, clocks

    def _go_to(self, finding: Finding) -> None:
        focus = self.focus
        vars(focus).update(
            NO_SELECTION, call=call_of(self.run, finding), window=None, tabs=focus.with_tab(finding.view)
        )
        focus.line = (site.file, site.line) if (site := finding.owner and finding.owner.site) else None
        focus.rank = next(iter(ranks_in(self.run, finding)), focus.rank)
        focus.device = focus.device if finding.device is None else finding.device
        focus.panes = {tab: pane for tab, pane in focus.panes.items() if tab != finding.view}

    def _palette(self, trace: Trace, *, in_a_hurry: bool) -> Palette:
        by = self.focus.stack_by or usual_stacking(trace)
        grouping = self._palettes[by].grouping if by in self._palettes else None
        if by == "role":
            roles = roles_of(trace)
            if not (isinstance(grouping, ShownRoles) and grouping.roles is roles):
                grouping = ShownRoles(roles)
            grouping.begin_frame(in_a_hurry=in_a_hurry)
        else:
            grouping = owners_of(trace).grouping(by)
        if by not in self._palettes or self._palettes[by].grouping is not grouping:
            self._palettes[by] = Palette(grouping)
        return self._palettes[by]

    def _scale(self, clocks: Clocks, origin: int, first: int, latest: int) -> TimeScale:
        inputs = clocks, [other.versions.of(EVERYTHING) for other, _ in clocks], origin, first, latest
        if self._scaled is None or self._scaled[0] != inputs:
            self._scaled = inputs, time_scale(clocks, start_up(clocks, first, latest), origin, first, latest)
        return self._scaled[1]

    def _held_at(self, trace: Trace, device: int, palette: Palette, cursor: int) -> dict[int, int] | None:
        """A zoom leaves the cursor where it is, and so need not go through every block again."""
        inputs = trace, trace.versions.of(EVERYTHING), device, palette.grouping, cursor
        if self._held and self._held[0] == inputs:
            return self._held[1]
        with trace.decoding():
            held = timeline.held_at(trace, device, palette.grouping, cursor)
        self._held = None if palette.is_provisional else (inputs, held)
        return held

    def _columns(
        self, trace: Trace, device: int, palette: Palette, scale: TimeScale, span: tuple[int, int], latest: int
    ) -> timeline.Columns:
        """Moving the cursor changes none of this, and so gets the same object again."""
        count, grouping = self.focus.width // COLUMN_PX, palette.grouping
        inputs = trace, trace.versions.of(EVERYTHING), device, grouping, grouping.version, scale, span, latest, count
        if self._sampled and self._sampled[0] == inputs:
            return self._sampled[1]
        columns = timeline.columns(trace, device, grouping, *span, count, palette.bands, scale)
        future = np.flatnonzero(scale.edges(*span, count)[:-1] > latest)
        for values in (columns.time, columns.allocated, columns.reserved, columns.stacked):
            values[future] = 0
        palette.assign(columns.groups.tolist())
        self._sampled = None if palette.is_provisional else (inputs, columns)
        return columns

    def _build(
        self,
        trace: Trace,
        device: int | None,
        clocks: Clocks,
        now: int,
        statuses: list[Status],
        found: list[Finding],
        predicted: Forecast | str | None,
        dated: Dated,
        palette: Palette,
    ) -> Scene:
        run, focus, status = self.run, self.focus, job_status(self.run, statuses)
        origin, latest = min(other.start + shift for other, shift in clocks), focus.paused_at or now
        first = min(*(timeline.first_activity(other) + shift for other, shift in clocks), latest)
        scale = focus.scale = self._scale(clocks, origin, first, latest)
        margin = max(int(scale.position(latest) - scale.position(first)) // 200, _SHORTEST)
        start, end = focus.window or (max(first - margin, origin), latest + margin)
        totals = None if device is None else timeline.totals_until(trace, device, focus.paused_at)
        goes_on = run.follow and status.state.may_go_on and not focus.exporting
        follows = goes_on and not focus.paused_at
        if (cursor := focus.cursor) is None:
            is_moving = goes_on or focus.paused_at
            cursor = latest if totals is None or is_moving else _telling_moment(trace, device or 0, totals.peak_at)
        cursor, columns, held = min(max(cursor, origin), latest), None, None
        if device is not None:
            # This comes first, since the overview learns its roles from the chunks that have been judged.
            held = self._held_at(trace, device, palette, cursor)
            columns = self._columns(trace, device, palette, scale, (start, end), latest)
        return Scene(
            *(run, focus, status, statuses, found, predicted, dated, trace, self._ahead, device, totals),
            *(scale, start, end, latest, now, cursor, palette, columns),
            *(focus.stack_by or usual_stacking(trace), held, follows),
        )
