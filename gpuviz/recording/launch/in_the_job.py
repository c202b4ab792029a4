"""The recording of a job that `gpuviz run` started. boot/watcher.py loads this when the job imports torch, or exits."""

from __future__ import annotations

import atexit
import json
import os
import time
from pathlib import Path
from typing import Any

from gpuviz.capture import clock, controller, outcome, ranges
from gpuviz.diagnostics import boundary
from gpuviz.environment import RUN_VARIABLE
from gpuviz.errors import GpuvizError
from gpuviz.paths import SUFFIX
from gpuviz.recording import lifecycle
from gpuviz.recording.job_log.exit_summary import print_summary
from gpuviz.recording.recorder import Recording
from gpuviz.session.file import records
from gpuviz.session.run import Run
from gpuviz.session.tables.rows import Loss
from gpuviz.session.trace import Trace
from gpuviz.terminal import say

_begun = False
_to_summarise: Recording | None = None
_WAIT_FOR_RANKS_S = 0.5


def handover(recording: Recording, *, quiet: bool) -> str:
    """The value of RUN_VARIABLE. It outlives an exec, so a job that replaces itself is recorded too."""
    return f"{os.getpid()}:{json.dumps([recording.settings, quiet])}"


def _handed_over() -> tuple[dict[str, Any], bool]:
    return json.loads(os.environ[RUN_VARIABLE].partition(":")[2])


def _set_aside(recording: Recording) -> None:
    """If the job recorded something before it replaced itself with exec, end that file and give it another name."""
    try:
        earlier = Trace(recording.file)
    except GpuvizError:
        return
    if not (earlier.devices or earlier.collectives.count):
        return
    records.append(recording.file, records.STOP, records.pack({"time": clock.now(), "failure": None}))
    name = f"{recording.file.stem}.before-exec-{earlier.end // 10**6}{SUFFIX}"
    recording.file.rename(recording.file.with_name(name))
    recording.keep()
    say(f"the job replaced itself with exec, and is still recorded; what came before is in {name}")
    if recording.file == recording.path:  # In a folder, a reader finds both files.
        ranges.post(Loss(earlier.start, earlier.end, f"what happened before the job called exec is in {name}"))
    recording.header = {**earlier.header, "time": clock.now()}


def _resumed() -> Recording:
    global _begun
    _begun = True
    settings = _handed_over()[0]
    recording = Recording.resumed(Path(settings.pop("file")), **settings)
    _set_aside(recording)
    return recording


def _with_the_other_ranks(recording: Recording) -> Run:
    run, deadline = Run.open(recording.path, follow=True, own_file=recording.file), time.monotonic() + _WAIT_FOR_RANKS_S
    while run.live and time.monotonic() < deadline:
        time.sleep(0.05)
        run.refresh()
    return run


def _summarise(recording: Recording) -> None:
    """Under a launcher, only rank 0 prints the summary."""
    if recording.header and not recording.header["rank"]:
        kept_at = None if recording.is_unnamed else recording.url or recording.path
        print_summary(lambda: _with_the_other_ranks(recording), kept_at)


def begin() -> None:
    global _to_summarise
    # The watcher calls `finish` later than these would run, after the job's own exit handlers.
    atexit.unregister(controller.finish_everything)
    atexit.unregister(lifecycle.finish)
    with boundary("the job is not recorded"):
        job = lifecycle.OwnJob(_resumed())
        _to_summarise = None if _handed_over()[1] else job.recording


def finish(ending: SystemExit | None) -> None:
    """`ending` is the job's call of sys.exit(), if it is known to have made one."""
    with boundary("the recording could not be finished"):
        if ending and ending.code:
            outcome.exit_status = ending
            controller.report_failure(ending.__context__)
        if not _begun:  # The job never imported torch. No thread can be started now, and none is needed.
            recording = _resumed()
            recording.open()
            recording.notes(ranges.take())
            recording.ending = outcome.process_ending()
            recording.finish()
        if _to_summarise:
            controller.finish_everything()
            _summarise(_to_summarise)
        lifecycle.finish()
