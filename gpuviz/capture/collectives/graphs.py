"""Follows CUDA graphs: pauses event polling during a capture, and gives captured collectives a row at each replay."""

from __future__ import annotations

import weakref
from collections.abc import Callable
from types import ModuleType, SimpleNamespace
from typing import Any

from gpuviz.capture.patches import Patches
from gpuviz.diagnostics import optional


class _Captured:
    """Owns a `Graph` of shim/graphs.h."""

    def __init__(self, hooks: SimpleNamespace) -> None:
        self._free, self.handle, self.calls = hooks.graph_freed, hooks.graph_begins(), 0

    def __del__(self) -> None:
        if self.handle:
            self._free(self.handle)


class Graphs:
    def __init__(self) -> None:
        self._captures, self._replays = Patches("graph_capture"), Patches("graph_replays")
        self._known: weakref.WeakKeyDictionary[Any, _Captured] = weakref.WeakKeyDictionary()
        self.has_replayed_an_older_graph = False

    @property
    def sees_captures(self) -> bool:
        return not self._captures.is_off

    def watch(self, torch: ModuleType, hooks: SimpleNamespace) -> None:
        """torch.compile and `make_graphed_callables` use these same methods."""
        self._hooks, graph = hooks, torch.cuda.CUDAGraph
        self._follows_replays = self.sees_captures and not self._replays.is_off and hasattr(hooks, "graph_begins")
        self._captures.wrap(graph, "capture_begin", self._capture_begin)
        self._captures.wrap(graph, "capture_end", self._capture_end)
        if self._follows_replays:
            self._replays.wrap(graph, "replay", self._replay)

    def undo(self) -> None:
        self._captures.undo()
        self._replays.undo()
        self._known.clear()

    def _capture_begin(self, original: Callable[..., Any], graph: Any, *arguments: Any, **named: Any) -> Any:
        self._hooks.count_capture(1)
        try:
            result = original(graph, *arguments, **named)
        except BaseException:
            self._hooks.count_capture(-1)
            raise
        if self._follows_replays:
            with optional("following a graph's capture"):
                self._known[graph] = _Captured(self._hooks)
        return result

    def _capture_end(self, original: Callable[..., Any], graph: Any, *arguments: Any, **named: Any) -> Any:
        try:
            return original(graph, *arguments, **named)
        finally:
            self._hooks.count_capture(-1)
            if (captured := self._find(graph)) and captured.handle:
                captured.calls = self._hooks.graph_ends(captured.handle)

    def _find(self, graph: Any) -> _Captured | None:
        try:
            return self._known.get(graph)
        except TypeError:  # A subclass can make its instances unhashable.
            return None

    def _replay(self, original: Callable[..., Any], graph: Any, *arguments: Any, **named: Any) -> Any:
        captured, is_launched = self._find(graph), False
        if not (captured and captured.calls):
            self.has_replayed_an_older_graph |= captured is None
            return original(graph, *arguments, **named)
        self._hooks.replay_begins(captured.handle)
        try:
            result, is_launched = original(graph, *arguments, **named), True
        finally:
            self._hooks.replay_ends(is_launched)
        return result
