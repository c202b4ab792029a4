"""Where gpuviz keeps its files, and how it reads the paths that users give."""

import os
from pathlib import Path

from .errors import GpuvizError

SUFFIX = ".gpuviz"
PACKAGE = Path(__file__).parent
StrPath = str | os.PathLike[str]


def _folder(variable: str, name: str) -> Path:
    if chosen := os.environ.get(variable):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gpuviz" / name


def recordings_folder() -> Path:
    return _folder("GPUVIZ_DIR", "recordings")


def logs_folder() -> Path:
    return recordings_folder() / "logs"


def build_folder() -> Path:
    return _folder("GPUVIZ_CACHE", "build")


def bundled(name: str) -> Path:
    """The `widgets` or `notebooks` folder. It is inside an installed package, and beside the package in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def as_path(path: StrPath) -> Path:
    try:
        text = os.fspath(path)
    except TypeError:
        raise GpuvizError(f"expected a path, not {type(path).__name__}") from None
    if not text or "\0" in text:
        raise GpuvizError(f"{text!r} is not a path")
    return Path(text).expanduser().absolute()  # The job may change its working directory later.


def existing(path: StrPath) -> Path:
    """Resolve what the user typed; `last` is the newest recording that was given no path."""
    resolved = as_path(path)
    if path == "last" and not resolved.exists():
        files = list(recordings_folder().glob(f"*/*{SUFFIX}"))
        if not files:
            raise GpuvizError(f"last: there is no recording in {recordings_folder()}")
        return max(files, key=lambda file: file.stat().st_mtime_ns).parent
    return resolved
