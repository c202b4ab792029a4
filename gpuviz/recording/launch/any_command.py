"""`gpuviz run -- COMMAND`: runs any command, and has each Python under it that uses torch record itself."""

from __future__ import annotations

import contextlib
import functools
import os
import shutil
import signal
import socket
import sys
from pathlib import Path
from typing import NoReturn

from gpuviz.cgroups import kills_in
from gpuviz.diagnostics import optional
from gpuviz.environment import PARENT_VARIABLE, from_variable
from gpuviz.errors import GpuvizError, Unwritable
from gpuviz.formats import object_store
from gpuviz.formats.read.download import open_url
from gpuviz.paths import SUFFIX, as_path, is_url, note_last
from gpuviz.recording import children, identity, retention
from gpuviz.recording.job_log.exit_summary import print_summary
from gpuviz.recording.recorder import make_folder, parse_max_disk
from gpuviz.recording.time_limit import OutOfTime, time_limit
from gpuviz.session.file import records
from gpuviz.session.run import Run
from gpuviz.session.status import is_gone
from gpuviz.session.tables.facts import InfoRow, info_rows
from gpuviz.session.tables.rows import encode
from gpuviz.session.trace import Trace
from gpuviz.terminal import say

from . import supervisor

_LONGEST_S = 1.5


def is_a_command(first: str, *, after_dashes: bool) -> bool:
    """Whether the target is a command, and not a Python script. Without `--`, any file that exists is a script."""
    if Path(first).suffix in (".py", ".pyc", ".pyz", ".zip") or not shutil.which(first):
        return False
    return after_dashes or not Path(first).exists()


def _place(output: str | None) -> Path | str:
    if is_url(output):
        return object_store.checked(output)
    if (folder := retention.new_folder(identity.world()) if output is None else as_path(output)).suffix == SUFFIX:
        raise GpuvizError(f"{output}: a command may start several processes, so give a folder")
    make_folder(folder)
    return folder


def _has_recorded(place: Path | str, earlier: set[Path]) -> bool:
    return isinstance(place, str) or bool(set(place.glob(f"*{SUFFIX}")) - earlier)


def _append(file: Path, facts: list[InfoRow]) -> None:
    records.append(file, records.NOTES, records.pack(encode(facts)))


def _note_kill(file: Path, trace: Trace, number: int | None) -> None:
    """Keep the count of OOM kills as it is now, since the cgroup may be gone by the time that the file is read."""
    if (counter := trace.notes.info.get("kill_counter")) and is_gone(trace):
        _append(file, info_rows(ended_by=(number, kills_in(counter[0]))))


def _note_failure(files: set[Path], family: str, ending: supervisor.Ending) -> None:
    """Add the command's status to its processes' files, since Python does not tell an exit handler of sys.exit(3)."""
    status = ending.status
    how = (
        f"exited with status {status}"
        if status > 0
        else f"was killed by signal {-status} ({signal.strsignal(-status)})"
    )
    with contextlib.suppress(OutOfTime), time_limit(_LONGEST_S):
        for file in sorted(files):
            with optional(f"noting the command's status in {file}"):
                header = (trace := Trace(file)).header
                is_the_command = (header["host"], header["pid"]) == (socket.gethostname(), ending.pid)
                if header["family"] != family or trace.notes.info.get("succeeded") is False:
                    continue
                if not trace.finished:
                    _note_kill(file, trace, -status if is_the_command and status < 0 else None)
                    continue
                facts = info_rows(command_error=f"the command {how}")
                if is_the_command:
                    facts = info_rows(succeeded=False, error=f"the command {how}")
                _append(file, facts)


def run(
    command: list[str],
    *,
    output: str | None,
    quiet: bool,
    cpu: bool | None,
    shapes: bool | None,
    max_disk: str | None,
    nccl: bool,
) -> NoReturn:
    limit, command = parse_max_disk(max_disk), supervisor.as_a_shell_runs(command)
    try:
        place = _place(output)
    except Unwritable as error:
        say(f"the job is not recorded: {error}")
        os.execvp(command[0], command)
    earlier = set() if isinstance(place, str) else set(place.glob(f"*{SUFFIX}"))
    note_last(place)
    if output is None:
        retention.tell_of_no_path()
        retention.clean_up_at_exit(Path(place))
    environment = children.for_a_command(
        str(place), cpu=cpu, shapes=shapes, max_disk=limit, logs_hangs=True, unnamed=output is None, nccl=nccl
    )
    status = (ending := supervisor.wait_for(command, environment)).status
    if status and isinstance(place, Path):
        family = from_variable(environment[PARENT_VARIABLE])["family"]
        _note_failure(set(place.glob(f"*{SUFFIX}")) - earlier, family, ending)
    if not _has_recorded(place, earlier):
        say(
            f"nothing was recorded: no Python in the command both used torch and had gpuviz, which {sys.executable} has"
        )
    elif not quiet:
        read = functools.partial(open_url, place, follow=False) if isinstance(place, str) else lambda: Run.open(place)
        print_summary(read, place if output else None)
    retention.clean_up(failed=status != 0 and _has_recorded(place, earlier))
    supervisor.exit_like(status)
