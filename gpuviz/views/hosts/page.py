"""Writes the screen as one HTML page, in which the scripts of widgets/page supply the frames in Python's place."""

from __future__ import annotations

import base64
import gzip
import html
import json
from pathlib import Path
from typing import Any

from bokeh import models
from bokeh.core.serialization import Serializer
from bokeh.document import Document

from gpuviz.analysis.finding import Finding
from gpuviz.analysis.ranks.calls.clocks import run_start
from gpuviz.formats.write import rewriting
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.terminal import printable
from gpuviz.views import palette
from gpuviz.views.drawing import style
from gpuviz.views.drawing.bokeh_internals import bokeh_js
from gpuviz.views.panels.header import device_label, process_label
from gpuviz.views.panels.memory import pinned, segments
from gpuviz.views.screen import Screen
from gpuviz.views.state.calls_in_view import call_of, span_around
from gpuviz.views.state.viewer import COLUMN_PX

from .page_data import Packer, device_data, pinned_data

LARGEST = 9_500_000  # In bytes.
MOST_DEVICES, MOST_BLOCKS = 16, 400_000
SCRIPTS = ("history", "details", "timeline", "segments", "owners", "pinned", "collectives", "steps", "main")
_SUPPLIED_BY_THE_PAGE = {"timeline-frame", "segments-frame", "owners-frame", "pinned-frame", "addresses", "extent"}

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


def _chosen_devices(run: Run, blamed: set[int]) -> list[tuple[Trace, int | None]]:
    def interest(pair: tuple[Trace, int | None]) -> tuple[bool, int]:
        return pair[0].rank in blamed, 0 if pair[1] is None else pair[0].totals(pair[1]).peak_allocated

    every = [(trace, device) for trace in run.traces for device in trace.devices or [None]]  # type: ignore[list-item]
    kept = sorted(every, key=interest, reverse=True)[:MOST_DEVICES]
    return [pair for pair in every if pair in kept]


def _state(screen: Screen) -> list[dict[str, Any]]:
    """What Python drew for the current device, as a Bokeh patch. The page applies it when that device is chosen."""
    changes = []
    for model in screen.root.references():
        names = ["visible"] if isinstance(model, models.UIElement) else []
        if isinstance(model, models.ColumnDataSource) and model.name not in _SUPPLIED_BY_THE_PAGE:
            names = ["data"]
        elif isinstance(model, models.Range1d) and model.syncable:
            names = ["start", "end"]
        for name in names:
            new = Serializer(deferred=False).encode(getattr(model, name))
            changes.append({"kind": "ModelChanged", "model": model.ref, "attr": name, "new": new})
    return changes


def _place_of(run: Run, finding: Finding) -> dict[str, Any]:
    """Where a finding's Show button leads."""
    zero, call = run_start(run), call_of(run, finding)
    span = call and span_around(run, call, finding)
    return {
        "ranks": [finding.details["rank"]] if "rank" in finding.details else finding.ranks,
        "device": finding.device,
        "time": finding.time - zero,
        "view": finding.view,
        "call": call and call._asdict(),
        "span": span and [time - zero for time in span],
    }


def _payload(run: Run, most_blocks: int) -> bytes:
    screen, pack, devices, states = Screen(run), Packer(), [], []
    pinned_of: dict[Trace, object] = {}
    screen.focus.set(exporting=True, width=1600)
    screen.draw(everything=True)
    screen.focus.set(tabs=(screen.tab_names[screen.root.select_one({"name": "tabs"}).active or 0],))
    (document := Document()).add_root(screen.root)
    findings = screen.scene.findings if screen.scene else []
    chosen = _chosen_devices(run, {rank for finding in findings for rank in finding.ranks[:4]})
    usual = screen.scene and (screen.scene.trace, screen.scene.device)
    events = sum(trace.totals(device).events + 1 for trace, device in chosen if device is not None)
    for trace, device in chosen:
        screen.focus.set(rank=trace.rank, device=device)
        screen.draw(everything=True)
        assert screen.scene
        share = 0 if device is None else most_blocks * (trace.totals(device).events + 1) // events
        label = "" if device is None else device_label(trace, device)
        entry = {"rank": trace.rank, "device": device, "labels": [process_label(trace), label]}
        if trace not in pinned_of:
            pinned_of[trace] = pinned_data(screen.scene, most_blocks // 8 // len(chosen) + 1, pack)
        devices.append(entry | device_data(screen.scene, share + 1, pack) | {"pinned": pinned_of[trace]})
        states.append(_state(screen))
    varying = {i for state in states for i, change in enumerate(state) if change != states[0][i]}
    content = {
        "document": document.to_json(deferred=False),
        "devices": [
            entry | {"patch": [state[i] for i in sorted(varying)]} for entry, state in zip(devices, states, strict=True)
        ],
        "opensOn": chosen.index(usual) if usual in chosen else 0,
        "leftOutDevices": sum(len(trace.devices) or 1 for trace in run.traces) - len(chosen),
        "findings": [_place_of(run, finding) for finding in findings],
        "tabs": screen.tab_names,
        "bands": palette.BANDS,
        "columnPixels": COLUMN_PX,
        "pictureShape": segments.PICTURE_SHAPE,
        "pinnedColumns": pinned.COLUMNS,
        "mostPinnedSites": pinned.MOST_SITES,
    }
    head = json.dumps(content, separators=(",", ":")).encode()
    return gzip.compress(len(head).to_bytes(4, "little") + head + pack.data, 6)


def write(run: Run, path: Path) -> None:
    """If it fits, the page holds the recording too, so that gpuviz can open the page again."""
    rewriting.write(run, recording := path.with_suffix(".embedded"))
    blobs, most_blocks = _blob("library", bokeh_js()), MOST_BLOCKS
    while len(data := _blob("data", _payload(run, most_blocks))) + len(blobs) > LARGEST and most_blocks > 10_000:
        most_blocks = int(most_blocks * 0.9 * (LARGEST - len(blobs)) / len(data))
    blobs += data
    if len(blobs) + recording.stat().st_size * 4 / 3 < LARGEST:
        blobs += _blob("recording", recording.read_bytes())
    recording.unlink()
    script = style.scripts("format.js", "folds.js", "frames.js", *(f"page/{name}.js" for name in SCRIPTS))
    title = html.escape(printable(f"gpuviz: {run.path.name}"))
    path.write_text(
        _PAGE.format(title=title, css=style.asset("page.css"), blobs=blobs, script=script), encoding="utf-8"
    )
