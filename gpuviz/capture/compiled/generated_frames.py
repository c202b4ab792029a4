"""Notes the module and line behind each frame of generated code that has allocated."""

from __future__ import annotations

import functools
import linecache
import re
import sys
from collections import deque
from collections.abc import Callable
from types import ModuleType
from typing import Any

import wrapt

from gpuviz.capture import torch_internals
from gpuviz.capture.patches import Patches
from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.referrers.objects import scan_for, subclasses
from gpuviz.capture.source import Source
from gpuviz.diagnostics import optional
from gpuviz.session.tables.rows import CompiledRow, FrameRow

from . import inductor_code
from .nodes import NodeSource, Sources, is_backward, sources_in

_MOST_GRAPHS = 256
_FX_FILE, _ASSIGNED_NAME = "<eval_with_key>", re.compile(r"\s*(\w*)")


class CompiledCode(Source):
    def __init__(self, torch: ModuleType) -> None:
        self._torch, self._patches, self._closed = torch, Patches("compile_functions"), False
        self._forward: deque[Sources] = deque(maxlen=_MOST_GRAPHS)
        self._backward: deque[Sources] = deque(maxlen=_MOST_GRAPHS)
        self._frames_seen = 0
        self._lookup_in = functools.lru_cache(_MOST_GRAPHS)(self._read_file)
        self._waiting: dict[torch_internals.Method, Callable[..., Any]] = {
            torch_internals.DYNAMO_GRAPH: self._dynamo_compiles,
            torch_internals.INDUCTOR_GRAPH: self._inductor_compiles,
        }
        if self._patches.is_off:
            return
        if torch_internals.DYNAMO_GRAPH.module in sys.modules:  # A model may be waiting for its first call.
            self._watch_compilers()
        for name in torch_internals.COMPILE_WRAPPERS:
            self._patches.wrap(getattr(torch, name, None), "__init__", self._compile_is_called)

    def _compile_is_called(self, original: Callable[..., Any], *arguments: Any, **named: Any) -> Any:
        with optional("watching torch.compile"):
            self._watch_compilers()
        return original(*arguments, **named)

    def _watch_compilers(self) -> None:
        """This adds an import hook, so it is put off until the job may compile."""
        while self._waiting:
            hook, around = self._waiting.popitem()
            wrapt.register_post_import_hook(functools.partial(self._wrap, hook, around), hook.module)

    def _wrap(self, hook: torch_internals.Method, around: Callable[..., Any], module: ModuleType) -> None:
        if not self._closed:
            self._patches.wrap(getattr(module, hook.owner, None), hook.name, around)

    def _dynamo_compiles(self, original: Callable[..., Any], output: Any, gm: Any, *others: Any, **named: Any) -> Any:
        with optional("reading Dynamo's graph"):
            self._forward.append(sources_in(gm.graph))
        return original(output, gm, *others, **named)

    def _inductor_compiles(self, original: Callable[..., Any], lowering: Any, *others: Any, **named: Any) -> Any:
        with optional("reading Inductor's graph"):
            if lowering.is_backward:
                self._backward.append(sources_in(lowering.module.graph))
        return original(lowering, *others, **named)

    def _read_file(self, file: str) -> Callable[[int], NodeSource | None]:
        """A function from a line number in this generated file to the source of its node."""
        lines = linecache.getlines(file)
        if not file.startswith(_FX_FILE):
            return inductor_code.InductorCode(
                lines, list(self._backward if is_backward(file) else self._forward)
            ).source_of
        # Other backends run a graph as Python code, with one line for each node.
        modules = scan_for(subclasses(self._torch.fx.GraphModule))
        graph = next((each.graph for each in modules if type(each).forward.__code__.co_filename == file), None)
        sources = sources_in(graph) if graph else {}
        names = [found[1] for line in lines if (found := _ASSIGNED_NAME.match(line))]
        return lambda line: sources.get(names[line - 1])

    def _row(self, frame: FrameRow) -> CompiledRow | None:
        if frame.file.startswith(_FX_FILE) or inductor_code.FILE_NAME.search(frame.file):
            with optional("reading generated code"):
                if source := self._lookup_in(frame.file)(frame.line):
                    return CompiledRow(frame.number, source.module_path, source.frames, is_backward(frame.file))
        return None

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        frames = pipeline.names.frames
        first, self._frames_seen = self._frames_seen + 1, len(frames)
        rows = [
            row for number in range(first, len(frames) + 1) if number in frames and (row := self._row(frames[number]))
        ]
        files = {file for row in rows for file, *_ in row.stack}
        pipeline.note([*rows, *(pipeline.cells.name_files(files) if rows and pipeline.cells else [])])

    def close(self) -> None:
        self._closed = True
        self._patches.undo()
        self._forward.clear()
        self._backward.clear()
        self._lookup_in.cache_clear()

    def disown(self) -> None:
        self.close()
