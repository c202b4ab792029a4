"""Finds host memory that grows from step to step: in /dev/shm, in the job's heap, or in its child processes."""

from __future__ import annotations

from collections.abc import Container, Iterator

import numpy as np

from gpuviz.analysis.attribution.loops import FEWEST, MOST_LOOPS, Loop, numbered_steps
from gpuviz.analysis.attribution.owners import cells_at, owners_of
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.core import CPU, NEVER
from gpuviz.core.array_types import Sizes, Times
from gpuviz.session.tables.host_rows import ChildSample, HostSample
from gpuviz.session.tables.series import UNKNOWN, Samples
from gpuviz.session.trace import Trace
from gpuviz.units import GIB, KIB, MIB, counted, format_size

from .growth import Growth, steady_growth

_SMALLEST_GROWTH = 128 * MIB  # For each process whose heap grows, and for /dev/shm.
_SMALLEST_COPY = 48 * MIB  # For each worker. Python's own objects account for less.
_SMALLEST_SHARE = 0.05  # Of the heap.
_SLOW, _SMALLEST_SLOW_GROWTH = 128 * KIB, GIB  # Growth of less than this a step must add up to that.
_OURS_PER_EVENT, _MOST_OURS = 200, 512 * MIB  # gpuviz's own buffers, and those of a reader in the job, fill up too.
_PERIODS_UNSAMPLED = 1.5
# glibc's malloc can add one freed tensor to a new worker's heap with each batch, for some 130 batches. A tensor above
# its largest mmap threshold never comes from the heap.
_WARM_UP_BATCHES, _LARGEST_FROM_THE_HEAP = 200, 32 * MIB
_MORE_THAN_A_BATCH = 1.5
_MOSTLY = 0.5
_CLONE = "Keep a .clone() of the part that you need"


def host_loops(trace: Trace, *, ran_out: bool = False) -> list[Loop]:
    """Each cell's steps. With no steps, a DataLoader's batches stand in, unless the loop only loads them."""
    whole, fetches = numbered_steps(trace, NEVER - 1), trace.notes.fetches.rows["time"]
    feeds_a_model = len(trace.notes.calls) >= _MOSTLY * len(fetches) and not trace.notes.removed("fetches")
    if len(whole.moments) < FEWEST and (ran_out or feeds_a_model):
        whole = Loop.of_every_step(fetches, False)
    cuts = np.flatnonzero(np.diff(cells_at(trace.notes, whole.moments))) + 1
    parts = zip(np.split(whole.moments, cuts), np.split(whole.numbers, cuts), strict=True)
    return [Loop(ends, whole.trains, numbers - numbers[0]) for ends, numbers in parts if len(ends) > 1][-MOST_LOOPS:]


def _throughout(rows: Samples[HostSample], start: int, end: int) -> Samples[HostSample]:
    """A sample is noted only when a figure changes. So the last one holds until the last that was surely taken."""
    rows = np.concatenate([rows, rows[-1:]])
    period = int(np.median(np.diff(rows["time"][:-1]))) if len(rows) > 2 else 0
    rows["time"][-1:] = end - _PERIODS_UNSAMPLED * period
    rows["time"] = np.maximum.accumulate(rows["time"].clip(start))
    return rows


def _matters(growth: Growth, least: float) -> bool:
    return growth.bytes >= max(least, _SMALLEST_SLOW_GROWTH if growth.per_step < _SLOW else 0)


def _pace(growth: Growth) -> str:
    return f"{format_size(growth.per_step)} a step, {format_size(growth.bytes)} in {counted(growth.steps, 'step')}"


def steps_left(trace: Trace, time: int, per_step: float, since: int) -> int | None:
    """Until host memory runs out. Other ranks on the machine may leak as well, which shows in what is free."""
    if not (last := trace.notes.host.at(time)) or not (first := trace.notes.host.at(since)):
        return None
    before, after = np.searchsorted(trace.notes.steps.rows["time"], [first.time, last.time])
    fall = (first.free - last.free) / (after - before) if after > before else 0
    return int(last.free / max(min(fall, per_step * trace.world_size), per_step, 1))


def outlook(left: int | None, what: str = "Host memory runs out") -> str:
    return f"{what} in about {counted(left, 'more step')}." if left else ""


def held_by(holders: str | None, otherwise: str) -> str:
    if not holders:
        return otherwise
    return f"The memory is held by {holders}. " + (f"{_CLONE}." if "(a view of " in holders else otherwise)


class _Search:
    def __init__(self, trace: Trace, loop: Loop, *, ran_out: bool) -> None:
        self._trace, self._loop, self._ran_out = trace, loop, ran_out
        self._start, self._end = int(loop.moments[0]), int(loop.moments[-1])
        self._host = _throughout(trace.notes.host.between(self._start, self._end), self._start, self._end)
        children = trace.notes.children.rows
        self._children = children[(children["time"] >= self._start) & (children["time"] <= self._end)]

    def _growth(self, times: Times, values: Sizes) -> Growth | None:
        return steady_growth(times, values, self._loop, ran_out=self._ran_out)

    def _left(self, growth: Growth) -> int | None:
        return 0 if self._ran_out else steps_left(self._trace, self._end, growth.per_step, self._start)

    def _was_freed(self, column: str, growth: Growth) -> bool:
        """Whether a later cell has given most of it back."""
        notes = self._trace.notes
        ends = [
            span.end for span in notes.ranges.values() if span.kind == "cell" and span.end and span.start > self._end
        ]
        later = notes.host.between(self._end, max(ends, default=self._end))[column]
        later = later[later != UNKNOWN]
        return bool(ends and len(later) and self._host[column].max() - later[-1] > _MOSTLY * growth.bytes)

    def _finding(
        self, cause: str, sentences: list[str], growth: Growth, left: int | None, details: Details, loader: int = 0
    ) -> Finding:
        rate, owner = max(round(growth.per_step), 1), owners_of(self._trace)[loader] if loader > 0 else None
        details = Details(bytes_per_step=rate, held=growth.bytes, steps=growth.steps, steps_left=left) | details
        message = " ".join(filter(None, sentences))
        return Finding("leak", message, [self._trace.rank], self._end, cause, rate, owner, details=details)

    def _own(self) -> Details:
        return Details(process="main", pid=self._trace.header.get("pid"))

    def shared(self) -> Iterator[Finding]:
        """It goes by what this process has mapped, since other jobs use /dev/shm too."""
        rows: Samples[HostSample] = self._host[self._host["mapped"] != UNKNOWN]
        growth = self._growth(rows["time"], rows["mapped"])
        if not growth or not _matters(growth, _SMALLEST_GROWTH):
            return
        loaders = self._children["loader"][self._children["loader"] > 0]
        loader, last = int(np.bincount(loaders).argmax()) if len(loaders) else 0, rows[-1]
        left, what = self._left(growth), "Host memory runs out"
        until_full = int((last["shared_limit"] - last["shared"]) / growth.per_step)
        if last["shared_limit"] != UNKNOWN and until_full <= (left or 0):
            left, what = until_full, "/dev/shm is full"
        owners, cause = owners_of(self._trace), "The loop keeps tensors that another process sent to it."
        if (self._children["loader"] != UNKNOWN).any():
            cause = f"The loop keeps batches, or views of batches, from the DataLoader{at_place(owners[loader])}."
        advice = held_by(owners.held_by(loader, self._end) if loader else None, f"{_CLONE}, and not the batch.")
        opening = f"Shared memory (/dev/shm) in the main process grows by {_pace(growth)}."
        found = self._finding(
            "shared", [opening, cause, outlook(left, what), advice], growth, left, self._own(), loader
        )
        found.culprit, found.is_over = loader or None, self._was_freed("mapped", growth)
        yield found

    def _is_fragmentation(self) -> bool:
        """Whether most of what the heap gained is memory that the job has freed and malloc keeps."""
        rows = self._host[self._host["malloc_free"] != UNKNOWN]
        if len(rows) < 2:
            return False
        early, *_, late = np.array_split(rows, min(len(rows), 3))
        # A step's own tensors move from free to in use and back, so each end is judged with the least in use.
        before, after = (part[(part["anonymous"] - part["malloc_free"]).argmin()] for part in (early, late))
        return bool(after["malloc_free"] - before["malloc_free"] > _MOSTLY * (after["anonymous"] - before["anonymous"]))

    def heap(self, explained: int) -> Iterator[Finding]:
        """`explained` is the bytes a step of leaks that were found among CPU tensors and pinned blocks."""
        if not (self._loop.trains or self._ran_out):  # Inference is meant to collect its results on the host.
            return
        trace, rows = self._trace, self._host
        column = "resident" if UNKNOWN in rows["anonymous"] else "anonymous"
        if not (growth := self._growth(rows["time"], rows[column])) or explained > _MOSTLY * growth.per_step:
            return
        ours = min(sum(trace.totals(device).events for device in trace.devices) * _OURS_PER_EVENT, _MOST_OURS)
        if not _matters(growth, max(_SMALLEST_GROWTH + ours, _SMALLEST_SHARE * rows[column][-1])):
            return
        advice = "Look for what the loop keeps, such as batches or outputs in a list. "
        if trace.has(CPU):
            advice += "No line's CPU tensors grow that fast, so look at NumPy arrays and Python objects."
        else:
            advice += "If those are tensors, recording with --cpu (cpu=True) names their line."
        opening, left = f"Host memory of the main process grows by {_pace(growth)}.", self._left(growth)
        if self._is_fragmentation():
            if left is None or left > self._loop.last:  # It slows down, so it matters only if the limit is near.
                return
            advice = (
                "Most of that is freed memory which malloc cannot reuse. Set MALLOC_MMAP_THRESHOLD_=1048576, and keep "
                "numbers and not small tensors from step to step."
            )
        found = self._finding("host", [opening, outlook(left), advice], growth, left, self._own())
        found.is_over = self._was_freed(column, growth)
        yield found

    def _is_restarted(self, rows: Samples[ChildSample]) -> bool:
        """Workers give all their memory back when they end, so an epoch that has fitted once will fit again."""
        every = self._children[(self._children["loader"] != UNKNOWN) & (self._children["group"] != rows["group"][0])]
        for group in np.unique(every["group"]).tolist():
            first, last = every["time"][every["group"] == group][[0, -1]]
            if last < rows["time"][0] and np.ptp(self._loop.step_at(np.array([first, last]))) > 1:
                return True
        return False

    def children(self, recorded: Container[int | None]) -> Iterator[Finding]:
        """Those whose pids are `recorded` have recordings of their own."""
        every = self._children
        # A group that ended before the loop did has freed its memory. The last sample may have just missed one.
        latest = every["time"] >= np.unique(every["time"])[-2:].min(initial=NEVER)
        for group in np.unique(every["group"][latest]).tolist():
            rows = every[every["group"] == group]
            rows, is_loader = rows[rows["processes"] == rows["processes"].max()], rows["loader"][0] != UNKNOWN
            is_gone = self._loop.step_at(rows["time"][-1:])[0] < _MOSTLY * self._loop.last
            if (
                group not in recorded
                and not is_gone
                and (self._ran_out or not (is_loader and self._is_restarted(rows)))
            ):
                yield from self._of_group(rows, is_loader=bool(is_loader))

    def _warm_up(self, rows: Samples[ChildSample], growth: Growth) -> str | None:
        """Whether malloc's warm-up is the "likely" cause of workers' growth, or a "possible" one, or ruled out."""
        notes, (first, last), count = self._trace.notes, rows["time"][[0, -1]].tolist(), int(rows["processes"][0])
        steps = max(int(np.ptp(self._loop.step_at(np.array([first, last])))), 1)
        batches = max(int(np.ptp(np.searchsorted(notes.fetches.rows["time"], [first, last]))), steps)
        per_batch, to_come = growth.per_step * steps / batches, _WARM_UP_BATCHES * count - batches
        if self._ran_out or to_come <= 0 or per_batch > _LARGEST_FROM_THE_HEAP:
            return None
        if per_batch * to_come > self._host["free"][-1]:
            return "possible"
        # A loader that pins has its batches mapped only for a moment. They are no larger than the rise in /dev/shm,
        # which other jobs add to, and no larger than what this one has pinned.
        rise = self._host["shared"].max() - notes.host.rows["shared"].min()
        batch = max(self._host["mapped"].max(), 0) or min(rise, notes.pinned.rows["peak_held"].max(initial=0))
        return "possible" if per_batch > _MORE_THAN_A_BATCH * batch else "likely"

    def _of_group(self, rows: Samples[ChildSample], *, is_loader: bool) -> Iterator[Finding]:
        last = ChildSample(*rows[-1].tolist())
        loader, count, noise = max(last.loader or 0, 0), last.processes, _SMALLEST_SHARE * last.anonymous
        who, place = f"child process {last.largest}", at_place(owners_of(self._trace)[loader])
        if is_loader:
            who = f"the {counted(count, 'worker') if count > 1 else 'worker'} of the DataLoader{place}"
        details = Details(process="workers" if is_loader else "child", pid=last.largest)
        copied = self._growth(rows["time"], rows["private"] - rows["anonymous"])
        gained = self._growth(rows["time"], rows["anonymous"])
        gained = gained if gained and _matters(gained, max(count * _SMALLEST_GROWTH, noise)) else None
        warm_up = self._warm_up(rows, gained) if gained and is_loader else None
        is_copying = copied and _matters(copied, max(count * _SMALLEST_COPY, _SMALLEST_GROWTH, noise))
        if gained and warm_up != "likely" and not (warm_up and is_copying):
            advice = (
                "Look for what the dataset or a transform keeps, such as a cache, of which each worker has its own."
            )
            opening, left = f"Host memory of {who} grows by {_pace(gained)}.", self._left(gained)
            doubt = f"This may be malloc's warm-up, which ends within {_WARM_UP_BATCHES} batches for each worker."
            sentences = [opening, doubt if warm_up else outlook(left), advice if is_loader else ""]
            found = self._finding("host", sentences, gained, left, details | Details(copy_on_write=False), loader)
            found.is_over = bool(warm_up)
            yield found
        elif copied and is_copying:
            inherited, left = max(last.anonymous - last.private, 0), self._left(copied)
            left = left if left is not None and left * copied.per_step < inherited else None
            what = "Each worker copies the dataset" if is_loader else "The child copies its parent's memory"
            sentences = [
                f"Host memory of {who} grows by {_pace(copied)}.",
                f"{what} page by page, because reading a Python object writes to its reference count (copy-on-write).",
                outlook(left) if left is not None else f"Up to {format_size(inherited)} more can be copied.",
                "Store the data in NumPy arrays, tensors or Arrow tables, not in lists or dicts of Python objects.",
            ]
            yield self._finding("host", sentences, copied, left, details | Details(copy_on_write=True), loader)


def host_leaks(
    trace: Trace, *, explained: int = 0, recorded: Container[int | None] = (), ran_out_at: int | None = None
) -> list[Finding]:
    """The latest leak of each sort. A job that `measure` ran keeps the GPU's overflow on the host, and has none."""
    if not len(trace.notes.host) or trace.notes.info.get("measured"):
        return []
    found: dict[object, Finding] = {}
    loops = host_loops(trace, ran_out=ran_out_at is not None)
    fatal = next((loop for loop in reversed(loops) if loop.moments[0] < (ran_out_at or 0)), None)
    for loop in loops:
        search = _Search(trace, loop, ran_out=loop is fatal)
        for each in (*search.shared(), *search.heap(explained), *search.children(recorded)):
            found[each.cause, each.details["process"]] = each
    return sorted(found.values(), key=lambda finding: -(finding.bytes or 0))
