"""Rebuilds the stack of an event in a profiler trace from the ranges that enclose it."""

from __future__ import annotations

import re
from collections.abc import Iterator
from typing import Any

from gpuviz.formats.read.builder import MOST_FRAMES, Names, text
from gpuviz.session.tables.rows import Frame

from .shapes import describe

Event = dict[str, Any]
_FUNCTION = re.compile(r"(.*)\((\d{1,9})\): (.*)")  # The line is the function's first, not the current one.


class Stacks:
    def __init__(self, names: Names, ranges: list[Event]) -> None:
        self._names = names
        self._by_thread: dict[Any, list[Event]] = {}
        for event in sorted((e for e in ranges if "dur" in e), key=lambda event: (event["ts"], -event["dur"])):
            self._by_thread.setdefault(event.get("tid"), []).append(event)
        self._known: dict[tuple[str, ...], int] = {}

    def _enclosing(self, events: list[Event]) -> Iterator[tuple[int, list[Event]]]:
        """Each event's index, with the ranges around it, outermost first."""
        threads: dict[Any, tuple[list[Event], list[int]]] = {}
        for index in sorted(range(len(events)), key=lambda index: events[index]["ts"]):
            thread, time = events[index].get("tid"), events[index]["ts"]
            ranges, (enclosing, begun) = self._by_thread.get(thread, []), threads.setdefault(thread, ([], [0]))
            while begun[0] < len(ranges) and ranges[begun[0]]["ts"] <= time:
                enclosing.append(ranges[begun[0]])
                begun[0] += 1
            enclosing[:] = [event for event in enclosing if event["ts"] + event["dur"] >= time][-2 * MOST_FRAMES :]
            yield index, enclosing

    def note_shapes(self, reports: list[Event], owners: list[int], sizes: list[int], *, on_gpu: bool) -> None:
        for index, enclosing in self._enclosing(reports):
            if sizes[index] > 0 and owners[index]:
                self._names.shape(owners[index], sizes[index], *describe(enclosing, sizes[index], on_gpu=on_gpu))

    def owners(self, events: list[Event]) -> list[int]:
        owners = [0] * len(events)
        for index, enclosing in self._enclosing(events):
            if (names := tuple(text(event["name"]) for event in enclosing)) not in self._known:
                self._known[names] = self._owner(names)
            owners[index] = self._known[names]
        return owners

    def _owner(self, names: tuple[str, ...]) -> int:
        frames, modules, operator, phase = [], [], None, None
        for name in names:
            if name.startswith("nn.Module: "):
                modules.append(name.removeprefix("nn.Module: "))
                phase = phase or "forward"
            elif function := _FUNCTION.fullmatch(name):
                # The profiler drops "site-packages/" from paths, but that is how torch's frames are recognised.
                file = f"site-packages/{function[1]}" if function[1].startswith("torch/") else function[1]
                frames.append(Frame(file, int(function[2]), function[3]))
            elif name.startswith("autograd::engine::evaluate_function: "):
                operator, phase = name.partition(": ")[2], "backward"
            elif name.startswith("Optimizer.step#"):
                phase = "optimizer"
            elif name.startswith(("aten::", "c10d::")):
                operator = operator or name
        frames += [Frame("", 0, operator)] if operator else []
        return self._names.owner(frames, modules[-1] if modules else None, phase)
