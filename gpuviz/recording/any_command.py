"""`gpuviz run -- COMMAND`: runs any command, and has each Python under it that uses torch record itself."""

from __future__ import annotations

import functools
import os
import shutil
import sys
from pathlib import Path
from typing import NoReturn

from gpuviz.errors import GpuvizError, Unwritable
from gpuviz.formats import object_store
from gpuviz.formats.read.download import open_url
from gpuviz.paths import SUFFIX, as_path, is_url
from gpuviz.session.run import Run
from gpuviz.terminal import say

from . import children, retention, supervisor
from .exit_summary import print_summary
from .recorder import make_folder, parse_max_disk


def is_a_command(first: str, *, after_dashes: bool) -> bool:
    """Otherwise it is a Python script. Without `--`, any file that exists is one."""
    if Path(first).suffix in (".py", ".pyc", ".pyz", ".zip") or not shutil.which(first):
        return False
    return after_dashes or not Path(first).exists()


def _place(output: str | None) -> Path | str:
    if is_url(output):
        return object_store.checked(output)
    if (folder := retention.new_folder() if output is None else as_path(output)).suffix == SUFFIX:
        raise GpuvizError(f"{output}: a command may start several processes, so give a folder")
    make_folder(folder)
    return folder


def _has_recorded(place: Path | str, earlier: set[Path]) -> bool:
    return isinstance(place, str) or bool(set(place.glob(f"*{SUFFIX}")) - earlier)


def run(
    command: list[str], *, output: str | None, quiet: bool, cpu: bool | None, shapes: bool | None, max_disk: str | None
) -> NoReturn:
    limit = parse_max_disk(max_disk)
    try:
        place = _place(output)
    except Unwritable as error:
        say(f"the job is not recorded: {error}")
        os.execvp(command[0], command)
    earlier = set() if isinstance(place, str) else set(place.glob(f"*{SUFFIX}"))
    if output is None:
        retention.tell_of_no_path(Path(place))
        retention.clean_up_at_exit(Path(place))
    environment = children.for_a_command(str(place), cpu=cpu, shapes=shapes, max_disk=limit, logs_hangs=True)
    status = supervisor.wait_for(command, environment)
    if not _has_recorded(place, earlier):
        say(
            f"nothing was recorded: no Python under the command both used torch and had gpuviz, as {sys.executable} has"
        )
    elif not quiet:
        read = functools.partial(open_url, place, follow=False) if isinstance(place, str) else lambda: Run.open(place)
        print_summary(read, place if output else None)
    retention.clean_up(failed=status != 0 and _has_recorded(place, earlier))
    supervisor.exit_like(status)
