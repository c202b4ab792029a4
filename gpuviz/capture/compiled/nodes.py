"""Reads where each node of an FX graph came from. Only text is kept, never a tensor."""

from __future__ import annotations

import linecache
import re
from typing import Any, NamedTuple

_FRAME = re.compile(r'^ *File "(.*)", line (\d+), in (.*)\n(?: {4}(.*))?', re.MULTILINE)
_STEP = re.compile(r"\.(?!_modules\b)(\w+)|\['?([^'\]]+)'?\]|, '([^']+)'\)")
_ROOT = re.compile(r"(getattr\()*[LG]\['[^']*'\](\[\d+\])?")


class NodeSource(NamedTuple):
    module: str  # Python code that leads to the module, such as `L['self'].layers[0].mlp`.
    traceback: str

    @property
    def module_path(self) -> str | None:
        """The path from the module or function that was compiled, such as `layers.0.mlp`."""
        root = _ROOT.match(self.module)
        return ".".join(map("".join, _STEP.findall(self.module[root.end() :]))) or None if root else None

    @property
    def frames(self) -> list[tuple[str, int, str, str]]:
        return [(file, int(line), name, text[:300]) for file, line, name, text in _FRAME.findall(self.traceback)]


Sources = dict[str, NodeSource]  # By the node's name.


def is_backward(file: str) -> bool:
    """Whether generated code is a backward graph's. Inductor's first lines say so, and FX's name the tangents."""
    lines = linecache.getlines(file)
    return any("_backward'" in line for line in lines[:10]) or any("tangents_1" in line for line in lines)


def sources_in(graph: Any) -> Sources:
    """A node of a backward graph has the module and traceback of the forward node that it belongs to."""
    found = {}
    for node in graph.nodes:
        modules = node.meta.get("nn_module_stack") or node.meta.get("fwd_nn_module_stack") or {}
        if node.op.startswith("call") and (traceback := node.meta.get("stack_trace")):
            innermost = next(reversed(modules.values()), ("",))
            found[node.name] = NodeSource(str(innermost[0]), str(traceback))
    return found
