"""Follows process groups, and starts the collective hooks when the first one appears."""

from __future__ import annotations

import contextlib
import inspect
import os
import sys
import threading
from collections import Counter, deque
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import wrapt

from gpuviz.capture import clock, process_changes, ranges, torch_internals
from gpuviz.capture.native.tracker import Tracker
from gpuviz.capture.patches import Patches
from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.source import Source
from gpuviz.diagnostics import boundary, optional
from gpuviz.session.tables.facts import InfoRow, info_rows
from gpuviz.session.tables.group_rows import DestroyedRow, GroupRow, RegisteredRow
from gpuviz.session.tables.members import pack_members

from . import bypassing, library, nccl_plugin
from .graphs import Graphs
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
        self._applied: list[str] = []  # The rows of process_changes.py that the hooks act on.
        self._lifetimes = Patches("group_functions")
        self._coalescing, self._graphs = Patches("coalescing"), Graphs()
        self._plugin: nccl_plugin.NcclPlugin | None = None
        self._wants_plugin = self._has_older_gpu_group = self._is_closed = False
        self._unseen: dict[str, list[str]] = {}  # The facts that were last noted.
        # torch reuses the names of destroyed groups, so each group that exists now has a unique label too.
        self._labels: dict[str, str] = {}
        self._uses: Counter[str] = Counter()
        self._whereabouts = Whereabouts()
        self._samples_stacks = not process_changes.is_off("stack_samples")
        self._last_words: deque[tuple[list[InfoRow], threading.Event]] = deque()
        if process_changes.is_off("collective_kernels"):
            self._c10d = None
            ranges.post(*info_rows(collectives_unseen=True))
        if self._c10d:
            self._lifetimes.wrap(self._c10d, torch_internals.CREATE_GROUP, self._create)
            for name in torch_internals.UNREGISTER_GROUPS:
                self._lifetimes.wrap(self._c10d, name, self._unregister)
            self._has_older_gpu_group = any(
                each.backend != "gloo" for each in torch_internals.existing_groups(self._c10d)
            )
            self._find_existing()

    def watch_nccl(self, on: bool) -> None:
        """Call this on the job's thread, which must not go on to create a communicator before the plugin is built."""
        if on == self._wants_plugin or self._is_closed:
            return
        with self._lock:
            self._wants_plugin = on
            if not on:
                self._close_plugin()
            elif not self._plugin and nccl_plugin.is_possible(self._torch):
                if self._c10d and self._start_hooks():
                    self._plugin = nccl_plugin.NcclPlugin(self._torch, self._hooks)
                else:
                    nccl_plugin.give_up("no_hooks")

    def _close_plugin(self) -> None:
        if plugin := self._plugin:
            self._plugin = None
            plugin.close()

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        while self._last_words:
            notes, written = self._last_words.popleft()
            pipeline.note(notes)
            written.set()
        has_groups = self._c10d and self._find_existing()
        if urgent and self._hooks:  # A group that has just been destroyed may have calls whose ends are not yet noted.
            self._hooks.collectives_catch_up()
        if (has_groups or self._plugin) and self._samples_stacks:
            pipeline.note(self._whereabouts.sample(clock.now()))
        if plugin := self._plugin:
            plugin.check()
            pipeline.note(ranges.take())
        pipeline.note(self._newly_unseen())

    def _newly_unseen(self) -> list[InfoRow]:
        graphs = ["older"] if self._has_older_gpu_group and self._graphs.has_replayed_an_older_graph else []
        graphs += ["foreign"] if hasattr(self._hooks, "missed_a_graph") and self._hooks.missed_a_graph() else []
        facts = {"bypassing_libraries": bypassing.loaded(), "unseen_graphs": graphs}
        changed = [InfoRow(name, found) for name, found in facts.items() if found != self._unseen.get(name, [])]
        self._unseen = facts
        return changed

    def close(self) -> None:
        self._close_plugin()
        self.disown()
        if self._hooks:
            self._hooks.collectives_stop()
            for name in self._applied:
                process_changes.undone(name)

    def disown(self) -> None:
        self._is_closed = True
        for patches in (self._lifetimes, self._coalescing, self._graphs):
            patches.undo()
        if self._plugin:
            self._plugin.disown()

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
                allowed = self._allowed()
                hooks.collectives_start(self._tracker.services(), *allowed.values())
                self._hooks = hooks
                self._applied = ["collective_kernels", *(name for name, is_on in allowed.items() if is_on)]
                self._applied += ["stack_samples"] if self._samples_stacks else []
                for name in self._applied:
                    process_changes.applied(name)
                self._wrap_what_the_dispatcher_misses()
                if not process_changes.is_off("symm_mem_kernels"):
                    self._applied.append("symm_mem_kernels")
                    process_changes.applied("symm_mem_kernels")
                    self._watch_symmetric_memory()
                    wrapt.register_post_import_hook(self._watch_symmetric_memory, torch_internals.SYMMETRIC_MEMORY)
            if not self._hooks:
                self._tracker.note(*info_rows(collectives_unseen=True))
        return self._hooks is not None

    def _watch_symmetric_memory(self, module: ModuleType | None = None) -> None:
        if not self._is_closed:
            with boundary("the collectives of symmetric memory are not recorded"):
                self._hooks.watch_symmetric_memory()

    def _allowed(self) -> dict[str, bool]:
        """What the hooks may do, in the order of `Allowed` in shim/calls.h."""
        # Polling an event is safe only if it can be paused during a graph capture.
        events = not process_changes.is_off("cuda_events") and self._graphs.sees_captures
        internals = not process_changes.is_off("nccl_internals")
        return {
            "cuda_events": events,
            "nccl_internals": internals,
            "nccl_timing": not process_changes.is_off("nccl_timing") and events and internals,
            "work_wrapper": not process_changes.is_off("work_wrapper"),
        }

    def _wrap_what_the_dispatcher_misses(self) -> None:
        group = self._c10d.ProcessGroup
        self._coalescing.wrap(group, torch_internals.START_COALESCING, self._start_coalescing)
        self._coalescing.wrap(group, torch_internals.END_COALESCING, self._end_coalescing)
        self._lifetimes.wrap(group, "abort", self._abort)
        self._graphs.watch(self._torch, self._hooks)
        if nccl := getattr(self._c10d, "ProcessGroupNCCL", None):
            self._lifetimes.wrap(nccl, "register_mem_pool", self._register_pool)

    def _create(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with self._lock:
            watched = self._start_hooks()
        with self._inside_torch():
            made = original(*arguments, **named)
        with boundary("a process group's collectives may be numbered wrongly"), self._lock:
            given = inspect.signature(original).bind(*arguments, **named).arguments
            if watched and isinstance(group := made[0], self._c10d.ProcessGroup):
                members = list(given["global_ranks_in_group"]) or list(range(group.size()))
                label = self._announce(group, members, str(given["backend"]))
                self._hooks.group_created(group.group_name.encode(), label.encode())
        return made

    @contextlib.contextmanager
    def _inside_torch(self) -> Iterator[None]:
        """Tells the plugin that what NCCL does meanwhile is no direct call."""
        count = self._hooks.inside_torch if self._plugin else lambda change: None
        count(1)
        try:
            yield
        finally:
            count(-1)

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
        if torch_internals.is_the_new_nccl(self._torch, backend):  # It registers private pools without being asked.
            self._tracker.note(RegisteredRow("private"))
        if backend != "fake":
            with optional("noting where the ranks met"):
                if rendezvous := rendezvous_of(self._torch.distributed, torch_internals.store_of(self._c10d, group)):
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
            with self._inside_torch():
                return (work := original(*arguments, **named))
        finally:
            with optional("timing coalesced collectives"):
                self._torch.ops._gpuviz.coalescing_ended(work and work.boxed())

    def _abort(self, original: Callable[..., Any], group: Any) -> Any:
        self._hooks.group_aborted(self._labels.get(group.group_name, "").encode())
        return original(group)

    def _register_pool(self, original: Callable[..., Any], backend: Any, pool: Any, *more: Any, **named: Any) -> Any:
        result = original(backend, pool, *more, **named)
        self._tracker.note(RegisteredRow(str(tuple(pool.id))))
        return result
