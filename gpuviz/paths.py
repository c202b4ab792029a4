"""Where gpuviz keeps its files, and how it reads the paths that users give."""

import os
import re
import tempfile
from pathlib import Path
from typing import TypeGuard

from .errors import GpuvizError, Unwritable

SUFFIX = ".gpuviz"
PACKAGE = Path(__file__).parent
StrPath = str | os.PathLike[str]


def _expanded(text: str) -> Path:
    """Expand `~` as a shell does. If there is no such home, the text is left as it is."""
    return Path(os.path.expanduser(text))  # noqa: PTH111 (Path.expanduser would raise)


def _can_be_written(folder: Path) -> bool:
    nearest = next(each for each in (folder, *folder.parents) if os.path.exists(each))  # noqa: PTH110 (never raises)
    return folder.is_absolute() and os.access(nearest, os.W_OK | os.X_OK) and nearest.is_dir()


def _temporary_home() -> Path:
    """A folder for a user with no usable home. It must be private, since compiled code is loaded from it."""
    try:
        (folder := Path(tempfile.gettempdir(), f"gpuviz-{os.getuid()}")).mkdir(mode=0o700, exist_ok=True)
        status = folder.lstat()
    except OSError as error:
        raise Unwritable(f"there is no home folder or temporary folder to write to ({error.strerror})") from None
    if status.st_uid != os.getuid() or status.st_mode & 0o077:
        raise Unwritable(f"{folder}: is not private to this user; set GPUVIZ_DIR and GPUVIZ_CACHE")
    return folder


def _folder(variable: str, name: str) -> Path:
    if chosen := os.environ.get(variable):
        return _expanded(chosen)
    usual = _expanded(os.environ.get("XDG_CACHE_HOME") or "~/.cache") / "gpuviz" / name
    return usual if _can_be_written(usual) else _temporary_home() / name


def recordings_folder() -> Path:
    return _folder("GPUVIZ_DIR", "recordings")


def logs_folder() -> Path:
    return recordings_folder() / "logs"


def build_folder() -> Path:
    return _folder("GPUVIZ_CACHE", "build")


def bundled(name: str) -> Path:
    """The `widgets` or `notebooks` folder. It is inside an installed package, and beside the package in a checkout."""
    return PACKAGE / name if (PACKAGE / name).is_dir() else PACKAGE.parent / name


def is_url(path: object) -> TypeGuard[str]:
    return isinstance(path, str) and path.startswith(("s3://", "gs://"))


def url_scheme(text: str) -> str | None:
    """The scheme of any URL, also of one that has been through `pathlib.Path`, which leaves one slash of the two."""
    found = re.match(r"([A-Za-z][\w+.-]+):/", text) or re.search(r"(\w+)://", text)
    return found[1] if found else None


def as_path(path: StrPath) -> Path:
    try:
        text = os.fspath(path)
    except TypeError:
        raise GpuvizError(f"expected a path, not {type(path).__name__}") from None
    if scheme := url_scheme(text):  # The rest is not repeated, since it may hold a secret.
        raise GpuvizError(f"{scheme}:// cannot be used here; only recording and opening take s3:// and gs://, as a str")
    if not text or "\0" in text:
        raise GpuvizError(f"{text!r} is not a path")
    return _expanded(text).absolute()  # The job may change its working directory later.


def existing(path: StrPath) -> Path:
    """Resolve what the user typed; `last` is the newest recording that was given no path."""
    resolved = as_path(path)
    if path == "last" and not resolved.exists():
        files = list(recordings_folder().glob(f"*/*{SUFFIX}"))
        if not files:
            raise GpuvizError(f"last: there is no recording in {recordings_folder()}")
        return max(files, key=lambda file: file.stat().st_mtime_ns).parent
    return resolved
