"""The controller's client that writes one recording to its file."""

from __future__ import annotations

import itertools
import os
import socket
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

from gpuviz.capture import clock
from gpuviz.capture.native.tracker import Tracker
from gpuviz.capture.outcome import Ending
from gpuviz.capture.pipeline import Pipeline
from gpuviz.core import CPU, select
from gpuviz.core.array_types import Events
from gpuviz.diagnostics import optional
from gpuviz.environment import RUN_VARIABLE, ParentRecording, is_in_a_trial, parent_recording, rank_variable
from gpuviz.errors import GpuvizError, Unwritable
from gpuviz.formats import object_store
from gpuviz.paths import SUFFIX, StrPath, as_path, is_url, note_last
from gpuviz.session.file import collectives
from gpuviz.session.file.collectives import Calls
from gpuviz.session.file.header import Header
from gpuviz.session.file.writer import Writer
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.rows import Note
from gpuviz.terminal import say
from gpuviz.units import GIB, MIB, format_sizes, parse_size

from . import children, identity, places, retention, saved_holders, variable_notes
from .job_log import oom_log
from .job_log.hang_log import HangLog
from .keeper import Keeper, writer_with_no_name
from .upload.schedule import LONGEST_LAG
from .upload.spool import Spool

DEFAULT_MAX_DISK = GIB
SMALLEST_MAX_DISK = MIB
_NOTES_PER_RECORD = 2000


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    except FileExistsError:
        raise GpuvizError(f"{folder}: is a file; give a folder, or a name that ends in {SUFFIX}") from None
    except OSError as error:
        raise Unwritable(f"{folder}: {error.strerror}") from None


def _new_file(folder: Path, header: Header) -> Path:
    make_folder(folder)
    stem = places.stem_for(header)
    files = (folder / f"{stem}{f'-{n}' if n else ''}{SUFFIX}" for n in itertools.count())
    return next(file for file in files if not file.exists())


def parse_max_disk(max_disk: int | str | None) -> int:
    limit = DEFAULT_MAX_DISK if max_disk is None else parse_size(max_disk)
    if limit < SMALLEST_MAX_DISK:
        given, least = format_sizes(limit, SMALLEST_MAX_DISK)
        raise GpuvizError(f"max_disk is {given}; it must be at least {least}")
    return limit


class Recording:
    latency = 0.4
    inherited = False  # Whether this process records only because an ancestor does.
    ending = Ending()
    show_card: oom_log.ShowCard | None = None  # Drawing is the work of a higher layer.

    def __init__(
        self,
        path: StrPath | None,
        *,
        cpu: bool | None,
        max_disk: int | str | None,
        shapes: bool | None = None,
        nccl: bool = False,
        overwrite: bool = False,
        logs_hangs: bool = False,
        is_last: bool = True,
    ) -> None:
        """`is_last` says whether `last` comes to mean this recording."""
        limit, self.is_unnamed, self.is_last = parse_max_disk(max_disk), path is None, is_last
        if is_url(path) and is_in_a_trial():  # An upload could not be taken back.
            path = None
        self.url = object_store.checked(path) if is_url(path) else None
        self._is_temporary = self.is_unnamed or bool(self.url)  # Whether gpuviz chooses the folder.
        if path is None and (first_rank := children.first_ranks_folder()):
            path, self.is_unnamed, self.is_last = first_rank, False, False  # That rank decides whether it is kept.
        folder = (
            retention.new_folder(identity.world()) if path is None else retention.new_folder() if self.url else path
        )
        self.path = self.file = as_path(folder)
        self.cpu, self.shapes = cpu, None if shapes is None else bool(shapes)
        self.nccl = bool(nccl)
        self.header: Header | None = None  # It is set before `open` only if the recording is being resumed.
        self._limit, self._overwrite, self._logs_hangs = limit, overwrite, logs_hangs
        self._offer: ParentRecording | None = None
        self._cpu_noted = self._is_resumed = False
        self._hang_log: HangLog | None = None
        self._spool: Spool | None = None
        self._unfinished = collectives.NONE
        self._heartbeat: tuple[Tracker, int] | None = None

    @property
    def settings(self) -> dict[str, Any]:
        """The arguments of `resumed`, for the next program that this process runs."""
        options = {"cpu": self.cpu, "shapes": self.shapes, "max_disk": self._limit, "logs_hangs": self._logs_hangs}
        return {
            "file": str(self.file),
            "path": str(self.path),
            "url": self.url,
            "unnamed": self.is_unnamed,
            "header": self.header,
            "nccl": self.nccl,
            **options,
        }

    @classmethod
    def resumed(
        cls, file: Path, *, path: str, url: str | None, unnamed: bool, header: Header, **options: Any
    ) -> Recording:
        """Take over a file that this process claimed before it called exec."""
        recording = cls(path, overwrite=True, **options)
        recording.file, recording.header, recording.is_unnamed, recording._is_resumed = file, header, unnamed, True
        recording.url, recording._is_temporary = url, unnamed or bool(url)
        return recording

    @classmethod
    def joining(cls, parent: ParentRecording) -> Recording:
        """A child process's part of its ancestor's recording."""
        recording = cls(
            parent["folder"],
            cpu=parent["cpu"],
            max_disk=parent["max_disk"],
            shapes=parent.get("shapes"),
            nccl=parent.get("nccl", False),
            logs_hangs=parent["logs_hangs"],
        )
        recording.inherited, recording.is_last = not parent.get("by_command"), False
        recording._is_temporary |= parent.get("unnamed", False)
        return recording

    def open(self) -> None:
        header = self.header = self.header or identity.header(inherited=self.inherited)
        if not self._is_resumed:
            if self.path.suffix != SUFFIX:
                self.file = _new_file(self.path, header)
            header["temporary"] = f"{self.path.name}/{self.file.name}" if self._is_temporary else None
            if self.url:
                header["upload_lag"] = LONGEST_LAG
                (self.path / places.SPOOL).touch(0o600)
        if self._is_resumed and not self.file.parent.is_dir():
            self._writer = writer_with_no_name(header, self._limit)
        else:
            self._writer = Writer(self.file, header, overwrite=self._overwrite, max_disk=self._limit)
        self._keeper = Keeper(self.file, self._writer, self._stop_heartbeat)
        if self.is_last and not self._is_resumed:
            note_last(self.url or self.path)
        if self.is_unnamed:
            retention.clean_up_at_exit(self.path)
        if self.url:
            self._spool = Spool(self.path)
            if not self._is_resumed:
                self._spool.start_uploading(self.url)
        if self.file != self.path and not self.inherited:
            self._offer = ParentRecording(
                folder=self.url or str(self.path),
                family=header["family"],
                host=socket.gethostname(),
                pid=os.getpid(),
                rank=rank_variable(),
                cpu=self.cpu,
                shapes=self.shapes,
                nccl=self.nccl,
                max_disk=self._limit,
                logs_hangs=self._logs_hangs,
                unnamed=bool(header.get("temporary")) and not self.url,
                from_import=bool((parent := parent_recording()) and parent.get("from_import")),
            )
            children.invite(self._offer)
        if self._logs_hangs and self.file != self.path and not self.url:  # A spool holds no other rank's file.
            self._hang_log = HangLog(self.path, self.file)

    def begin(self, pipeline: Pipeline) -> None:
        self.notes(pipeline.names.for_new_recording())
        for device, replay in pipeline.mirror.items():
            state = replay.checkpoint()
            state["time"] = 0  # This marks the blocks as older than the recording.
            self.checkpoint(device, state, max(replay.now, self._writer.start))

    def checkpoint(self, device: int, state: Events, time: int) -> None:
        if device != CPU or self.cpu:
            self._writer.checkpoint(device, state, time)

    def events(self, events: Events, devices: list[int], position: int) -> None:
        if CPU in devices and not self.cpu:
            events = select(events, events["device"] != CPU)
        self._writer.position = position
        self._writer.stream(events, self._tidy)

    def notes(self, notes: Sequence[Note]) -> None:
        for first in range(0, len(notes), _NOTES_PER_RECORD):  # A flood of marks must not overshoot max_disk.
            if first:
                self._tidy(clock.now())
            self._writer.notes(notes[first : first + _NOTES_PER_RECORD])

    def collectives(self, rows: Calls) -> None:
        if len(rows := select(rows, rows["issued_at"] >= self._writer.start)):
            self._writer.collectives(rows)
            self._unfinished = collectives.unfinished(collectives.latest(collectives.joined([self._unfinished, rows])))

    def after_drain(self, tracker: Tracker | None) -> None:
        if self._hang_log:
            self._hang_log.check(self._unfinished)
        if self._spool:
            self._spool.tell_of_an_outage()
        self._keeper.check()
        self._tidy(clock.now())
        if self.cpu and not self._cpu_noted:
            self._cpu_noted = True
            self.notes(info_rows(cpu=True))
        if not (tracker and tracker.has_heartbeat):
            self._writer.beat(clock.now())
        if tracker:
            self._start_heartbeat(tracker)

    def before_exec(self, program: str, environment: Mapping[Any, Any]) -> None:
        if not (self._is_resumed and RUN_VARIABLE in environment and Path(program).name.startswith("python")):
            say(f"recording ends here, since the process becomes {program}; {self.file} holds what came before")

    def inspect_job(self, oom: BaseException | None) -> None:
        saved_holders.save(self.file, oom)
        variable_notes.save("oom" if oom else "end", oom)

    def after_uncaught_oom(self) -> None:
        oom_log.explain_latest_oom(self.file, self.show_card)

    def _tidy(self, now: int) -> None:
        self._writer.end_chunk_if_full(now)
        if self._writer.over_limit:
            heartbeat = self._heartbeat
            self._stop_heartbeat()
            self._writer.trim()
            if heartbeat:
                tracker, _ = heartbeat
                self._start_heartbeat(tracker)

    def _start_heartbeat(self, tracker: Tracker) -> None:
        # The number changes if the job has closed our descriptor. It can also come back the same, so add it each time.
        if self._heartbeat != (tracker, descriptor := self._writer.file.fileno()):
            self._stop_heartbeat()
        self._heartbeat = tracker, descriptor
        tracker.add_file(descriptor)

    def _stop_heartbeat(self) -> None:
        if self._heartbeat:
            (tracker, descriptor), self._heartbeat = self._heartbeat, None
            tracker.remove_file(descriptor)

    def finish(self) -> None:
        children.withdraw(self._offer)
        self._stop_heartbeat()
        self.notes(info_rows(succeeded=self.ending.succeeded, error=self.ending.error))
        self._keeper.check(final=True)
        if self._keeper.has_told:
            self.keep()
        self._writer.close(clock.now())
        if self._spool:
            self._spool.close()

    def keep(self) -> None:
        """Call this if a message names the recording's file, so that the file is still there after exit."""
        if self._is_temporary and not self.url:
            retention.keep(self.path)

    def fail(self, cause: str) -> None:
        self.keep()
        say(f"recording stopped: {cause}. {self.file} holds what came before.")
        children.withdraw(self._offer)
        self._stop_heartbeat()
        with optional("writing the cause of a failure"):
            self._writer.stop(clock.now(), cause)

    def disown(self) -> None:
        self._stop_heartbeat()
        self._writer.abandon()
