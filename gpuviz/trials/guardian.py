"""A process that starts a trial's command, and cleans up after the trial however the process that wanted it ends.

It is run as a script, in a session of its own, and imports nothing of gpuviz's. scratch.py is its other side.
A byte on its input ends the trial, and is answered once the trial's processes and files are gone. The end of its
input, or a signal, does the same and also removes the scratch folder.
"""

from __future__ import annotations

import contextlib
import ctypes
import fcntl
import json
import os
import select
import shutil
import signal
import subprocess
import sys
import time
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import psutil

LOCK = "guardian"  # The guardian locks this file for as long as it lives. The job's Pythons end once it is free.
_ENDING_SIGNALS = {signal.SIGHUP, signal.SIGINT, signal.SIGTERM}
_PR_SET_CHILD_SUBREAPER = 36
_LONGEST_KILL_S = 60  # A process that waits for a dead disk cannot be killed.


def _is_running(process: psutil.Process) -> bool:
    with contextlib.suppress(psutil.NoSuchProcess):
        # A process whose main thread has ended reads as a zombie while its other threads still hold the GPU.
        return process.is_running() and (process.status() != psutil.STATUS_ZOMBIE or process.num_threads() > 1)
    return False


def kill(processes: Sequence[psutil.Process]) -> None:
    """Kill them and wait until they are gone. A gentler signal would start a job's handlers, which save."""
    # All are stopped first, or a launcher would restart the worker that died before it.
    for number in (signal.SIGSTOP, signal.SIGKILL):
        for process in processes:
            with contextlib.suppress(psutil.Error):
                process.send_signal(number)
    deadline = time.monotonic() + _LONGEST_KILL_S
    while any(map(_is_running, processes)) and time.monotonic() < deadline:
        time.sleep(0.01)


def _kill_descendants() -> None:
    """A process may fork just before it is killed. Its child then becomes ours, and is found in the next round."""
    killed: set[psutil.Process] = set()
    while new := [each for each in psutil.Process().children(recursive=True) if each not in killed]:
        kill(new)
        killed.update(new)
    with contextlib.suppress(ChildProcessError):
        while os.waitpid(-1, os.WNOHANG)[0]:
            continue


def remove_made_files(scratch: Path, caches: Sequence[str]) -> None:
    """Remove the listed paths and no others, so a folder stays if another program has put something in it."""
    made = {entry.readlink(): entry for entry in scratch.glob("files/made/*")}
    for path in sorted(made, reverse=True):
        if not any(map(path.is_relative_to, caches)):
            with contextlib.suppress(OSError):
                path.rmdir() if path.is_dir() and not path.is_symlink() else path.unlink()
        made[path].unlink()
    shutil.rmtree(scratch / "files", ignore_errors=True)


def _run_until_told(scratch: Path, command: list[str], environment: dict[str, str]) -> None:
    with (scratch / "output").open("ab") as output:
        # A shell starts it, so that a script with no `#!` line runs, and a missing program is named in the output.
        shell = ["/bin/sh", "-c", 'exec "$@"', "sh"]
        options: dict[str, Any] = {"stdin": subprocess.DEVNULL, "stdout": output, "stderr": output}
        job = subprocess.Popen([*shell, *command], env=environment, process_group=0, **options)
    while job.poll() is None:
        if select.select([sys.stdin], [], [], 0.05)[0]:
            return
    (scratch / "status").symlink_to(str(job.returncode))  # Unlike a file, a link is never seen half written.


def _next_byte() -> bytes:
    """The next byte of input. It is empty once the process that started the guardian has gone."""
    return os.read(sys.stdin.fileno(), 1)


def _guard(scratch: Path) -> None:
    trial = json.loads((scratch / "trial.json").read_text())
    try:
        if trial["command"]:
            _run_until_told(scratch, trial["command"], trial["environment"])
        _next_byte()
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
        _kill_descendants()
        remove_made_files(scratch, trial["caches"])
    signal.pthread_sigmask(signal.SIG_UNBLOCK, _ENDING_SIGNALS)
    with contextlib.suppress(BrokenPipeError):
        os.write(sys.stdout.fileno(), b"\n")
    _next_byte()


def main(scratch: Path) -> None:
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    for number in _ENDING_SIGNALS:
        signal.signal(number, lambda *_: sys.exit())
    # torchrun's workers and daemons leave their session, but an orphan is still handed to a subreaper.
    ctypes.CDLL(None).prctl(_PR_SET_CHILD_SUBREAPER, ctypes.c_ulong(1))
    with contextlib.suppress(OSError):  # Some cluster file systems have no locks.
        fcntl.flock(os.open(scratch / LOCK, os.O_RDWR | os.O_CREAT, 0o600), fcntl.LOCK_EX)
    try:
        _guard(scratch)
    finally:
        signal.pthread_sigmask(signal.SIG_BLOCK, _ENDING_SIGNALS)
        shutil.rmtree(scratch, ignore_errors=True)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
