"""`gpuviz list`."""

from __future__ import annotations

import json
import time
from pathlib import Path
from typing import Any

from gpuviz.errors import GpuvizError
from gpuviz.paths import recordings_folder
from gpuviz.recording import retention
from gpuviz.session.run import Run
from gpuviz.terminal import table
from gpuviz.units import SECOND, format_duration, format_size

from .arguments import AsJson

_BEATING = 5 * SECOND


def _describe(folder: Path) -> dict[str, Any] | None:
    try:
        run = Run.open(folder)
        incident = retention.incident(run)
        peak = max((trace.totals(device).peak_allocated for trace in run.traces for device in trace.devices), default=0)
    except GpuvizError:
        return None
    if not run.traces:
        return None
    running = any(not trace.finished and time.time_ns() - trace.end < _BEATING for trace in run.traces)
    failed = any(
        info.get("succeeded") is False or "command_error" in info for info in (t.notes.info for t in run.traces)
    )
    ending = "died" if incident == retention.CUT_SHORT else incident or ("failed" if failed else "finished")
    return {
        "path": str(folder),
        "program": Path(run.traces[0].header.get("program") or "").name,
        "start": run.start,
        "end": run.end,
        "processes": len(run.traces),
        "peak_allocated": peak,
        "state": "running" if running and ending == "died" else ending,
    }


def _render(found: list[dict[str, Any]]) -> str:
    if not found:
        return f"There is no recording in {recordings_folder()}. One with no path is kept only if it shows a problem."
    rows = [
        (
            time.strftime("%Y-%m-%d %H:%M", time.localtime(each["start"] / SECOND)),
            format_duration(each["end"] - each["start"]),
            format_size(each["peak_allocated"]),
            *(each[key] for key in ("state", "program", "path")),
        )
        for each in found
    ]
    return "\n".join(table([("began", "lasted", "peak", "state", "program", "path"), *rows], "<>><<<"))


def list_recordings(as_json: AsJson = False) -> None:
    """List the recordings that were given no path and were kept, newest first."""
    found = list(filter(None, map(_describe, retention.folders())))
    print(json.dumps(found, indent=2) if as_json else _render(found))
