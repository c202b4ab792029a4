"""Finds the graph node behind a line of Inductor's generated Python, from the comments that Inductor writes.

The comments are used because they are also there when the code comes from Inductor's cache, and no graph is built.
"""

from __future__ import annotations

import re
from collections.abc import Iterable

from .nodes import NodeSource, Sources

FILE_NAME = re.compile(r"/c[a-z2-7]{50,52}\.py$")
_COMMENT = re.compile(r"\s+# .*Source Nodes: \[(.*?)\]")
_ALLOCATION = re.compile(r"\s*\w+ = empty_strided")
_UNCOMMENTED_KERNEL = re.compile(r"\s*cpp_")


class InductorCode:
    def __init__(self, lines: list[str], graphs: Iterable[Sources]) -> None:
        """`graphs` are those that the code may come from. The ones that have most of its nodes are used."""
        self._lines = lines
        self._comments = {n: found[1].split(", ") for n, line in enumerate(lines) if (found := _COMMENT.match(line))}
        names = {name for comment in self._comments.values() for name in comment}
        scored = [(len(names & graph.keys()), graph) for graph in graphs]
        best = max((score for score, _ in scored), default=0)
        self._graphs = [graph for score, graph in scored if score == best and 3 * score > len(names)]

    def _node_names(self, index: int) -> list[str]:
        """The nodes that may have made the line's tensor, most likely first. Comments list them in order of use."""
        if not _ALLOCATION.match(self._lines[index]):  # The line itself calls an operator.
            return self._comments.get(max((n for n in self._comments if n < index), default=-1), [])[::-1]
        following = min((n for n in self._comments if n > index), default=-1)
        names = self._comments.get(following, [])
        is_its_input = any(_UNCOMMENTED_KERNEL.match(line) for line in self._lines[index:following])
        return names if is_its_input else names[::-1]

    def source_of(self, line: int) -> NodeSource | None:
        """None if the node is unknown, or if several graphs fit this code and disagree about it."""
        for name in self._node_names(line - 1) if 0 < line <= len(self._lines) else ():
            if sources := {graph[name] for graph in self._graphs if name in graph}:
                return sources.pop() if len(sources) == 1 else None
        return None
