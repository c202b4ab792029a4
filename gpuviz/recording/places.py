"""The folders that gpuviz makes under GPUVIZ_DIR, for recordings with no path and for spools, and its files in them.

A user may export into such a folder, so a file's name never shows that gpuviz made it. Its header does.
"""

from __future__ import annotations

import contextlib
import hashlib
import itertools
import os
import re
import time
from pathlib import Path

import filelock

from gpuviz import environment
from gpuviz.capture.collectives.world import World
from gpuviz.diagnostics import optional
from gpuviz.paths import SUFFIX, recordings_folder
from gpuviz.session.file.header import Header, read_header

IN_USE_FOR_S = 120  # A recording that was written this recently may still be running.
_LONGEST_WAIT_FOR_LOCK_S = 5
_NAME = re.compile(r"\d{8}-\d{6}-[0-9a-f]{6}")
_MARKER = re.compile(r"\.(keep|(hang|rank|left)-\d+|upload-.+)")
KEEP, SPOOL = ".keep", ".upload-wanted"


def _named(suffix: str, moment: float) -> Path:
    return recordings_folder() / f"{time.strftime('%Y%m%d-%H%M%S', time.localtime(moment))}-{suffix}"


def new() -> Path:
    return _named(os.urandom(3).hex(), time.time())


def _take_place(folder: Path, rank: int) -> None:
    (folder / f".rank-{rank}").touch(0o600, exist_ok=False)


def ranks_in(folder: Path) -> int:
    """How many ranks have taken a place in a folder that a job's ranks share."""
    return len(list(folder.glob(".rank-*")))


def leave(folder: Path) -> bool:
    """Note that this rank is exiting. Returns whether it is the last one, and so decides if the folder is kept."""
    if not ranks_in(folder):
        return True
    with contextlib.suppress(OSError):
        (folder / f".left-{int.from_bytes(os.urandom(8))}").touch(0o600)
    return len(list(folder.glob(".left-*"))) >= ranks_in(folder)


def shared_by_ranks(world: World) -> Path | None:
    """The folder of this rank's job, which its first rank makes. None if the ranks cannot agree on one.

    Its name ends in a hash of what they have in common. If this rank has been there before, this is another job.
    """
    common = environment.job_name(), world.rendezvous, world.size
    suffix, home = hashlib.sha256(repr(common).encode()).hexdigest()[:6], recordings_folder()
    with optional("finding the folder of the other ranks"):
        home.mkdir(mode=0o700, parents=True, exist_ok=True)
        with filelock.FileLock(home / ".lock", timeout=_LONGEST_WAIT_FOR_LOCK_S):
            newest = max(filter(is_ours, home.glob(f"*-{suffix}")), default=None)
            with contextlib.suppress(FileExistsError, FileNotFoundError):
                if newest and time.time() - max(last_written(newest), newest.stat().st_mtime) < IN_USE_FOR_S:
                    _take_place(newest, world.rank)
                    return newest
            names = (_named(suffix, time.time() + later) for later in itertools.count())
            (folder := next(name for name in names if not name.exists())).mkdir(mode=0o700)
            _take_place(folder, world.rank)
            return folder
    return None


def is_ours(folder: Path) -> bool:
    return bool(_NAME.fullmatch(folder.name)) and not folder.is_symlink()


def last_written(folder: Path) -> float:
    with contextlib.suppress(OSError):
        return max((file.stat().st_mtime for file in folder.glob(f"*{SUFFIX}")), default=0)
    return 0


def stem_for(header: Header) -> str:
    """What a process's file is called in a folder."""
    name = "{host}-{pid}" if header["rank"] is None else "rank{rank}-{host}-{pid}"
    return re.sub(r"[^\w.-]", "_", name.format(**header))


def _was_recorded_here(file: Path) -> bool:
    with optional(f"reading the header of {file}"):
        header, name = read_header(file), re.sub(r"\.before-exec-\d+", "", file.name)
        if "temporary" in header:
            return header["temporary"] == f"{file.parent.name}/{name}"
        return name == stem_for(header) + SUFFIX  # The first release did not say.
    return False


def own_recordings(folder: Path) -> list[Path]:
    return [file for file in sorted(folder.glob(f"*{SUFFIX}")) if _was_recorded_here(file)]


def is_spool(folder: Path) -> bool:
    return any(folder.glob(".upload-*"))


def own_files(folder: Path) -> list[Path]:
    return [*own_recordings(folder), *(file for file in folder.iterdir() if _MARKER.fullmatch(file.name))]


def remove(folder: Path) -> None:
    """Remove what gpuviz made. The folder itself stays if anything else is in it."""
    with contextlib.suppress(OSError):
        for file in own_files(folder):
            file.unlink(missing_ok=True)
        folder.rmdir()
