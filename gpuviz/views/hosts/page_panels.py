"""What Python works out for an exported page in advance, so that widgets/page/lookups.js only has to look it up.

Times are nanoseconds from the zero of the axis.
"""

from __future__ import annotations

from typing import Any

import numpy as np
from bokeh import models
from bokeh.core.serialization import Serializer

from gpuviz.analysis.attribution.listing import listing_of
from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.analysis.finding import Finding
from gpuviz.analysis.memory.line_peaks import LinePeaks
from gpuviz.core import NEVER, PINNED
from gpuviz.views.panels.findings import MOST_SHOWN
from gpuviz.views.panels.memory import code, what_if
from gpuviz.views.panels.memory.pinned import pinned_at, why_nothing_pinned
from gpuviz.views.screen import Screen
from gpuviz.views.state import forecasts
from gpuviz.views.state.calls_in_view import ranks_in
from gpuviz.views.state.scene import Scene

from .page_data import moments_to_keep

MOST_PINNED_MOMENTS = 500
CURVE_COLUMNS = 1 << 15
_SUPPLIED_BY_THE_PAGE = {
    "timeline-frame",
    "segments-frame",
    "owners-frame",
    "code-frame",
    "addresses",
    "extent",
    "cursor",
}
Patch = list[dict[str, Any]]


def patch(screen: Screen) -> Patch:
    """What Python drew for the current device, as Bokeh's changes. The page applies them when that device is chosen."""
    changes = []
    for model in screen.root.references():
        names = ["visible"] if isinstance(model, models.UIElement) else []
        if isinstance(model, models.ColumnDataSource) and model.name not in _SUPPLIED_BY_THE_PAGE:
            names = ["data"]
        elif isinstance(model, models.Range1d) and model.syncable:
            names = ["start", "end"]
        elif isinstance(model, models.CustomJSTickFormatter) and "labels" in model.args:
            names = ["args"]
        elif isinstance(model, models.LinearColorMapper):
            names = ["high"]
        for name in names:
            new = Serializer(deferred=False).encode(getattr(model, name))
            changes.append({"kind": "ModelChanged", "model": model.ref, "attr": name, "new": new})
    return sorted(changes, key=lambda change: change["model"]["id"])


def drop_shared_changes(patches: list[Patch]) -> None:
    """The document already holds what is the same for every device."""
    varying = [i for i, changes in enumerate(zip(*patches, strict=True)) if changes.count(changes[0]) < len(changes)]
    for changes in patches:
        changes[:] = [changes[i] for i in varying]


def pinned_moments(scene: Scene) -> dict[str, Any] | None:
    """The Host tab's figures at each time that they change, or at some of those times if there are many."""
    trace, zero = scene.trace, scene.origin
    if why_nothing_pinned(trace):
        return None
    blocks = blocks_between(trace, PINNED, 0, NEVER - 1)
    changes = [[zero, scene.latest + 1], trace.notes.pinned.rows["time"], trace.chunks(PINNED).starts]
    changes += [trace.notes.host.rows["time"], blocks["allocated_at"], blocks["free_requested_at"]]
    times = np.unique(np.concatenate([np.array(each, np.int64) for each in changes]).clip(zero, scene.latest + 1))
    kept = np.arange(len(times) - 1)
    if len(kept) > MOST_PINNED_MOMENTS:
        wanted = [zero, *moments_to_keep(scene), *scene.edges(MOST_PINNED_MOMENTS)]
        kept = np.unique((np.searchsorted(times, wanted, "right") - 1).clip(0, kept[-1]))
    return {
        "since": times[kept] - zero,
        "until": times[kept + 1] - zero,
        "figures": [pinned_at(scene, time) for time in times[kept].tolist()],
    }


def listing(scene: Scene) -> dict[str, Any]:
    """The Code tab's lines with their peaks, and the keys of the lines in each owner's stack."""
    if scene.device is None:
        return {"empty": "no_device"}
    peaks = LinePeaks(scene.trace, scene.device)
    if isinstance(sources := code.sources_that_allocate(scene, peaks), str):
        return {"empty": sources}
    lines = (
        [{**code.listed_line(scene, peaks, each, line), "key": line.key} for line in each.lines] for each in sources
    )
    return {
        "sources": [{**code.listed_source(source), "lines": own} for source, own in zip(sources, lines, strict=True)],
        "keys": listing_of(scene.trace).keys,
        "is_complete": peaks.is_complete,
    }


def _prediction(scene: Scene, name: str) -> dict[str, Any]:
    forecast = forecasts.forecast(scene.trace, scene.device, name)
    if not isinstance(forecast, forecasts.Forecast):
        return {"key": forecast, "x": [], "reserved": []}
    x, reserved = what_if.curve(scene, forecast, CURVE_COLUMNS)
    corners = np.diff(reserved, prepend=-1) != 0
    corners[-1:] = True
    return {"key": what_if.prediction_key(scene, forecast, reserved), "x": x[corners], "reserved": reserved[corners]}


def predictions(scene: Scene, *, wanted: bool) -> dict[str, Any]:
    """The What if menu and each choice's curve. Unless they are `wanted`, each choice says why it has none."""
    names = forecasts.choices(scene.trace, scene.device)
    left_out = {
        "key": "This page has no predictions for this device. `gpuviz what-if` gives them.",
        "x": [],
        "reserved": [],
    }
    return {
        "whatIfOptions": what_if.menu_options(names),
        "predictions": {name: _prediction(scene, name) if wanted else left_out for name in names},
    }


def finding_places(screen: Screen, findings: list[Finding]) -> list[dict[str, Any]]:
    """Where each finding's Show button leads. This presses them, so it moves the screen's focus."""
    focus, places = screen.focus, []
    for finding in findings[:MOST_SHOWN]:
        focus.go_to(finding)
        scene = screen.viewer.scene()
        assert scene
        places.append(
            {
                "rank": next(iter(ranks_in(scene.run, finding)), None),
                "device": finding.device,
                "cursor": scene.cursor - scene.origin,
                "window": focus.window and [time - scene.origin for time in focus.window],
                "line": focus.line,
                "view": finding.view,
                "tab": screen.tab_names.index(finding.view) if finding.view in screen.tab_names else None,
                "call": focus.call and focus.call._asdict(),
            }
        )
    return places
