"""`gpuviz doctor`: checks what recording and viewing need, and gives the fix for each thing that is missing."""

from __future__ import annotations

import importlib
import importlib.metadata
import json
import os
import platform
import shlex
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from gpuviz.errors import GpuvizError
from gpuviz.paths import build_folder, recordings_folder

from . import process_changes
from .attachment import wanted_mode
from .collectives import library
from .fallback.counters import why_no_events
from .native import build, libraries, toolchain
from .samplers.driver import AmdDriver, NvidiaDriver
from .torch_build import OLDEST_TORCH, has_gpu, has_gpu_support

OK, NOTE, FAILED = "ok", "note", "FAILED"
NEWEST_TORCH, NEWEST_PYTHON = "2.16", (3, 14)
# This runs in its own process, so that a crash can be reported too.
_TRIAL = """
import json, sys, gpuviz, torch
from gpuviz.recording.recorder import Recording
Recording.is_last = False
device = "cuda" if torch.cuda.is_available() else "cpu"
with gpuviz.record(sys.argv[1]) as session:
    kept = torch.empty(3 << 20, dtype=torch.uint8, device=device)
report = session.report()
expected = torch.cuda.memory_allocated() if device == "cuda" else kept.numel()
print(json.dumps([device, report["mode"], expected, sum(each["allocated"] for each in report["devices"])]))
"""


class Check(NamedTuple):
    state: str
    subject: str
    detail: str
    fix: str = ""


def _judged(passed: object, subject: str, detail: object, fix: str, otherwise: str = FAILED) -> Check:
    return Check(OK, subject, str(detail)) if passed else Check(otherwise, subject, str(detail), fix)


def _is_writable(folder: Path) -> bool:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
        with tempfile.TemporaryFile(dir=folder) as file:
            return bool(os.write(file.fileno(), b"."))
    except OSError:
        return False


def _machine() -> Iterator[Check]:
    yield _judged(sys.platform == "linux", "system", platform.platform(), "Recording needs Linux; files open anywhere.")
    known = sys.version_info[:2] <= NEWEST_PYTHON
    yield _judged(known, "Python", platform.python_version(), "The tracker knows Python 3.11 to 3.14; use one of them.")
    if problem := toolchain.problem(needs_python_headers=True):
        yield Check(FAILED, "build tools", problem.cause, f"{problem.fix}.")
    else:
        compiler = toolchain.compiler()
        found = f"{shlex.join(compiler)} {toolchain.version(compiler)}, and Python's headers"
        yield Check(OK, "build tools", found)
    for name, folder in (("GPUVIZ_CACHE", build_folder()), ("GPUVIZ_DIR", recordings_folder())):
        yield _judged(_is_writable(folder), name, folder, f"It cannot be written; set {name} to a folder that can.")
    try:
        mode = wanted_mode()
        yield _judged(mode != "history", "GPUVIZ_CAPTURE", mode or "unset", "Unset it to use the native tracker.", NOTE)
    except GpuvizError as error:
        yield Check(FAILED, "GPUVIZ_CAPTURE", str(error), "Unset it.")
    if complaint := process_changes.complaint():
        yield Check(FAILED, process_changes.VARIABLE, complaint, "Correct it; an unknown name has no effect.")
    else:
        off = ",".join(process_changes.turned_off())
        yield _judged(not off, process_changes.VARIABLE, off or "unset", "The table below says what is lost.", NOTE)


def _gpu(torch: ModuleType) -> Iterator[Check]:
    if not has_gpu(torch):
        cause = "none is visible" if has_gpu_support(torch) else "this torch is built for the CPU"
        yield Check(NOTE, "GPU", cause, "CPU tensors are recorded instead.")
        return
    yield Check(OK, "GPU", f"{torch.cuda.device_count()} visible")
    why = why_no_events(torch)
    yield _judged(not why, "allocator", why or "PyTorch's own", "Remove that setting to see each allocation.")
    driver = AmdDriver() if torch.version.hip else NvidiaDriver()
    fix = "pip install amdsmi, in ROCm's version" if torch.version.hip else "Make libnvidia-ml.so.1 visible"
    yield _judged(driver.version, "driver's totals", driver.version or "no answer", f"{fix}, to see them.", NOTE)
    driver.close()


def _builds(torch: ModuleType) -> Iterator[Check]:
    builds = [("tracker", build.build)]
    if torch.distributed.is_available():
        builds.append(("collective hooks", library.path))
    for subject, make in builds:
        try:
            libraries.load(built := make(torch), holding_gil={}, releasing_gil={})
            yield Check(OK, subject, str(built))
        except build.CannotBuild as error:
            yield Check(FAILED, subject, f"cannot be built: {error.problem.cause}", f"{error.problem.fix}.")
            return
        except GpuvizError as error:
            yield Check(FAILED, subject, str(error))
            return


def _trial() -> Check:
    fix = "Run it again with GPUVIZ_CAPTURE=history, and report both results."
    with tempfile.TemporaryDirectory() as folder:
        command = [sys.executable, "-c", _TRIAL, f"{folder}/trial.gpuviz"]
        try:
            done = subprocess.run(command, capture_output=True, text=True, timeout=build.LONGEST_BUILD_S)
        except subprocess.TimeoutExpired:
            return Check(FAILED, "trial recording", "it did not finish", fix)
    if done.returncode:
        return Check(FAILED, "trial recording", (done.stderr.splitlines() or [f"status {done.returncode}"])[-1], fix)
    device, mode, expected, found = json.loads(done.stdout.splitlines()[-1])
    detail = f"{found:,} bytes of {expected:,} on {device}, in {mode} mode"
    if device == "cpu" and "cpu_allocator" in process_changes.turned_off():
        return Check(NOTE, "trial recording", detail, f"{process_changes.why_missing('cpu_allocator')}.")
    return _judged(found == expected, "trial recording", detail, "Fix what failed above.")


def _viewers() -> Iterator[Check]:
    found = []
    for package in ("jupyterlab", "notebook", "ipykernel"):
        try:
            found.append(f"{package} {importlib.metadata.version(package)}")
        except importlib.metadata.PackageNotFoundError:
            continue
    fix = "pip install jupyterlab for the widget; `gpuviz view` works without it."
    yield _judged(found, "Jupyter", ", ".join(found) or "not installed", fix, NOTE)


def checks() -> Iterator[Check]:
    yield from _machine()
    yield from _viewers()
    try:
        torch = importlib.import_module("torch")
    except Exception as error:
        yield Check(FAILED, "torch", str(error), f"pip install 'torch>={OLDEST_TORCH}'. Files open without it.")
        return
    if torch.__version__ < f"{OLDEST_TORCH}.dev0":
        yield Check(FAILED, "torch", torch.__version__, f"pip install --upgrade 'torch>={OLDEST_TORCH}'")
        return
    fix = f"It is newer than {NEWEST_TORCH}, the last that was tested."
    yield _judged(torch.__version__ < f"{NEWEST_TORCH}.99", "torch", torch.__version__, fix, NOTE)
    yield from _gpu(torch)
    yield from _builds(torch)
    yield _trial()
