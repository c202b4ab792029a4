"""Explains a job or a worker that ran out of host memory, or of /dev/shm."""

from __future__ import annotations

import contextlib
import signal
import socket
import time
from pathlib import Path
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.cgroups import kills_in
from gpuviz.session.status import State, is_gone, process_status
from gpuviz.session.tables.host_rows import HostError, HostFailure, HostSample
from gpuviz.session.tables.series import UNKNOWN
from gpuviz.session.trace import Trace
from gpuviz.units import MIB, SECOND, counted, format_size, format_sizes

_NEAR = 0.1  # The share of a limit that is free.
_FULL = 0.02  # The same, for a /dev/shm that is full although no error says so.
_UNSEEN = SECOND  # The last moments before a kill are not in the file, so growth is carried on for this long.
_LEADING_UP = 10 * SECOND  # An error can come this long after its cause. A DataLoader checks its workers every 5 s.
_COUNT_HOLDS_FOR = 600 * SECOND  # After this, a higher count of kills may well be another job's.
_LARGE_PART = 0.3


class Shortage(NamedTuple):
    cause: str  # "job_killed", "worker_killed", "shared_full" or "allocation".
    time: int
    sample: HostSample  # The one that came nearest to the limit, just before.
    kills: int | None = None  # How far the kernel's count rose.
    pid: int | None = None
    is_over: bool = False


def _leading_up_to(trace: Trace, moment: int) -> list[HostSample]:
    host = trace.notes.host
    return host.typed(host.between(moment - _LEADING_UP, moment + SECOND)) or host.typed(host.rows[:1])


def _tightest(samples: list[HostSample]) -> HostSample:
    return min(samples, key=lambda sample: sample.free)


def _fullest(samples: list[HostSample]) -> HostSample:
    return max(samples, key=lambda sample: sample.shared or 0)


def _is_shared_within(share: float, sample: HostSample) -> bool:
    return bool(sample.shared_limit and (sample.shared or 0) >= (1 - share) * sample.shared_limit)


def _was_heading_for_the_limit(samples: list[HostSample], end: int) -> bool:
    last = samples[-1]
    first = next((each for each in reversed(samples) if last.time - each.time >= _UNSEEN / 2), samples[0])
    is_changing = end - last.time < 2 * _UNSEEN
    grown = is_changing * ((last.total or last.resident) - (first.total or first.resident))
    return last.free - max(grown, 0) * _UNSEEN / max(last.time - first.time, _UNSEEN / 2) <= _NEAR * last.limit


def _rise(samples: list[HostSample], later: int | None) -> int | None:
    return None if later is None or samples[0].kills is None else later - samples[0].kills


def _at_an_error(trace: Trace, error: HostError) -> Shortage | None:
    samples = _leading_up_to(trace, error.time)
    kills, tightest = _rise(samples, samples[-1].kills), _tightest(samples)
    if error.failure in (HostFailure.SHARED_FULL, HostFailure.BUS_ERROR):
        # The batch that did not fit is gone by the next sample. Other causes of a bus error leave /dev/shm spacious.
        fullest = _fullest(samples)
        is_small = (fullest.shared_limit or fullest.limit) < fullest.resident
        is_full = error.failure == HostFailure.SHARED_FULL or is_small or _is_shared_within(1 - _LARGE_PART, fullest)
        return Shortage("shared_full", error.time, fullest, pid=error.pid) if is_full else None
    if error.failure == HostFailure.ALLOCATION:
        return Shortage("allocation", error.time, samples[-1])
    if kills or (kills is None and tightest.free <= _NEAR * tightest.limit):
        return Shortage("worker_killed", error.time, tightest, kills, error.pid)
    return None


def _count_now(trace: Trace) -> int | None:
    """The cgroup's count, if the job has just died on this machine, among the same pids as ours."""
    counter, namespace, *_ = trace.notes.info.get("kill_counter") or ("", 0)
    with contextlib.suppress(OSError):
        is_here = (
            trace.header.get("host") == socket.gethostname() and Path("/proc/self/ns/pid").stat().st_ino == namespace
        )
        if is_here and time.time_ns() - trace.end < _COUNT_HOLDS_FOR:
            return kills_in(str(counter))
    return None


def _at_a_kill(trace: Trace) -> Shortage | None:
    """A process that the kernel kills writes no end to its recording."""
    if trace.finished or not trace.has_heartbeats:
        return None
    samples, noted = _leading_up_to(trace, trace.end), trace.notes.info.get("ended_by")
    ended_by, count, *_ = noted or (None, None)
    if not noted:
        count = _count_now(trace) if is_gone(trace) else None
        if count is None and process_status(trace, followed=True).state not in (State.KILLED, State.DISCONNECTED):
            return None
    last, kills = samples[-1], _rise(samples[-2:], count)
    if ended_by in (None, signal.SIGKILL) and kills != 0 and (kills or _was_heading_for_the_limit(samples, trace.end)):
        return Shortage("job_killed", last.time, _tightest(samples[-2:]), kills, trace.header.get("pid"))
    if ended_by in (None, signal.SIGBUS) and _is_shared_within(_FULL, last):
        return Shortage("shared_full", last.time, last)
    return None


def _only_worker(trace: Trace, moment: int) -> int | None:
    """The pid of a DataLoader's worker, if that has been the job's only child since it was last measured."""
    last = trace.notes.children.at(moment)
    if last is None or last.time > moment or last.loader is None or last.processes != 1:
        return None
    return last.largest if (trace.notes.host.between(last.time, moment)["processes"] == 1).all() else None


def _with_no_error(trace: Trace) -> Shortage | None:
    """A pool waits for good when it loses a process, and so does a DataLoader whose worker cannot send a batch.

    A worker that is killed as it hands a batch over leaves only a broken connection.
    """
    host, succeeded = trace.notes.host, bool(trace.notes.info.get("succeeded"))
    rows = host.rows
    lost = (np.diff(rows["kills"]) > 0) & (rows["kills"][:-1] != UNKNOWN) & (rows["processes"][:-1] > 0)
    for index in np.flatnonzero(lost)[::-1][:1].tolist():
        before, after = host.typed(rows[index : index + 2])
        tightest = _tightest(_leading_up_to(trace, after.time))
        # Another job in the cgroup may have been the victim, so our children's memory must have fallen.
        later = _leading_up_to(trace, after.time)[-1]
        if (before.children or 0) - min(after.children or 0, later.children or 0) > _NEAR * before.limit:
            kills, pid = _rise([before], after.kills), _only_worker(trace, before.time)
            return Shortage("worker_killed", after.time, tightest, kills, pid, is_over=succeeded)
    (last,) = host.typed(rows[-1:])
    if not succeeded and _is_shared_within(_FULL, last) and (last.processes or last.mapped):
        return Shortage("shared_full", last.time, last)
    return None


def shortage(trace: Trace) -> Shortage | None:
    """The last time that the job ran out of host memory."""
    if not len(trace.notes.host):
        return None
    errors = trace.notes.host_errors
    at_errors = (_at_an_error(trace, error) for error in reversed(errors.typed(errors.rows)))
    found = _at_a_kill(trace) or next(filter(None, at_errors), None) or _with_no_error(trace)
    later_steps = int((trace.notes.steps.rows["time"] > found.time + SECOND).sum()) if found else 0
    return found._replace(is_over=True) if found and later_steps > 1 else found


def _limit(sample: HostSample) -> str:
    size = format_size(sample.limit)
    return f"the cgroup's limit of {size}" if sample.limit < sample.machine else f"the machine's {size}"


def _what_happened(trace: Trace, found: Shortage) -> str:
    sample, free = found.sample, f"{format_size(found.sample.free)} of {_limit(found.sample)} was free"
    if found.cause == "shared_full":
        return f"/dev/shm is full: its {format_size(sample.shared_limit)} cannot hold the tensors that processes share."
    if found.cause == "allocation":
        return f"An allocation of host memory failed, when {free}."
    victim = "The job" if found.cause == "job_killed" else "A child process"
    if found.cause == "worker_killed" and found.pid:
        rows = trace.notes.children.rows
        # A loader forks its workers in a row, so the victim's group is the last one that begins at or below its pid.
        rows = rows[(rows["loader"] != UNKNOWN) & (rows["time"] <= found.time) & (rows["group"] <= found.pid)]
        victim = f"A worker (pid {found.pid}) of the DataLoader"
        victim += at_place(owners_of(trace)[int(rows["loader"][rows["group"].argmax()])]) if len(rows) else ""
    verdict = "was killed" if found.kills else "was probably killed"
    return f"{victim} {verdict} because host memory ran out. At the last sample before that, {free}."


def _advice(found: Shortage, leak: Finding | None) -> str:
    sample = found.sample
    used, total = sample.limit - sample.free, sample.total or sample.resident
    if leak:
        where = {"workers": "the DataLoader's workers", "child": "a child process"}
        process = where.get(leak.details.get("process", ""), "the main process")
        what = f"{leak.cause} memory" if leak.device is None else f"CPU tensors{at_place(leak.owner)}"
        return f"The cause is a leak of {what} in {process}, {format_size(leak.bytes)} a step."
    if found.cause == "shared_full":
        return (
            "Enlarge /dev/shm (docker run --shm-size, or a memory-backed emptyDir in Kubernetes), "
            "or lower num_workers or prefetch_factor."
        )
    if total - sample.resident > _LARGE_PART * used or found.cause == "worker_killed" and total > _LARGE_PART * used:
        return "Lower num_workers or prefetch_factor, or give the job more memory."
    if total < _LARGE_PART * used and sample.free <= _NEAR * sample.limit:
        return "Other processes or ranks held most of the memory. Run fewer at once, or raise the limit."
    return "Load less at once, such as with torch.load(mmap=True), or give the job more memory."


def _evidence(found: Shortage) -> list[str]:
    sample = found.sample
    resident, heap = format_sizes(sample.resident, sample.anonymous or 0)
    parts = [f"The main process had {resident} resident"]
    if sample.anonymous is not None:  # Mapped files count as resident, and may be charged to another cgroup.
        parts[0] += f", with a heap of {heap}"
    if sample.processes and sample.total is not None:
        children = "1 child process" if sample.processes == 1 else f"{sample.processes:,} child processes"
        parts.append(f"{children} added {format_size(sample.total - sample.resident)}")
    parts += [f"/dev/shm held {format_size(sample.shared)}"] if (sample.shared or 0) >= MIB else []
    notes = [f"{'; '.join(parts)}."]
    if found.kills:
        notes.append(f"The kernel counted {counted(found.kills, 'OOM kill')}.")
    elif found.cause.endswith("killed"):
        notes.append("The count of OOM kills is unknown. Look in `dmesg` or the scheduler's log.")
    return notes


def host_oom(trace: Trace, found: Shortage, leaks: list[Finding]) -> Finding:
    sample, is_shared = found.sample, found.cause == "shared_full"
    limit = (sample.shared_limit or 0) if is_shared else sample.limit
    used = sample.shared if is_shared else sample.limit - sample.free
    causes = (each for each in leaks if not each.is_over and (each.cause == "shared" or not is_shared))
    leak = next((each for each in causes if each.details["held"] > _NEAR * (used or 0)), None)
    message = f"{_what_happened(trace, found)} {_advice(found, leak)}"
    return Finding(
        "host_oom", message, [trace.rank], found.time, found.cause, used,
        leak.owner if leak else None, details=Details(limit=limit, pid=found.pid, oom_kills=found.kills),
        notes=_evidence(found), is_over=found.is_over,
    )  # fmt: skip
