"""Tells whether a recorded job is running, and if it is not, how it ended."""

from __future__ import annotations

import socket
import time
from enum import StrEnum
from pathlib import Path
from typing import NamedTuple

from gpuviz.units import SECOND

from .copies import COPIED_AFTER_A_KILL, COPIED_WHILE_RUNNING, upload_lag
from .run import Run
from .trace import Trace

# A heartbeat comes every second. A container's pid may be invisible, so its heartbeats must have stopped too.
KILLED_AFTER, DISCONNECTED_AFTER = 2.5 * SECOND, 10 * SECOND
# A remote process that has not imported torch yet writes no heartbeat. After this long it is no longer taken to be
# starting.
LONGEST_START = 600 * SECOND


class State(StrEnum):
    """A job is in the first of these states that any of its processes is in."""

    RUNNING = "running"
    FAILED = "failed"
    KILLED = "killed"
    STARTING = "starting"  # `gpuviz run` has started the process, which has not imported torch yet.
    DISCONNECTED = "disconnected"  # Nothing has been written for a while, and the reason is unknown.
    UNFINISHED = "unfinished"  # The job went on, but the rest of it is not in this recording.
    FINISHED = "finished"
    IMPORTED = "imported"  # Another tool's file does not say how the job ended.

    @property
    def is_alive(self) -> bool:
        return self in (State.STARTING, State.RUNNING)

    @property
    def may_go_on(self) -> bool:
        return self.is_alive or self is State.DISCONNECTED


class Status(NamedTuple):
    state: State
    error: str | None = None  # The exception that a failed job ended with.


def is_running(pid: int) -> bool:
    """False only if /proc shows that the process has ended."""
    try:
        return Path(f"/proc/{pid}/stat").read_bytes().rpartition(b")")[2].split()[:1] != [b"Z"]
    except OSError:
        return not Path("/proc/self").is_dir()


def _local_pid(trace: Trace) -> int | None:
    pid = trace.header.get("pid")
    return pid if trace.header.get("host") == socket.gethostname() and isinstance(pid, int) else None


def is_gone(trace: Trace) -> bool:
    """Whether the process is known to have ended. That cannot be known of another machine's process."""
    if trace.notes.info.get(COPIED_AFTER_A_KILL):
        return True
    if (lag := upload_lag(trace)) and time.time_ns() - trace.end < lag:  # Its normal end may be on the way.
        return False
    return (pid := _local_pid(trace)) is not None and not is_running(pid)


def is_starting(trace: Trace, now: int) -> bool:
    """`gpuviz run` writes the header at once, but heartbeats begin only when the job has imported torch."""
    if not trace.has_heartbeats or trace.finished or trace.end > trace.start:
        return False
    if trace.notes.info.get(COPIED_WHILE_RUNNING):
        return now - trace.start < LONGEST_START
    return not is_gone(trace) and (_local_pid(trace) is not None or now - trace.start < LONGEST_START)


def process_status(trace: Trace, *, followed: bool) -> Status:
    info = trace.notes.info
    if not trace.has_heartbeats:
        return Status(State.IMPORTED)
    if trace.failure or info.get(COPIED_WHILE_RUNNING):
        return Status(State.UNFINISHED)
    if trace.finished and info.get("succeeded") is False:
        return Status(State.FAILED, str(error) if (error := info.get("error")) else None)
    if trace.finished:
        return Status(State.FINISHED)
    if info.get(COPIED_AFTER_A_KILL):
        return Status(State.KILLED)
    silence = time.time_ns() - trace.heard_at
    if not followed and trace.has_unread_bytes:
        return Status(State.UNFINISHED)
    if is_starting(trace, time.time_ns()):
        return Status(State.STARTING if followed else State.UNFINISHED)
    if silence > KILLED_AFTER and is_gone(trace):
        return Status(State.KILLED)
    if silence > DISCONNECTED_AFTER + upload_lag(trace):
        return Status(State.DISCONNECTED)
    return Status(State.RUNNING if followed else State.UNFINISHED)


def process_statuses(run: Run) -> list[Status]:
    """The status of each of `run.traces`."""
    return [process_status(trace, followed=run.follow) for trace in run.traces]


def job_status(run: Run, statuses: list[Status]) -> Status:
    """A helper process with no rank does not count, since a job that ends well often kills its helpers."""
    pairs = zip(run.traces, statuses, strict=True)
    main = [status for trace, status in pairs if trace.own_rank is not None or not trace.header.get("descendant")]
    if error := next(filter(None, (trace.notes.info.get("command_error") for trace in run.traces)), None):
        main.append(Status(State.FAILED, str(error)))
    running = [status for status in statuses if status.state is State.RUNNING]
    return min(running or main or statuses, key=lambda status: list(State).index(status.state))
