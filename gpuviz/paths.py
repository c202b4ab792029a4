"""Where gpuviz keeps things."""

import os
from pathlib import Path

from .errors import GpuvizError

SUFFIX = ".gpuviz"
StrPath = str | os.PathLike[str]


def _folder(variable: str, name: str) -> Path:
    if chosen := os.environ.get(variable):
        return Path(chosen).expanduser()
    return Path(os.environ.get("XDG_CACHE_HOME") or "~/.cache").expanduser() / "gpuviz" / name


def recordings_folder() -> Path:
    return _folder("GPUVIZ_DIR", "recordings")


def build_folder() -> Path:
    return _folder("GPUVIZ_CACHE", "build")


def bundled(name: str) -> Path:
    """`widgets` or `notebooks`: inside the installed package, or beside it in a checkout."""
    package = Path(__file__).parent
    return package / name if (package / name).is_dir() else package.parent / name


def as_path(path: StrPath) -> Path:
    try:
        text = os.fspath(path)
    except TypeError:
        raise GpuvizError(f"expected a path, not {type(path).__name__}") from None
    if not text or "\0" in text:
        raise GpuvizError(f"{text!r} is not a path")
    return Path(text).expanduser().absolute()  # the job may change directory later


def existing(path: StrPath) -> Path:
    """Resolve what the user typed; `last` is the newest recording that was given no path."""
    resolved = as_path(path)
    if path == "last" and not resolved.exists():
        files = list(recordings_folder().glob(f"*/*{SUFFIX}"))
        if not files:
            raise GpuvizError(f"last: there is no recording in {recordings_folder()}")
        return max(files, key=lambda file: file.stat().st_mtime_ns).parent
    return resolved
