"""Where gpuviz keeps its files, and how it reads the paths that users give."""

import contextlib
import json
import os
import re
import tempfile
from pathlib import Path
from typing import NamedTuple, TypeGuard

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


class _Last(NamedTuple):
    """Where the most recently started job is recorded. It is saved, so that `last` never means an older job."""

    place: str
    was_removed: bool = False


def _write_last(last: _Last) -> None:
    """A failure is ignored, since a job that was given a path must not depend on GPUVIZ_DIR."""
    with contextlib.suppress(OSError, GpuvizError):
        (home := recordings_folder()).mkdir(mode=0o700, parents=True, exist_ok=True)
        try:
            (new := home / f".last-{os.urandom(4).hex()}").touch(0o600)
            new.write_text(json.dumps(last))
            new.replace(home / ".last")
        finally:
            new.unlink(missing_ok=True)


def _read_last() -> _Last | None:
    with contextlib.suppress(OSError, ValueError, TypeError):
        return _Last(*json.loads((recordings_folder() / ".last").read_bytes()))
    return None


def note_last(place: Path | str) -> None:
    _write_last(_Last(str(place)))


def note_removal(folder: Path) -> None:
    """The folder may still be there, with a user's export in it."""
    if _read_last() == _Last(str(folder)):
        _write_last(_Last(str(folder), was_removed=True))


def _newest_kept() -> Path | None:
    files = recordings_folder().glob(f"*/*{SUFFIX}")
    return newest.parent if (newest := max(files, key=lambda file: file.stat().st_mtime_ns, default=None)) else None


def _last_place() -> Path:
    if (last := _read_last()) is None:  # The first release did not note it.
        if newest := _newest_kept():
            return newest
        raise GpuvizError(f"last: there is no recording in {recordings_folder()}")
    if is_url(last.place):
        raise GpuvizError(f"last: the last job recorded to {last.place}; open that")
    if last.was_removed:
        cause = "it had no path and showed no problem"
    elif Path(last.place).exists():
        return Path(last.place)
    else:
        cause = f"{last.place} is gone"
    older = "; `gpuviz list` shows the older ones that were kept" if _newest_kept() else ""
    raise GpuvizError(f"last: the last job's recording was removed ({cause}){older}")


def existing(path: StrPath) -> Path:
    """What the user typed, as a path. `last` is the recording that began last, unless a file has that name."""
    resolved = as_path(path)
    return _last_place() if path == "last" and not resolved.exists() else resolved
