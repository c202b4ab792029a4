"""`gpuviz run`: checks the arguments, claims the recording's file, and replaces this process with the job.

The job gets a fresh interpreter, so that nothing which gpuviz has imported can affect it. boot/runner.py starts it
there, and in_the_job.py takes up the recording once the job has imported torch.
"""

from __future__ import annotations

import importlib.util
import os
import sys
from pathlib import Path
from typing import Any, NoReturn

from gpuviz.environment import RUN_VARIABLE, world_size
from gpuviz.errors import GpuvizError, Unwritable
from gpuviz.paths import SUFFIX, as_path, is_url
from gpuviz.recording import children, retention
from gpuviz.recording.recorder import Recording
from gpuviz.terminal import say, without_urls

from . import in_the_job


def _check_target(target: str, is_module: bool) -> None:
    if not is_module and not Path(target).exists():
        raise GpuvizError(f"{without_urls(target)}: no such script or command")
    if is_module:
        sys.path.append(str(Path.cwd()))
        if not ((package := target.partition(".")[0]) and importlib.util.find_spec(package)):
            raise GpuvizError(f"{target}: no such module")


def _interpreter_flags() -> list[str]:
    """The options that Python itself was given, such as the `-u` in `python -u -m gpuviz run`."""
    ours = len(sys.argv) - 1
    if sys.orig_argv[-ours:] != sys.argv[1:]:
        return []
    flags = sys.orig_argv[1 : -ours - 1]
    if flags and flags[-1].startswith("-") and flags[-1].endswith("m") and sys.orig_argv[-ours - 1] == "gpuviz":
        flags[-1] = flags[-1][:-1]  # That is `-m`, or the end of something like `-um`.
    return [flag for flag in flags if flag not in ("-", "-c")]


def run(command: list[str], *, is_module: bool, output: str | None, quiet: bool, **options: Any) -> NoReturn:
    """`options` are those of `gpuviz.record`."""
    if output and not is_url(output) and as_path(output).suffix == SUFFIX and world_size() > 1:
        raise GpuvizError(f"{output}: {world_size()} ranks cannot share one file; give a folder")
    _check_target(command[0], is_module)
    python, job = [sys.executable, *_interpreter_flags()], ["-m", *command] if is_module else command
    sys.argv = command  # The recording's header names the program.
    try:
        recording = Recording(output, logs_hangs=True, **options)
        recording.open()
    except Unwritable as error:
        say(f"the job is not recorded: {error}")
        os.execv(sys.executable, [*python, *job])
    if output is None and recording.header and not recording.header["rank"]:
        retention.tell_of_no_path()
    os.environ[RUN_VARIABLE] = in_the_job.handover(recording, quiet=quiet)
    children.publish()
    os.execv(sys.executable, [*python, str(Path(children.BOOT, "runner.py")), *job])
