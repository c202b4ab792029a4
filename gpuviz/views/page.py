"""The host for an exported page: the same screen, with the scripts in widgets/page standing in for the kernel."""

from __future__ import annotations

import base64
import gzip
import json
from pathlib import Path
from typing import Any

from bokeh import models
from bokeh.core.serialization import Serializer
from bokeh.document import Document

from ..analysis.ranks.clocks import offsets
from ..session.run import Run
from ..session.trace import Trace
from . import flame, lanes, markup, palette, segment_map, segments, style
from .header import device_label, process_label
from .link import bokeh_js
from .page_data import Packer, history
from .screen import Screen

LARGEST = 9_500_000  # bytes
MOST_DEVICES, MOST_BLOCKS = 16, 400_000
SCRIPTS = ("history", "markup", "timeline", "segments", "owners", "collectives", "main")
_DRAWN_BY_THE_PAGE = {"timeline-columns", "timeline-singles", "segment-blocks", "addresses", "owners", "flame"}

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
    """What the kernel drew for one device, as a patch. The page redraws the rest itself."""
    changes = []
    for model in screen.root.references():
        names = ["visible"] * isinstance(model, models.UIElement) + ["text"] * isinstance(model, models.Div)
        names += ["data"] * (isinstance(model, models.ColumnDataSource) and model.name not in _DRAWN_BY_THE_PAGE)
        names += ["start", "end"] * (isinstance(model, models.Range1d) and model.syncable)
        for name in names:
            new = Serializer(deferred=False).encode(getattr(model, name))
            changes.append({"kind": "ModelChanged", "model": model.ref, "attr": name, "new": new})
    return changes


def _payload(run: Run, most_blocks: int) -> bytes:
    screen, pack, devices, states = Screen(run), Packer(), [], []
    screen.focus.set(exporting=True, width=1600)
    screen.draw(everything=True)
    (document := Document()).add_root(screen.root)
    findings = screen.scene.findings if screen.scene else []
    chosen = _chosen_devices(run, {rank for finding in findings for rank in finding.ranks[:4]})
    events = sum(trace.totals(device).events + 1 for trace, device in chosen if device is not None)
    for trace, device in chosen:
        screen.focus.set(rank=trace.rank, device=device)
        screen.draw(everything=True)
        assert screen.scene
        share = 0 if device is None else most_blocks * (trace.totals(device).events + 1) // events
        label = "" if device is None else device_label(trace, device)
        entry = {"rank": trace.rank, "device": device, "labels": [process_label(trace), label]}
        devices.append(entry | {"history": device is not None and history(screen.scene, share + 1, pack)})
        states.append(_state(screen))
    varying = {i for state in states for i, change in enumerate(state) if change != states[0][i]}
    zero = min(trace.start - offsets(run)[trace.rank] for trace in run.traces)
    content = {
        "document": document.to_json(deferred=False),
        "devices": [
            entry | {"patch": [state[i] for i in sorted(varying)]} for entry, state in zip(devices, states, strict=True)
        ],
        "leftOutDevices": sum(len(trace.devices) or 1 for trace in run.traces) - len(chosen),
        "findings": [
            {
                "ranks": [f.details["rank"]] if "rank" in f.details else f.ranks,
                "device": f.device,
                "time": f.time - zero,
                "view": f.view,
                "group": f.details.get("group"),
                "sequence": f.details.get("sequence"),
            }
            for f in findings
        ],
        "tabs": screen.tab_names,
        "look": {
            name: getattr(palette, name) for name in ("OWNERS", "TINTS", "INK", "ALARM", "CURSOR", "FREE", "PENDING")
        }
        | {
            "mapHeight": segment_map.HEIGHT,
            "picture": segments.PICTURE_SHAPE,
            "flameRows": flame.ROWS,
            "laneStates": lanes.COLOURS,
        },
    }
    head = json.dumps(content, separators=(",", ":")).encode()
    return gzip.compress(len(head).to_bytes(4, "little") + head + pack.data, 6)


def page(run: Run, recording: Path) -> str:
    """Where it fits, the page holds the `recording` too, so that gpuviz can open it again."""
    blobs, most_blocks = _blob("library", bokeh_js()), MOST_BLOCKS
    while len(data := _blob("data", _payload(run, most_blocks))) + len(blobs) > LARGEST and most_blocks > 10_000:
        most_blocks = int(most_blocks * 0.9 * (LARGEST - len(blobs)) / len(data))
    blobs += data
    if len(blobs) + recording.stat().st_size * 4 / 3 < LARGEST:
        blobs += _blob("recording", recording.read_bytes())
    script = "\n".join(style.asset(name) for name in ("format.js", *(f"page/{name}.js" for name in SCRIPTS)))
    return _PAGE.format(
        title=markup.text(f"gpuviz: {run.path.name}"), css=style.asset("page.css"), blobs=blobs, script=script
    )
