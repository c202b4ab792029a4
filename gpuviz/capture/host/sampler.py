"""Samples the host's memory on a thread of its own, so that a slow read delays neither the job nor a drain."""

from __future__ import annotations

import os
import threading
import time
from collections import deque

from gpuviz.capture import clock, process_changes
from gpuviz.capture.pipeline import Pipeline
from gpuviz.capture.source import Source
from gpuviz.cgroups import Limits
from gpuviz.diagnostics import boundary, optional
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.host_rows import HostSample
from gpuviz.session.tables.rows import Note
from gpuviz.threads import background_thread
from gpuviz.throttle import Throttle
from gpuviz.units import MIB, SECOND

from . import pages
from .children import Children
from .loaders import Loaders
from .malloc import Malloc
from .mappings import Mappings

_SHARE = 0.0025  # Of one core, for the figures that are counters. Children and mappings have shares of their own.
_PERIOD_S, _PERIOD_NEAR_THE_LIMIT_S = 0.25, 0.05
_SLOWING = 1.3  # One dear sample lengthens the period by no more than this.
_NEAR_THE_LIMIT = 0.2  # The share of the limit that is free.
_SOON_S = 2  # A job that would reach its limit in this time is near it too.
_FRESH_S = 0.1  # A reader gets no newer sample than one of this age.
_LIMITS_KEPT_S = 30
# A sample is noted if a figure has moved by both of these.
_LEAST_CHANGE, _LEAST_RELATIVE_CHANGE = 2 * MIB, 0.005
_SIZES = ("resident", "anonymous", "children", "shared")
_FREE_GRAIN = 0.01  # Of the limit. Other jobs move this figure all the time.


def _differs(old: HostSample, new: HostSample) -> bool:
    if (old.kills, old.processes, old.limit, old.total is None) != (
        new.kills,
        new.processes,
        new.limit,
        new.total is None,
    ):
        return True
    sizes = _SIZES if new.mapped is None else (*_SIZES, "mapped")
    pairs = ((getattr(old, name) or 0, getattr(new, name) or 0) for name in sizes)
    if any(abs(after - before) >= max(_LEAST_CHANGE, _LEAST_RELATIVE_CHANGE * before) for before, after in pairs):
        return True
    return abs(new.free - old.free) >= _FREE_GRAIN * new.limit


class HostSampler(Source):
    def __init__(self, loaders: Loaders) -> None:
        self._loaders, self._children, self._mappings = loaders, Children(), Mappings()
        self._malloc = Malloc()
        self._limits, self._limits_at = Limits(), time.monotonic()
        self._throttle = Throttle(_SHARE, shortest=_PERIOD_S, max_growth=_SLOWING, cost_clock=self._own_time)
        self._unsent: deque[Note] = deque()
        self._noted: HostSample | None = None
        self._latest: HostSample | None = None
        self._is_near_the_limit = False
        self._sampling, self._measuring, self._stopped = threading.Lock(), threading.Lock(), threading.Event()
        self._thread = background_thread("host", self._run)
        self._is_on = not process_changes.is_off("host_sampler")
        if self._is_on:
            process_changes.applied("host_sampler")
            self._thread.start()

    def close(self) -> None:
        self._loaders.close()
        if self._is_on:
            self._stopped.set()
            self._thread.join(1)
            process_changes.undone("host_sampler")

    def disown(self) -> None:
        self._is_on = False
        self._loaders.close()

    def forget(self) -> None:
        """Report everything again, for a recording that has just begun."""
        with self._sampling:
            self._noted = self._latest = None

    def is_filling_up(self) -> bool:
        """A job that is killed loses what was not drained."""
        return self._is_near_the_limit and bool(self._unsent)

    def drain(self, pipeline: Pipeline, *, urgent: bool) -> None:
        if self._is_on and urgent:
            with optional("sampling host memory"):
                if pipeline.wants_children:
                    pipeline.wants_children = False
                    self._sample()
                    self._measure_children(is_wanted=True)
                    self._sample()
                latest = self._latest
                if not latest or clock.now() - latest.time > _FRESH_S * SECOND or self._limits.kills() != latest.kills:
                    self._sample()
        pipeline.note([self._unsent.popleft() for _ in range(len(self._unsent))])

    def _run(self) -> None:
        with boundary("host memory is no longer sampled"):
            while not self._stopped.wait(self._wait()):
                if time.monotonic() - self._limits_at > _LIMITS_KEPT_S:
                    self._limits, self._limits_at = Limits(), time.monotonic()
                self._measure_children(is_wanted=False)
                with self._throttle.running():
                    self._sample()

    def _measure_children(self, *, is_wanted: bool) -> None:
        with self._measuring:
            if self._children.are_stale if is_wanted else self._children.are_due:
                self._unsent += self._children.measure(clock.now(), self._loaders.workers, is_wanted=is_wanted)

    def _own_time(self) -> float:
        return time.thread_time() - self._mappings.spent

    def _wait(self) -> float:
        return self._throttle.interval * (_PERIOD_NEAR_THE_LIMIT_S / _PERIOD_S if self._is_near_the_limit else 1)

    def _sample(self) -> None:
        with self._sampling:
            if not (own := pages.resident("self")):
                return
            self._children.look()
            (children, total), (shared, shared_limit) = self._children.totals(own), pages.shared_use()
            limits, (free, limit) = self._limits, self._limits.memory()
            sample = HostSample(
                clock.now(), own.total, own.anonymous, children, total, len(self._children.pids), shared, shared_limit,
                self._mappings.bytes(own.address_space), free, limit, limits.machine, limits.kills(),
            )  # fmt: skip
            # It is asked only for a sample that will be noted.
            is_noted = not self._noted or _differs(self._noted, sample)
            self._note(sample._replace(malloc_free=self._malloc.free_bytes()) if is_noted else sample)

    def _note(self, sample: HostSample) -> None:
        noted, previous, self._latest = self._noted, self._latest, sample
        fall = (previous.free - sample.free) / max(sample.time - previous.time, 1) * SECOND if previous else 0
        # A job that stays near its limit at a steady size is sampled at the usual pace.
        is_near = sample.free < _NEAR_THE_LIMIT * sample.limit and fall > _FREE_GRAIN * sample.limit
        self._is_near_the_limit = is_near or sample.free < fall * _SOON_S
        if not noted and (counter := self._limits.kill_counter):
            with optional("finding the namespace of pids"):
                self._unsent += info_rows(kill_counter=(str(counter), os.stat("/proc/self/ns/pid").st_ino))  # noqa: PTH116
        if not noted or _differs(noted, sample):
            # With the sample before it, a sudden change does not look like a slow one.
            is_sudden = noted and previous and previous is not noted and _differs(previous, sample)
            self._unsent += [previous, sample] if previous and is_sudden else [sample]
            self._noted = sample
