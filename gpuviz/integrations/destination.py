"""Chooses where a trainer's callback records. A recording holds source text, so it must not go where that is shared."""

from __future__ import annotations

import contextlib
import hashlib
import os
from pathlib import Path
from typing import NamedTuple

from gpuviz.errors import GpuvizError
from gpuviz.formats import object_store
from gpuviz.paths import as_path, is_url, recordings_folder, url_scheme


class Destination(NamedTuple):
    place: Path | str
    detour: str | None = None  # Why the recording is not under the trainer's own folder, if it is not.


def elsewhere(folder: str, why: str) -> Destination:
    """A folder under GPUVIZ_DIR that is never cleaned up. Every rank works out the same one."""
    digest = hashlib.sha256(os.fsencode(folder)).hexdigest()[:8]
    return Destination(recordings_folder() / f"trainer-{digest}", why)


def under(folder: str, name: str) -> Destination:
    """`folder` is the trainer's, and may be any URL that fsspec takes."""
    folder = folder.removeprefix("file://").removeprefix("local://")
    if (scheme := url_scheme(folder)) is None:
        return Destination(as_path(Path(folder, name)))
    if not is_url(folder):
        return elsewhere(folder, f"gpuviz cannot write to {scheme}://")
    place, mark, query = folder.partition("?")
    try:
        return Destination(object_store.checked(f"{place.rstrip('/')}/{name}{mark}{query}"))
    except GpuvizError as error:
        return elsewhere(folder, str(error))


def keep_out_of_git(folder: Path) -> None:
    """A trainer's folder is often inside a repository, where `git add .` would take the recording."""
    with contextlib.suppress(OSError), (folder / ".gitignore").open("x") as file:
        file.write("*\n")
