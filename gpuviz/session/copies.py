"""What is known of a file that is only a copy of a recording: an export, or an upload to an object store."""

from __future__ import annotations

from .trace import Trace

COPIED_WHILE_RUNNING, COPIED_AFTER_A_KILL = "copied_while_running", "copied_after_a_kill"  # Names in `info`.


def upload_lag(trace: Trace) -> int:
    """How far this file may be behind its process, because it comes from an object store. It is 0 for other files."""
    lag = trace.header.get("upload_lag")
    if not isinstance(lag, int) or trace.finished or trace.notes.info.get(COPIED_AFTER_A_KILL):
        return 0
    is_the_spool = trace.header.get("temporary") == f"{trace.path.parent.name}/{trace.path.name}"
    return 0 if is_the_spool else lag
