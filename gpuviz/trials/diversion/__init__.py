"""Keeps a trial's writes away from the files that were there before it. diversion.h says how."""

from __future__ import annotations

import _imp
import contextlib
import ctypes
import functools
import importlib.util
import os
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any

import wrapt

from gpuviz.capture.patches import Patches
from gpuviz.errors import GpuvizError
from gpuviz.paths import build_folder, logs_folder

_LONGEST_PATH = 4096
_LIBRARY = "_gpuviz_diversion"


def _library_file() -> str:
    if (found := importlib.util.find_spec(_LIBRARY)) is None:
        raise GpuvizError(f"{_LIBRARY} is not installed, so a trial could change your files; install gpuviz again")
    return str(found.origin)


@functools.cache
def _library() -> ctypes.CDLL:
    library = ctypes.CDLL(_library_file(), use_errno=True)
    for function in (library.gpuviz_redirect_imports, library.gpuviz_path_to_replace):
        function.restype = ctypes.c_bool
    return library


def environment(scratch: Path, others: Mapping[str, str]) -> dict[str, str]:
    """The variables under which a process has its writes diverted. Its children keep these and `others` for good."""
    # The loader splits LD_PRELOAD at spaces and colons, which the library's own path may hold.
    if set(" :") & set(str(scratch)):
        raise GpuvizError(f"{scratch.parent}: a trial needs a TMPDIR with no space or colon in its path")
    (link := scratch / "diversion.so").symlink_to(_library_file())
    ours = [scratch / "recording", scratch / "progress", scratch / "files/copies", build_folder(), logs_folder()]
    left_alone = "".join(f"{folder}\t" for folder in ["/proc", "/sys", *map(Path.resolve, ours)])
    required = {"GPUVIZ_DIVERSION": scratch / "files", "GPUVIZ_LEFT_ALONE": left_alone, "LD_PRELOAD": link, **others}
    variables = {name: str(value) for name, value in required.items()}
    for name in variables.keys() & {"LD_PRELOAD", "PYTHONPATH"}:
        variables[name] = os.pathsep.join(filter(None, [variables[name], os.environ.get(name)]))
    return variables | {"GPUVIZ_REQUIRED": "".join(f"{name}={value}\n" for name, value in required.items())}


def _redirect_imports() -> None:
    if not _library().gpuviz_redirect_imports():
        raise GpuvizError("this process's writes cannot be diverted, so a trial could change your files")


def _load_and_redirect(load: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
    loaded = load(*arguments, **named)
    _redirect_imports()
    return loaded


def start_here(patches: Patches, spared_threads: Sequence[int]) -> None:
    """Divert the writes of this process, which did not preload the library. Set the variables first."""
    _library().gpuviz_divert((ctypes.c_int * len(spared_threads))(*spared_threads), len(spared_threads))
    _redirect_imports()
    patches.wrap(_imp, "create_dynamic", _load_and_redirect)
    patches.wrap(ctypes, "_dlopen", _load_and_redirect)


def stop_here() -> None:
    _library().gpuviz_stop_diverting()
    _library().gpuviz_restore_imports()


@contextlib.contextmanager
def on_this_thread() -> Iterator[None]:
    """Divert a spared thread's writes while it does a task for the trial."""
    _library().gpuviz_divert_this_thread(True)
    try:
        yield
    finally:
        _library().gpuviz_divert_this_thread(False)


def _serialize_elsewhere(serialize: Callable[..., Any], tensors: Any, filename: Any, *others: Any, **named: Any) -> Any:
    chosen = ctypes.create_string_buffer(_LONGEST_PATH)
    if not _library().gpuviz_path_to_replace(os.fsencode(filename), chosen):
        raise OSError(error := ctypes.get_errno(), os.strerror(error), filename)
    return serialize(tensors, os.fsdecode(chosen.value), *others, **named)


def cover_safetensors(patches: Patches) -> None:
    """safetensors renames its file into place with a system call of its own, which the C library never sees."""

    def cover(package: ModuleType) -> None:
        original = package.serialize_file
        for name, module in sys.modules.copy().items():
            if name.partition(".")[0] == "safetensors" and vars(module).get("serialize_file") is original:
                patches.wrap(module, "serialize_file", _serialize_elsewhere)

    wrapt.register_post_import_hook(cover, "safetensors")
