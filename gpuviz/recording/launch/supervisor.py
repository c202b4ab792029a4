"""Runs a command as a child, so that it cannot be told from running the command alone.

The child stays in our process group. So it keeps the terminal, and gets Ctrl-C and a scheduler's signals itself.
"""

from __future__ import annotations

import contextlib
import ctypes
import os
import resource
import shutil
import signal
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple, NoReturn

_PASSED_ON = {signal.SIGHUP, signal.SIGINT, signal.SIGQUIT, signal.SIGTERM, signal.SIGUSR1, signal.SIGUSR2}
_PR_SET_PDEATHSIG = 1
_SOON_S = 0.1


class Ending(NamedTuple):
    pid: int
    status: int  # The command's exit status, or minus the signal that killed it.


def as_a_shell_runs(command: list[str]) -> list[str]:
    """The kernel cannot execute a text file with no #! line, so a shell runs it as a shell script."""
    with contextlib.suppress(OSError):
        if file := shutil.which(command[0]):
            with Path(file).open("rb") as stream:
                first = stream.readline(256)
            if not first.startswith((b"#!", b"\x7fELF")) and b"\0" not in first:
                return [shutil.which("bash") or "/bin/sh", file, *command[1:]]
    return command


def _without_core_dumps() -> None:
    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))


def _start_witness() -> subprocess.Popen[bytes]:
    """An idle process in our group. If a signal kills it, that signal went to the whole group, the command included."""
    nowhere = subprocess.DEVNULL
    return subprocess.Popen(
        ["/bin/sh", "-c", "read line"],
        stdin=subprocess.PIPE,
        stdout=nowhere,
        stderr=nowhere,
        preexec_fn=_without_core_dumps,
    )


def _ends_soon(process: subprocess.Popen[bytes]) -> bool:
    with contextlib.suppress(subprocess.TimeoutExpired):
        process.wait(_SOON_S)
    return process.returncode is not None


def wait_for(command: list[str], environment: dict[str, str]) -> Ending:
    """A signal sent to us alone is passed on."""
    prctl, waiting = ctypes.CDLL(None).prctl, list[int]()
    prctl.argtypes = ctypes.c_int, ctypes.c_ulong
    # A signal that is ignored, as under nohup, stays ignored for the command.
    for number in (each for each in _PASSED_ON if signal.getsignal(each) != signal.SIG_IGN):
        signal.signal(number, lambda number, frame: waiting.append(number))
    witness = _start_witness()
    child = subprocess.Popen(
        command, env=environment, close_fds=False, preexec_fn=lambda: prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)
    )
    while not _ends_soon(child):
        if waiting:
            received = waiting.pop(0)
            if _ends_soon(witness):
                witness = _start_witness()
            else:
                child.send_signal(received)
    witness.kill()
    return Ending(child.pid, child.returncode)


def exit_like(status: int) -> NoReturn:
    if status < 0:
        _without_core_dumps()  # Ours would overwrite the command's.
        with contextlib.suppress(OSError):  # SIGKILL has no handler to reset.
            signal.signal(-status, signal.SIG_DFL)
        os.kill(os.getpid(), -status)
    sys.exit(status if status >= 0 else 128 - status)
