"""Works out the scene that a focus asks for."""

from __future__ import annotations

import numpy as np

from ..analysis import timeline
from ..analysis.owners import owners_of
from ..analysis.timeline import Columns
from ..session.run import Run
from ..session.trace import Trace
from .focus import Focus, Scene
from .palette import BANDS, Palette
from .style import COLUMN_PX

_SHORTEST = 1000


def last_activity(trace: Trace) -> int:
    """An idle kernel's clock runs on, and would squeeze everything that happened into a corner."""
    notes = trace.notes
    if any(span.end is None for span in notes.ranges.values()):
        return trace.end
    times = [span.end or 0 for span in notes.ranges.values()] + notes.pinned.rows["time"][-1:].tolist()
    return max([trace.last_event, *times, *(gap.end for gap in notes.gaps[-1:])])


def first_activity(trace: Trace) -> int:
    """Importing torch and starting CUDA can take longer than all that follows."""
    starts = [trace.chunks(device)[0][0] for device in trace.devices]
    return min(starts, default=trace.start)


class Director:
    def __init__(self, focus: Focus) -> None:
        self._focus = focus
        self._palettes: dict[object, Palette] = {}

    def scene(self, run: Run) -> tuple[Scene, Columns | None]:
        focus = self._focus
        trace = next((trace for trace in run.traces if trace.rank == focus.rank), run.traces[0])
        device = focus.device if focus.device in trace.devices else next(iter(trace.devices), None)
        focus.origin = run.start
        latest = focus.paused_at or max(map(last_activity, run.traces))
        first = min(*map(first_activity, run.traces), latest)
        margin = max((latest - first) // 200, _SHORTEST)
        start, end = focus.window or (max(first - margin, run.start), latest + margin)
        cursor = focus.cursor
        if cursor is None:  # a finished recording often ends with everything freed, which shows nothing
            cursor = latest if run.live or device is None else trace.totals(device).peak_at
        focus.drawn_cursor = cursor = min(max(cursor, run.start), latest)

        grouping = owners_of(trace).grouping(focus.stack_by)
        palette = self._palettes.setdefault(grouping, Palette(grouping))
        scene = Scene(trace, device, run.start, start, end, latest, cursor, palette)
        if device is None:
            return scene, None
        count = focus.width // COLUMN_PX
        columns = timeline.columns(trace, device, grouping, start, end, count, BANDS)
        past = start + np.arange(count) * ((end - start) / count) <= latest
        for values in (columns.time, columns.allocated, columns.reserved, columns.stacked):
            values[~past] = 0
        palette.assign(columns.groups.tolist())
        return scene, columns
