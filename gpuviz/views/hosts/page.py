"""Writes the screen as one HTML page, in which the scripts of widgets/page take Python's place."""

from __future__ import annotations

import base64
import gzip
import html
import json
from pathlib import Path
from typing import Any

import numpy as np
from bokeh.document import Document

from gpuviz.analysis.blocks import addresses, lifetimes, timeline
from gpuviz.formats.write import rewriting
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.terminal import printable
from gpuviz.views import palette
from gpuviz.views.drawing import style, time_axis
from gpuviz.views.drawing.bokeh_internals import bokeh_js
from gpuviz.views.panels.header import device_label, process_label
from gpuviz.views.panels.memory import code, owners, segment_shapes, segments, what_if
from gpuviz.views.panels.memory.timeline import STACKINGS, STEADINESS_GRADES, WIDTHS
from gpuviz.views.screen import Screen, useful_tab
from gpuviz.views.state import viewer
from gpuviz.views.state.calls_in_view import ranks_in
from gpuviz.views.state.scene import Scene

from . import page_panels
from .page_data import device_data

LARGEST = 9_500_000  # In bytes.
MOST_DEVICES, MOST_BLOCKS = 16, 400_000
MOST_PREDICTED_EVENTS = 250_000  # Past this, What if is worked out only for the device that the page opens on.
SCRIPTS = (
    "history",
    "axis",
    "columns",
    "timeline",
    "details",
    "segments",
    "owners",
    "code",
    "lookups",
    "controls",
    "main",
)
Subject = tuple[Trace, int | None]

_PAGE = """<!doctype html>
<html lang="en" class="gpuviz-page">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; img-src data: blob:; \
style-src 'unsafe-inline'; script-src 'unsafe-inline' 'unsafe-eval'">
<title>{title}</title>
<style>{css}</style>
<div id="gpuviz">Loading …</div>
<noscript>This page needs JavaScript.</noscript>
{blobs}
<script type="module">{script}</script>
</html>
"""


def _blob(name: str, data: bytes) -> str:
    return f'<script type="application/octet-stream" id="gpuviz-{name}">{base64.b64encode(data).decode()}</script>\n'


def _constants() -> dict[str, object]:
    """The scripts know these by the same names."""
    return {
        "BANDS": palette.BANDS,
        "OTHER_SLOT": palette.OTHER,
        "ROLE_SLOTS": palette.ROLE_SLOTS,
        "COLUMN_PX": viewer.COLUMN_PX,
        "WIDTHS": WIDTHS,
        "NARROWEST": time_axis.NARROWEST,
        "STACKINGS": STACKINGS,
        "STEADINESS_GRADES": STEADINESS_GRADES,
        "GROUPS_PER_CHUNK": timeline.GROUPS_PER_CHUNK,
        "MOST_SINGLES": timeline.MOST_SINGLES,
        "SINGLES_UP_TO": {
            "chunks": timeline.SINGLES_CHUNKS,
            "blocks": timeline.SINGLES_BLOCKS,
            "thinnest": timeline.SINGLES_THINNEST,
            "busyShare": timeline.SINGLES_BUSY_SHARE,
        },
        "STATE": {name: number for number, name in enumerate(lifetimes.STATES)},
        "MOST_SHAPES": segment_shapes.MOST_SHAPES,
        "WIDEST_COUNTED": segment_shapes.WIDEST_COUNTED,
        "SIZE_STEP": segment_shapes.SIZE_STEP,
        "LARGEST_HOLES": segment_shapes.LARGEST_HOLES,
        "MOST_NAMED": segment_shapes.MOST_NAMED,
        "MOST_KEEPERS": segment_shapes.MOST_KEEPERS,
        "LARGE_PAGE": segment_shapes.LARGE_PAGE,
        "SMALL_SEGMENT": segment_shapes.SMALL_SEGMENT,
        "PICTURE_PANE": segments.PICTURE_PANE,
        "PICTURE_SHAPE": segments.PICTURE_SHAPE,
        "PICTURE_CHUNKS": addresses.MOST_CHUNKS,
        "PIXEL": {"free": addresses.FREE, "pending": addresses.PENDING, "firstColour": addresses.FIRST_COLOUR},
        "LAYERS_PANE": owners.LAYERS_PANE,
        "MOST_FORMS": code.MOST_FORMS,
        "MOST_PATHS": owners.MOST_PATHS,
        "WHAT_IF_OFF": what_if.OFF,
    }


def _chosen_devices(opening: Scene) -> list[Subject]:
    """The devices that the page holds, the most informative first."""
    run = opening.run
    blamed = {rank for finding in opening.findings for rank in ranks_in(run, finding)[:4]}

    def interest(subject: Subject) -> tuple[bool, bool, int]:
        trace, device = subject
        peak = 0 if device is None else trace.totals(device).peak_allocated
        return subject == (opening.trace, opening.device), trace.rank in blamed, peak

    every: list[Subject] = [(trace, device) for trace in run.traces for device in trace.devices]
    every += [(trace, None) for trace in run.traces if not trace.devices]
    return sorted(every, key=interest, reverse=True)[:MOST_DEVICES]


def _drawn(screen: Screen) -> Scene:
    screen.draw(everything=True)
    assert screen.scene
    return screen.scene


def _device_entries(screen: Screen, chosen: list[Subject]) -> list[tuple[Scene, dict[str, Any]]]:
    """Draw each device. Returns its scene, and what Python has worked out for it."""
    found: list[tuple[Scene, dict[str, Any]]] = []
    pinned, predicted = dict[Trace, object](), 0
    for trace, device in chosen:
        screen.focus.set(rank=trace.rank, device=device)
        scene = _drawn(screen)
        predicted += scene.totals.events if scene.totals else 0
        if trace not in pinned:
            pinned[trace] = page_panels.pinned_moments(scene)
        entry = {
            "rank": trace.rank,
            "device": device,
            "order": [screen.viewer.run.traces.index(trace), 0 if device is None else trace.devices.index(device)],
            "labels": {"rank": process_label(trace), "device": "" if device is None else device_label(trace, device)},
            "isUsual": device == viewer.usual_device(trace),
            "usualTab": screen.tab_names.index(useful_tab(scene)),
            "patch": page_panels.patch(screen),
            "pinned": pinned[trace],
            "code": page_panels.listing(scene),
            **page_panels.predictions(scene, wanted=not found or predicted <= MOST_PREDICTED_EVENTS),
        }
        found.append((scene, entry))
    page_panels.drop_shared_changes([entry["patch"] for _, entry in found])
    return found


def _content(run: Run) -> tuple[dict[str, Any], list[Scene]]:
    """All of the page's data but the devices' blocks, and the scene of each device. The page opens on the first."""
    screen = Screen(run)
    screen.focus.set(exporting=True, width=max(WIDTHS))
    opening = _drawn(screen)
    screen.focus.set(tabs=(useful_tab(opening),))
    (document := Document()).add_root(screen.root)
    scenes, entries = zip(*_device_entries(screen, _chosen_devices(opening)), strict=True)
    content = {
        "document": document.to_json(deferred=False),
        "views": screen.tab_names,
        "devices": entries,
        "leftOutDevices": sum(len(trace.devices) or 1 for trace in run.traces) - len(entries),
        "findings": page_panels.finding_places(screen, opening.findings),
    }
    return content, list(scenes)


def _data_blob(content: dict[str, Any], scenes: list[Scene], most_blocks: int) -> str:
    """The devices share `most_blocks` in proportion to their events."""
    events = [scene.totals.events + 1 if scene.totals else 1 for scene in scenes]
    devices = [
        entry | device_data(scene, most_blocks * count // sum(events) + 1)
        for entry, scene, count in zip(content["devices"], scenes, events, strict=True)
    ]
    text = json.dumps(content | {"devices": devices}, separators=(",", ":"), default=np.ndarray.tolist)
    return _blob("data", gzip.compress(text.encode(), 6))


def write(run: Run, path: Path) -> None:
    """If it fits, the page holds the recording too, so that gpuviz can open the page again."""
    rewriting.write(run, recording := path.with_suffix(".embedded"))
    blobs, most_blocks = _blob("library", bokeh_js()), MOST_BLOCKS
    content, scenes = _content(run)
    while len(data := _data_blob(content, scenes, most_blocks)) + len(blobs) > LARGEST and most_blocks > 10_000:
        most_blocks = int(most_blocks * 0.9 * (LARGEST - len(blobs)) / len(data))
    blobs += data
    if len(blobs) + recording.stat().st_size * 4 / 3 < LARGEST:
        blobs += _blob("recording", recording.read_bytes())
    recording.unlink()
    script = "".join(f"const {name} = {json.dumps(value)}\n" for name, value in _constants().items())
    script += style.scripts("format.js", "folds.js", "tables.js", "frames.js", *(f"page/{name}.js" for name in SCRIPTS))
    script += style.asset("window_height.js")
    title = html.escape(printable(f"gpuviz: {run.path.name}"))
    path.write_text(
        _PAGE.format(title=title, css=style.asset("page.css"), blobs=blobs, script=script), encoding="utf-8"
    )
