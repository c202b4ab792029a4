"""Tells the reader of a trace what a fallback mode, GPUVIZ_OFF or a snapshot left out of it."""

from __future__ import annotations

from gpuviz.units import format_size

from . import modes
from .trace import Trace


def mode_notice(trace: Trace) -> str | None:
    notices = []
    if fallback := trace.notes.info.get("mode"):
        mode, cause, *_ = map(str, fallback)
        notices.append(modes.explain_mode(mode, cause))
    if trace.left_out:
        notices.append(modes.explain_left_out(trace.left_out))
    return " ".join(notices) or (_explain_snapshot(trace) if trace.mode == "snapshot" else None)


def _explain_snapshot(trace: Trace) -> str | None:
    """A snapshot's history may cover only the end of the run."""
    first_chunks = {device: trace.chunks(device).chunks[0] for device in trace.devices if device >= 0}
    firsts = [chunk.overviews[device] for device, chunk in first_chunks.items() if chunk.overviews]
    if not (held := sum(int(first.levels["allocated"][:1].sum()) for first in firsts)):
        return None
    if not any(first.totals.events > 1 for first in firsts):
        return (
            "This snapshot holds no history, only one moment, so the run's peak is unknown. Call "
            "torch.cuda.memory._record_memory_history() before the job allocates, or record with gpuviz."
        )
    return (
        f"This snapshot is not the whole run: {format_size(held)} was already allocated when its history begins, "
        "because that wrapped or was turned on late. Any earlier peak or error is unknown."
    )
