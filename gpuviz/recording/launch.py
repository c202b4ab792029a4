"""`gpuviz run`: runs a script or a module as Python would, under a recording."""

from __future__ import annotations

import builtins
import importlib.machinery
import importlib.util
import runpy
import sys
from pathlib import Path
from types import ModuleType, TracebackType

from gpuviz.capture import controller, outcome
from gpuviz.environment import world_size
from gpuviz.errors import GpuvizError, Unwritable
from gpuviz.paths import SUFFIX, as_path
from gpuviz.terminal import say

from .lifecycle import OwnJob
from .recorder import Recording


def _check_target(target: str, is_module: bool) -> None:
    if not is_module and not Path(target).exists():
        raise GpuvizError(f"{target}: no such script")
    if is_module and not (target.partition(".")[0] and importlib.util.find_spec(target.partition(".")[0])):
        raise GpuvizError(f"{target}: no such module")


def _run_as_main(target: str, is_module: bool) -> None:
    """In a fresh `__main__` that stays in place: pickle, multiprocessing and exit handlers all look there."""
    main = sys.modules["__main__"] = ModuleType("__main__")
    vars(main)["__builtins__"] = builtins
    if is_module:
        runpy._run_module_as_main(target)  # type: ignore[attr-defined]
    elif Path(target).is_dir() or Path(target).suffix in (".zip", ".pyz"):
        sys.path[0] = target
        runpy._run_module_as_main("__main__", alter_argv=False)  # type: ignore[attr-defined]
    else:
        file = main.__file__ = str(Path(target).absolute())
        main.__loader__ = importlib.machinery.SourceFileLoader("__main__", file)
        exec(compile(Path(file).read_bytes(), file, "exec", dont_inherit=True), vars(main))


def _without_our_frames(traceback: TracebackType | None) -> TracebackType | None:
    while traceback and traceback.tb_frame.f_code.co_filename == __file__:
        traceback = traceback.tb_next
    return traceback


def run(
    command: list[str], *, is_module: bool, output: str | None, cpu: bool | None, max_disk: str | None, overwrite: bool
) -> None:
    target = command[0]
    if output and as_path(output).suffix == SUFFIX and world_size() > 1:
        raise GpuvizError(f"{output}: {world_size()} ranks cannot share one file; give a folder")
    sys.argv = command
    if not sys.flags.safe_path:
        sys.path[0] = str(Path.cwd() if is_module else Path(target).resolve().parent)
    _check_target(target, is_module)
    # It is stopped at exit, after the script's own threads and exit handlers have finished.
    recording = Recording(output, cpu=cpu, max_disk=max_disk, overwrite=overwrite)
    recording.logs_hangs = True
    try:
        OwnJob(recording)
        if output is None:
            say(f"recording to {recording.path}, which is kept only if the job fails; -o PATH keeps it always")
    except Unwritable as error:
        say(f"the job is not recorded: {error}")
    try:
        _run_as_main(target, is_module)
    except SystemExit as ending:
        outcome.exit_status = ending.code
        controller.report_failure(ending.__context__ if ending.code else None)
        raise
    except Exception as error:
        outcome.exit_status, traceback = 1, _without_our_frames(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(traceback), traceback)
        controller.report_failure(error)
        raise SystemExit(1) from None
