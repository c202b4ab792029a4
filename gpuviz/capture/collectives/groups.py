"""Follows process groups, and starts the collective hooks when the first one appears."""

from __future__ import annotations

import contextlib
import ctypes
import inspect
import json
import os
import sys
import threading
from collections import Counter
from collections.abc import Callable
from types import ModuleType
from typing import Any

from ...errors import say
from ...session.collectives import pack_members
from ...session.notes import Row
from ...units import SECOND
from .. import clock
from ..native import Tracker
from ..patches import Patches
from . import library

GROUP_FACTORY = "_new_process_group_helper"
_FRAMES_KEPT = 40
_LOCATE_EVERY = SECOND


def c10d_of(torch: ModuleType) -> Any:
    """None where torch was built without torch.distributed."""
    return torch.distributed.distributed_c10d if torch.distributed.is_available() else None


def _registers_every_segment() -> bool:
    names = (f"{prefix}NCCL_USE_TENSOR_REGISTER_ALLOCATOR_HOOK" for prefix in ("TORCH_", ""))
    return any(os.environ.get(name, "").lower() in ("1", "y", "yes", "t", "true") for name in names)


class Groups:
    def __init__(self, torch: ModuleType, tracker: Tracker) -> None:
        self._torch, self._tracker, self._c10d = torch, tracker, c10d_of(torch)
        self._hooks: ctypes.CDLL | None = None
        self._failed = False
        self._lock = threading.RLock()
        self._patches = Patches()
        self._labels: dict[str, str] = {}  # of the groups that exist now, by torch's name
        self._uses: Counter[str] = Counter()
        self._located_at = 0
        if self._c10d:
            self._patches.wrap(self._c10d, GROUP_FACTORY, self.create)
            self._patches.wrap(self._c10d, "_unregister_process_group", self._unregister)
            self._patches.wrap(self._c10d, "_unregister_all_process_groups", self._unregister)
            self.poll(urgent=False)

    def close(self) -> None:
        self.let_go()
        if self._hooks:
            self._hooks.gpuviz_collectives_stop()

    def let_go(self) -> None:
        self._patches.undo()

    def _note(self, *row: Any) -> None:
        """Through the tracker, which writes it out even if Python is stuck straight afterwards."""
        self._tracker.note(json.dumps(row))

    def _start(self) -> ctypes.CDLL | None:
        if self._hooks or self._failed:
            return self._hooks
        try:
            hooks = library.load(self._torch)
            if error := hooks.gpuviz_collectives_start(self._tracker.services()):
                raise RuntimeError(error.decode(errors="replace").partition("\n")[0])
        except Exception as error:
            self._failed = True
            say(f"collectives are not recorded: {error}")
            return None
        self._hooks, group, graph = hooks, self._c10d.ProcessGroup, self._torch.cuda.CUDAGraph
        self._patches.wrap(group, "_start_coalescing", self._start_coalescing)
        self._patches.wrap(group, "_end_coalescing", self._end_coalescing)
        self._patches.wrap(group, "abort", self._abort)
        self._patches.wrap(graph, "capture_begin", self._capture_begin)
        self._patches.wrap(graph, "capture_end", self._capture_end)
        self._patches.wrap(getattr(self._c10d, "ProcessGroupNCCL", object()), "register_mem_pool", self._register_pool)
        return hooks

    def create(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with self._lock:
            hooks = self._start()
        made = original(*arguments, **named)
        with contextlib.suppress(Exception), self._lock:
            given = inspect.signature(original).bind(*arguments, **named).arguments
            if hooks and isinstance(group := made[0], self._c10d.ProcessGroup):
                members = list(given["global_ranks_in_group"]) or list(range(group.size()))
                label = self._announce(group, members, str(given["backend"]))
                hooks.gpuviz_group_created(group.group_name.encode(), label.encode())
        return made

    def _announce(self, group: Any, members: list[int], backend: str) -> str:
        name = group.group_name
        if name in self._labels:  # the controller saw it first
            return self._labels[name]
        self._uses[name] += 1
        label = self._labels[name] = name if self._uses[name] == 1 else f"{name}#{self._uses[name]}"
        self._note("groups", label, pack_members(members), backend, group.group_desc, clock.now())
        if "nccl" in backend and _registers_every_segment():
            self._note("registered", "all", True)
        if "nccl" in backend and (
            self._torch.__version__ >= "2.16.dev0" or os.environ.get("TORCH_DIST_USE_NCCL2") == "1"
        ):
            self._note("registered", "private", True)  # the new backend does, unasked
        if backend != "fake":
            self._note("info", "rank", members[group.rank()])
        return label

    def _unregister(self, original: Callable[..., Any], *name: str) -> Any:
        with self._lock:
            for gone in name or list(self._labels):
                if label := self._labels.pop(gone, None):
                    self._note("destroyed", label, clock.now())
        return original(*name)

    def poll(self, *, urgent: bool) -> list[Row]:
        """Finds groups that were made before we began, or by splitting another."""
        world = self._c10d and self._c10d._world
        # Not waited for: the job's thread holds it while the hooks are built.
        if not world or not world.pg_group_ranks or not self._lock.acquire(blocking=False):
            return []
        try:
            for group, ranks in list(world.pg_group_ranks.items()) if self._start() else []:
                if isinstance(group, self._c10d.ProcessGroup) and (entry := world.pg_map.get(group)):
                    self._announce(group, sorted(ranks, key=ranks.get), str(entry[0]))
        finally:
            self._lock.release()
        if urgent and self._hooks:
            self._hooks.gpuviz_collectives_catch_up()
        return self._whereabouts()

    def _whereabouts(self) -> list[Row]:
        """The main thread's stack: it is what an absent rank is doing."""
        if (now := clock.now()) - self._located_at < _LOCATE_EVERY:
            return []
        frame, stack = sys._current_frames().get(threading.main_thread().ident or 0), list[Row]()
        while frame and len(stack) < _FRAMES_KEPT:
            stack.append([frame.f_code.co_filename, frame.f_lineno or 0, frame.f_code.co_name])
            frame = frame.f_back
        self._located_at = now
        return [["info", "where", [now, stack[::-1]]]]

    def _start_coalescing(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        result = original(*arguments, **named)
        self._tell("coalescing", 0)
        return result

    def _end_coalescing(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._tell("coalescing", 1)
        work = None
        try:
            return (work := original(*arguments, **named))
        finally:
            with contextlib.suppress(Exception):
                self._torch.ops._gpuviz.coalescing_ended(work and work.boxed())

    def _abort(self, original: Callable[..., Any], group: Any) -> Any:
        self._tell("group_aborted", self._labels.get(group.group_name, "").encode())
        return original(group)

    def _capture_begin(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        self._tell("count_capture", 1)
        try:
            return original(*arguments, **named)
        except BaseException:
            self._tell("count_capture", -1)
            raise

    def _capture_end(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        try:
            return original(*arguments, **named)
        finally:
            self._tell("count_capture", -1)

    def _register_pool(self, original: Callable[..., Any], backend: Any, pool: Any, *more: Any, **named: Any) -> Any:
        result = original(backend, pool, *more, **named)
        self._note("registered", str(tuple(pool.id)), True)
        return result

    def _tell(self, what: str, *arguments: Any) -> None:
        getattr(self._hooks, f"gpuviz_{what}")(*arguments)
