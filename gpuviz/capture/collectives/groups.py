"""Follows process groups, and starts the collective hooks when the first one appears."""

from __future__ import annotations

import inspect
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

from gpuviz.capture import clock, torch_internals
from gpuviz.capture.native.tracker import Tracker
from gpuviz.capture.patches import Patches
from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.source import Source
from gpuviz.diagnostics import boundary, optional
from gpuviz.session.tables.members import pack_members
from gpuviz.session.tables.rows import DestroyedRow, GroupRow, InfoRow, RegisteredRow, info_rows

from . import library
from .whereabouts import Whereabouts
from .world import rendezvous_of

_LONGEST_WAIT_S = 0.6  # The controller drains more often than this.


def _registers_every_segment() -> bool:
    names = (f"{prefix}NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK" for prefix in ("TORCH_", ""))
    return any(os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true") for name in names)


class Groups(Source):
    def __init__(self, torch: ModuleType, tracker: Tracker) -> None:
        self._torch, self._tracker, self._c10d = torch, tracker, torch_internals.c10d_of(torch)
        self._hooks: Any = None  # The functions of library.py, once they have been started.
        self._tried = False
        self._lock = threading.RLock()
        self._patches = Patches()
        # torch reuses the names of destroyed groups, so each group that exists now has a unique label too.
        self._labels: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        self._whereabouts = Whereabouts()
        self._last_words: deque[tuple[list[InfoRow], threading.Event]] = deque()
        if self._c10d:
            self._patches.wrap(self._c10d, torch_internals.CREATE_GROUP, self._create)
            for name in torch_internals.UNREGISTER_GROUPS:
                self._patches.wrap(self._c10d, name, self._unregister)
            self._find_existing()

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        while self._last_words:
            notes, written = self._last_words.popleft()
            pipeline.note(notes)
            written.set()
        if not self._c10d or not self._find_existing():
            return
        if urgent and self._hooks:
            self._hooks.collectives_catch_up()
        pipeline.note(self._whereabouts.sample(clock.now()))

    def close(self) -> None:
        self._patches.undo()
        if self._hooks:
            self._hooks.collectives_stop()

    def disown(self) -> None:
        self._patches.undo()

    def _find_existing(self) -> bool:
        """Note groups that were made before the recording began, or by splitting. Returns whether any exists."""
        existing = torch_internals.existing_groups(self._c10d)
        # The lock is not waited for, because the job's thread holds it while the hooks compile.
        if not existing or not self._lock.acquire(blocking=False):
            return False
        try:
            for group in torch_internals.existing_groups(self._c10d) if self._start_hooks() else []:
                self._announce(*group)
        finally:
            self._lock.release()
        return True

    def _start_hooks(self) -> bool:
        """Returns whether they are running."""
        if not self._tried:
            self._tried = True
            with boundary("collectives are not recorded"):
                hooks = library.load(self._torch)
                hooks.collectives_start(self._tracker.services())
                self._hooks = hooks
                self._wrap_what_the_dispatcher_misses()
        return self._hooks is not None

    def _wrap_what_the_dispatcher_misses(self) -> None:
        group, graph = self._c10d.ProcessGroup, self._torch.cuda.CUDAGraph
        self._patches.wrap(group, torch_internals.START_COALESCING, self._start_coalescing)
        self._patches.wrap(group, torch_internals.END_COALESCING, self._end_coalescing)
        self._patches.wrap(group, "abort", self._abort)
        self._patches.wrap(graph, "capture_begin", self._capture_begin)
        self._patches.wrap(graph, "capture_end", self._capture_end)
        if nccl := getattr(self._c10d, "ProcessGroupNCCL", None):
            self._patches.wrap(nccl, "register_mem_pool", self._register_pool)

    def _create(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with self._lock:
            watched = self._start_hooks()
        made = original(*arguments, **named)
        with boundary("a process group's collectives may be numbered wrongly"), self._lock:
            given = inspect.signature(original).bind(*arguments, **named).arguments
            if watched and isinstance(group := made[0], self._c10d.ProcessGroup):
                members = list(given["global_ranks_in_group"]) or list(range(group.size()))
                label = self._announce(group, members, str(given["backend"]))
                self._hooks.group_created(group.group_name.encode(), label.encode())
        return made

    def _announce(self, group: Any, members: list[int], backend: str) -> str:
        """Note a group, unless that has been done. Returns its label."""
        name = group.group_name
        if name in self._labels:
            return self._labels[name]
        self._uses[name] += 1
        label = self._labels[name] = name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"
        self._tracker.note(GroupRow(label, pack_members(members), backend, group.group_desc, clock.now()))
        if "nccl" in backend and _registers_every_segment():
            self._tracker.note(RegisteredRow("all"))
        new_backend = self._torch.__version__ >= "2.16.dev0" or os.environ.get("TORCH_DIST_USE_NCCL2") == "1"
        if "nccl" in backend and new_backend:  # It registers private pools without being asked.
            self._tracker.note(RegisteredRow("private"))
        if backend != "fake":
            with optional("noting where the ranks met"):
                if rendezvous := rendezvous_of(self._torch.distributed, group.get_group_store()):
                    self._tracker.note(*info_rows(rendezvous=rendezvous))
            self._tracker.note(*info_rows(rank=members[group.rank()]))
        return label

    def _unregister(self, original: Callable[..., Any], *name: str) -> Any:
        with optional("noting the error for which a group is destroyed"):
            self._note_error(sys.exception())
        with self._lock:
            for gone in name or list(self._labels):
                if label := self._labels.pop(gone, None):
                    self._tracker.note(DestroyedRow(label, clock.now()))
        return original(*name)

    def _note_error(self, error: BaseException | None) -> None:
        """Wait a moment for the note to be written. Once the group is gone the others fail, and this rank is killed."""
        if self._labels and (notes := self._whereabouts.raised(clock.now(), error)):
            self._last_words.append((notes, written := threading.Event()))
            written.wait(_LONGEST_WAIT_S)

    def _start_coalescing(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        result = original(*arguments, **named)
        self._hooks.coalescing(0)
        return result

    def _end_coalescing(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._hooks.coalescing(1)
        work = None
        try:
            return (work := original(*arguments, **named))
        finally:
            with optional("timing coalesced collectives"):
                self._torch.ops._gpuviz.coalescing_ended(work and work.boxed())

    def _abort(self, original: Callable[..., Any], group: Any) -> Any:
        self._hooks.group_aborted(self._labels.get(group.group_name, "").encode())
        return original(group)

    def _capture_begin(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._hooks.count_capture(1)
        try:
            return original(*arguments, **named)
        except BaseException:
            self._hooks.count_capture(-1)
            raise

    def _capture_end(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        try:
            return original(*arguments, **named)
        finally:
            self._hooks.count_capture(-1)

    def _register_pool(self, original: Callable[..., Any], backend: Any, pool: Any, *more: Any, **named: Any) -> Any:
        result = original(backend, pool, *more, **named)
        self._tracker.note(RegisteredRow(str(tuple(pool.id))))
        return result
