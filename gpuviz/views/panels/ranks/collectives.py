"""The Collectives tab: lanes, lateness and every rank's memory, beside the selected collective."""

from __future__ import annotations

from typing import ClassVar

from bokeh import events

from gpuviz.analysis.ranks import lanes
from gpuviz.analysis.ranks.calls.matching import MatchedCalls, matched_calls
from gpuviz.analysis.ranks.calls.unseen import unseen_collectives
from gpuviz.views.drawing import style
from gpuviz.views.drawing.renderer import Action, Renderer
from gpuviz.views.drawing.time_axis import TimeAxis
from gpuviz.views.frames import CollectivesFrame, Empty, SelectedCall
from gpuviz.views.state.focus import Call, Focus
from gpuviz.views.state.scene import Scene

from .call_table import call_table
from .lane_choice import group_key
from .lanes import Lanes, part_of
from .rank_grids import LatenessMap, MemoryByRank

MOST_CALLS, MOST_EXPORTED_CALLS = 1200, 40_000
LANES, LATENESS, MEMORY = range(3)


def _selected(scene: Scene, matched: MatchedCalls, call: Call) -> SelectedCall | None:
    group = next((each for each in matched.groups if each.name == call.group and call.rank in each.members), None)
    if group is None or call.rank not in matched.members:
        return None
    lane = lanes.lane(matched, call.rank, group, 0, 2**62)
    columns, kinds = call_table(matched, [lane.only(part_of(call, lane))], scene.origin - scene.ahead, detailed=True)
    if not kinds:
        return None
    return SelectedCall(kind=kinds[int(columns["kind"][0])], figures={name: row[0] for name, row in columns.items()})


def _why_none(scene: Scene) -> str:
    """Only gpuviz's own recording shows that no collective ran. Another tool's file may just not say."""
    if not scene.trace.has_heartbeats:
        return "snapshot" if scene.trace.mode == "snapshot" else "not_in_file"
    return "no_collectives" if scene.run.live else "none_ran"


class CollectivesPanel:
    title: ClassVar[str] = "Collectives"

    def __init__(self, focus: Focus, axis: TimeAxis) -> None:
        self._lanes, self._lateness, self._memory = Lanes(focus, axis), LatenessMap(), MemoryByRank(axis)
        self._focus = focus
        plots = [self._lanes.root, self._lateness.root, self._memory.root]
        legends, sides = [style.filler() for _ in plots], [style.details(name) for name in ("call-details", None, None)]
        self._switch = style.Switch(
            ["Lanes", "Lateness", "Memory"],
            lambda index: focus.set(panes=focus.panes | {"collectives": index}),
            *(plots, legends, sides),
            name="collectives-panes",
        )
        # The timeline has this button too, but is hidden where there is no memory, as in a Flight Recorder dump.
        self._show_all = style.button("Show all", axis.show_everything, "show-all-calls")
        notices = style.div(name="collectives-notices", visible=False, margin=(6, 0, 0, 0))
        main = style.column(
            notices, style.controls(self._switch.root, *legends, self._show_all, margin=(6, 0, 4, 0)), *plots
        )
        parts = {"legends": legends, "sides": sides, "notices": notices, "outlines": self._lanes.outlines}
        parts |= {"lanes": self._lanes.root, "memory": self._memory.root, "latenessAxis": self._lateness.root.xaxis[0]}
        parts |= {name: getattr(self._lanes, name) for name in ("spans", "calls", "kinds", "marks", "labels")}
        parts |= {"latenessCells": self._lateness.cells, "memoryCells": self._memory.cells}
        self._renderer = Renderer("collectives", style.beside(main, *sides), parts, self._act)
        for grid in (self._lateness, self._memory):
            grid.root.js_on_event(events.Tap, self._renderer.script)
        self.root = self._renderer.root

    def _act(self, action: Action) -> None:
        if "rank" not in action:
            self._lanes.select(action["x"], action["y"])
        elif "device" in action:
            self._focus.set(rank=action["rank"], device=action["device"])
        elif "cursor" in action:
            self._focus.set(rank=action["rank"], cursor=self._focus.time(action["cursor"]))
        else:
            self._focus.set(rank=action["rank"])

    def draw(self, scene: Scene, *, everything: bool) -> None:
        focus, matched = scene.focus, matched_calls(scene.run)
        if not matched.groups and any(trace.misses_collectives for trace in scene.run.traces):
            return self._renderer.show(Empty(empty="unseen"))
        unseen = [each.message for each in unseen_collectives(scene.run)]
        if not matched.groups and len(scene.run.traces) < 2 and not unseen:
            return self._renderer.show(Empty(empty=_why_none(scene)))
        if not matched.complete and focus.window and scene.end < scene.latest:
            matched = matched_calls(scene.run, scene.end)
        shown = focus.panes.get("collectives", LANES if matched.groups or unseen else MEMORY)
        self._switch.draw(shown)
        panes = (LANES, LATENESS, MEMORY) if everything else (shown,)
        if LANES in panes:
            self._lanes.draw(scene, matched, MOST_EXPORTED_CALLS if focus.exporting else MOST_CALLS)
        chosen = self._lanes.chosen if LANES in panes else []
        style.assign(self._show_all, visible=scene.device is None)
        return self._renderer.show(
            CollectivesFrame(
                why_none=None if matched.groups else "none_seen" if unseen else _why_none(scene),
                unseen=unseen,
                has_graphs=any(group.in_graphs.any() for group in matched.groups if group.calls),
                calls=sum(member.trace.collectives.count for member in matched.members.values()),
                group_count=len(matched.groups),
                groups=group_key(matched, chosen),
                lanes_shown=len(chosen),
                lanes=self._lanes.total if LANES in panes else 0,
                complete=matched.complete,
                selected=_selected(scene, matched, focus.call) if focus.call else None,
                outlines=self._lanes.selected_outlines(scene) if LANES in panes else [],
                lateness=self._lateness.draw(scene, matched) if LATENESS in panes else None,
                memory=self._memory.draw(scene, focus.width // 3) if MEMORY in panes else None,
            )
        )
