"""Tells which out-of-memory errors were not caught, and which have been fixed since."""

from __future__ import annotations

from gpuviz.core import NEVER
from gpuviz.session.cache import Lag
from gpuviz.session.tables.rows import Oom, Range
from gpuviz.session.tables.versions import Table
from gpuviz.session.trace import Trace
from gpuviz.units import SECOND

from .attribution.owners import owners_of
from .blocks.lifetimes import allocated_after, blocks_between

SETTLES_WITHIN = 5 * SECOND


def settles_at(oom: Oom) -> int:
    """What is recorded until then still describes the OOM. A later run in the same notebook does not."""
    return oom.time + SETTLES_WITHIN


def _ended_cells(trace: Trace) -> list[Range]:
    return [span for span in trace.notes.ranges.values() if span.kind == "cell" and span.end]


def _ran_at(cell: Range, time: int) -> bool:
    return cell.start <= time <= (cell.end or 0)


def _was_survived(trace: Trace, oom: Oom) -> bool:
    if trace.notes.info.get("succeeded") or any(_ran_at(cell, oom.time) for cell in _ended_cells(trace)):
        return True
    return allocated_after(trace, oom.device, oom.time)


def fatal_ooms(trace: Trace, device: int) -> list[Oom]:
    """The OOMs that the program did not catch, latest first. An uncaught error belongs to the last OOM before it."""
    every = trace.notes.ooms
    fatal = {max((oom for oom in every if oom.time <= time), default=None) for time in trace.notes.fatal}
    ooms = [oom for oom in every if oom.device == device][::-1]
    fatal.update(last for last in ooms[:1] if not _was_survived(trace, last))
    return [oom for oom in ooms if oom in fatal]


def failed_cells(trace: Trace, *, before: int) -> list[Range]:
    """The cells that an error ended before that time. An old file shows only those that ran out of memory."""
    cells = [cell for cell in _ended_cells(trace) if (cell.end or 0) < before]
    return [cell for cell in cells if cell.failed or any(_ran_at(cell, time) for time in trace.notes.fatal)]


def _got_through(trace: Trace, cell: Range) -> bool:
    """Whether a cell shows that the job fits.

    Training is often stopped by hand, so two steps are enough: the second has the optimizer's state.
    """
    before, by_its_end = trace.notes.steps.rows["time"].searchsorted([cell.start, cell.end or NEVER])
    return bool(not cell.failed or by_its_end - before >= 2)


def fixed_in(trace: Trace, oom: Oom) -> Range | None:
    """A later cell that ran the failed line or module again without an OOM."""
    owners, latest = owners_of(trace), max(each.time for each in trace.notes.ooms)
    cells = [cell for cell in _ended_cells(trace) if cell.start > latest and _got_through(trace, cell)]

    def key(number: int) -> object:
        """Identify a line by what it assigns to, since an edit moves it to another cell and may change its numbers."""
        owner = owners[number]
        return owner.module, owner.phase, owner.code.partition("(")[0]

    def ran_it(cell: Range) -> bool:
        blocks = blocks_between(trace, oom.device, cell.start, cell.end or NEVER, to_their_ends=False, changing=True)
        return key(oom.owner) in map(key, set(blocks["owner"][blocks["allocated_at"] > cell.start].tolist()))

    def search() -> Range | None:
        return next(filter(ran_it, cells), None)

    # Events after the last of these cells cannot change the answer.
    lag = Lag(Table.EVENTS, renew_on=min(trace.last_event, max((cell.end or 0 for cell in cells), default=0)))
    return trace.cache.get((fixed_in, oom), search, reads=Table.NAMES, given=cells, lag=lag)
