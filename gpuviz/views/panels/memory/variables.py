"""The Variables tab: what holds the device's memory, as the job last listed it, and the line that would free each."""

from __future__ import annotations

from typing import ClassVar

from gpuviz.analysis.report import variables
from gpuviz.session.tables.variable_rows import Variable, VariablesRow
from gpuviz.units import SECOND
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Renderer
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import Empty, VariableRow, VariablesFrame
from gpuviz.views.state.focus import Focus
from gpuviz.views.state.scene import Scene

# If this share of the peak is older than the recording, the screen opens here, since no line accounts for it.
OLDER_SHARE = 0.25


def can_be_refreshed(scene: Scene) -> bool:
    """Only a kernel that this viewer can reach lists its variables again, and only between cells."""
    run, trace = scene.run, scene.trace
    return bool(run.job and trace.path == run.own_file and not trace.finished and trace.notes.cells)


def _on_device(scene: Scene, note: VariablesRow) -> list[Variable]:
    with scene.trace.decoding():
        return [row for row in variables.rows_of(note) if row.device == scene.device]


def began_late(scene: Scene) -> bool:
    if not (note := scene.trace.notes.variables.get("start")) or not scene.totals:
        return False
    return sum(row.retained for row in _on_device(scene, note)) > OLDER_SHARE * scene.totals.peak_allocated


def _why_none(scene: Scene) -> str:
    trace = scene.trace
    if not trace.has_heartbeats:
        return "imported"
    if "holder_search" in trace.left_out:
        return "switched_off"
    if can_be_refreshed(scene) and not scene.focus.exporting:
        return "after_the_cell"
    return "not_yet" if scene.status.state.may_go_on else "none_saved"


def _row(variable: Variable) -> VariableRow:
    return VariableRow(
        name=variable.name,
        kind=variable.kind,
        type=variable.type,
        retained=variable.retained,
        reachable=variable.reachable,
        line=variable.line,
        parts=[(part.name, part.type, part.bytes) for part in variable.parts],
    )


def _frame(scene: Scene) -> VariablesFrame | Empty:
    if (note := variables.latest(scene.trace)) is None:
        return Empty(empty=_why_none(scene))
    cells = [span for span in scene.trace.notes.ranges.values() if span.kind == "cell"]
    then = max((span for span in cells if span.start <= note.time), key=lambda span: span.start, default=None)
    is_outdated = scene.trace.last_event > note.time or any(span.start > note.time for span in cells)
    is_watched = can_be_refreshed(scene) and not scene.focus.exporting and scene.focus.paused_at is None
    return VariablesFrame(
        variables=list(map(_row, _on_device(scene, note))),
        moment=note.moment,
        cell=then and int(then.name),
        age=max(scene.now - note.time, 0) / SECOND if is_outdated else None,
        is_watched=is_watched,
        waits_for=next((int(span.name) for span in cells if span.end is None and is_watched), None),
        incomplete=note.gave_up and variables.incomplete(note.gave_up),
    )


class VariablesPanel:
    title: ClassVar[str] = "Variables"

    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        summary = style.div(name="variables-summary", margin=(7, 4, 3, 4), styles={"flex": "none"})
        table = style.details("variables")
        table.styles |= {"container-type": "inline-size"}
        content = style.column(summary, table, height=style.PANEL_HEIGHT + 6)
        content.html_attributes = style.takes_input("Variables")
        parts = {"summary": summary, "table": table}
        # Once the user has touched it, the tab stays, whichever would now be the most useful.
        self._renderer = Renderer("variables", content, parts, lambda _: focus.set(tabs=focus.with_tab("variables")))
        self.root = self._renderer.root

    def draw(self, scene: Scene, *, everything: bool) -> None:
        self._renderer.show(_frame(scene))
