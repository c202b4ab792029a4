"""Divides a profiler trace's steps into their parts, by its own spans. On a GPU, the times are those of the kernels."""

from __future__ import annotations

import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gpuviz.formats.read.builder import text
from gpuviz.session.tables.step_rows import DeviceStep, Step

Event = dict[str, Any]
Times = Callable[[Event], tuple[int, int]]
OPTIMIZER_STEP = "Optimizer.step#"
_BACKWARD_NODE, _FETCH = "autograd::engine::evaluate_function: ", "enumerate(DataLoader)#"
_FORWARD_CALLS = ("nn.Module: ", "DistributedDataParallel.forward", "FullyShardedDataParallel.forward")


class _Span(NamedTuple):
    start: int
    end: int
    part: str


def _outside(spans: list[_Span], others: list[_Span]) -> list[_Span]:
    """The spans that begin in none of the others."""
    starts, ends = np.array([(0, 0), *(span[:2] for span in sorted(others))], np.int64).T
    reach = np.maximum.accumulate(ends)[np.searchsorted(starts, [span.start for span in spans], "right") - 1]
    return [span for span, until in zip(spans, reach.tolist(), strict=True) if span.start >= until]


def _node_number(event: Event) -> object:
    number = (event.get("args") or {}).get("Sequence number")
    return number if isinstance(number, int) else None


class StepParts:
    def __init__(self, spans: list[Event], launches: list[Event], device_work: list[Event], times: Times) -> None:
        """`spans` are the host's. `device_work` holds kernels and copies, which `launches` put on the GPU."""
        self._times, self._spans = times, spans
        self._stepping = {event.get("tid") for event in self._named(OPTIMIZER_STEP)}
        self._nodes = self._named(_BACKWARD_NODE)
        # Autograd runs a GPU's nodes on a thread of their own, and the CPU's on the caller's.
        self._autograd_threads = {node.get("tid") for node in self._nodes} - self._stepping
        launched_at = {event["args"].get("correlation"): times(event)[0] for event in launches if "args" in event}
        keys = ((event.get("args") or {}).get("correlation") for event in device_work)
        work = [
            (launched_at[key], times(event)[1])
            for key, event in zip(keys, device_work, strict=True)
            if key is not None and key in launched_at
        ]
        self._launched_at, ends = np.array([(0, 0), *sorted(work)], np.int64).T
        self._busy_until = np.maximum.accumulate(ends)
        # The host's times of a GPU job would charge a whole step to wherever the host synchronises.
        self._are_known = bool(work) or not (device_work or self._autograd_threads)

    def _named(self, *prefixes: str) -> list[Event]:
        return [event for event in self._spans if text(event["name"]).startswith(prefixes)]

    def _own(self, events: list[Event], part: str) -> list[_Span]:
        return [_Span(*self._times(event), part) for event in events if event.get("tid") in self._stepping]

    def _on_device(self, time: int) -> int:
        """When the GPU had finished all that the host launched before that time."""
        return max(time, int(self._busy_until[max(int(np.searchsorted(self._launched_at, time)) - 1, 0)]))

    def _marks(self) -> list[_Span]:
        """Every span that shows a part, in order."""
        on_own_threads = [event for event in self._spans if event.get("tid") in self._autograd_threads]
        operators = [event for event in on_own_threads if event.get("cat") != "python_function"]
        backward = [_Span(*self._times(event), "backward") for event in self._nodes + operators]
        loading = self._own(self._named(_FETCH), "loading")
        # Several operators may announce an autograd node's number. The last of them is the one that takes it.
        reached, takers = {_node_number(node) for node in self._nodes} - {None}, dict[object, _Span]()
        numbered = [e for e in self._spans if _node_number(e) in reached and e.get("tid") in self._stepping]
        spans = self._own(numbered, "forward")
        allowed = set(_outside(spans, backward))
        for span, event in sorted(zip(spans, numbered, strict=True), key=lambda pair: pair[0]):
            if span in allowed:
                takers[_node_number(event)] = span
        forward = [*takers.values(), *self._own(self._named(*_FORWARD_CALLS), "forward")]
        return sorted(backward + loading + _outside(forward, backward + loading))

    def _row(self, step: Step, started_at: int, marks: Sequence[_Span]) -> DeviceStep | None:
        runs = [list(run) for _, run in itertools.groupby(marks, key=lambda mark: mark.part)]
        spans = [_Span(run[0].start, max(mark.end for mark in run), run[0].part) for run in runs]
        passes = [span for span in spans if span.part != "loading"]
        if not any(span.part == "forward" for span in passes):
            return None
        spent = dict.fromkeys(("forward", "backward"), 0)
        for span, following in zip(spans, [*spans[1:], _Span(step.time, step.time, "")], strict=True):
            leads_on = (span.part, following.part) == ("forward", "backward")
            if span.part in spent:
                end = following.start if leads_on else min(span.end, following.start)
                spent[span.part] += self._on_device(end) - self._on_device(span.start)
        # A wait for a batch costs only the time in which the GPU has run out of work.
        waits = (mark for mark in marks if mark.part == "loading")
        loading = sum(max(wait.end - self._on_device(wait.start), 0) for wait in waits)
        # An optimizer that is given a closure runs the passes itself, and does its own work after them.
        ended_at, last_pass = self._on_device(step.time), min(passes[-1].end, step.time)
        optimizer = ended_at - self._on_device(max(step.start, last_pass))
        first_pass_at = self._on_device(passes[0].start)
        began = self._on_device(started_at) if started_at else first_pass_at
        forward, backward = spent["forward"], spent["backward"]
        return DeviceStep(step.time, began, ended_at, first_pass_at, forward, backward, optimizer, loading=loading)

    def of(self, steps: list[Step]) -> list[DeviceStep]:
        """A row for each of these steps whose parts the trace shows. They are in order."""
        if not self._are_known or not self._nodes:
            return []
        marks, ends = self._marks(), [0, *(step.time for step in steps)]
        edges = np.searchsorted([mark.start for mark in marks], ends).tolist()
        rows = (self._row(step, ends[n], marks[edges[n] : edges[n + 1]]) for n, step in enumerate(steps))
        return list(filter(None, rows))
