"""Explains an out-of-memory error: what the whole step needs, why it did not get it, and what makes it fit."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuviz.analysis import fatal_errors
from gpuviz.analysis.attribution.by_owner import blocks_of_row, by_owner, by_site
from gpuviz.analysis.attribution.owners import cells_at, owners_of
from gpuviz.analysis.attribution.shapes import main_tensor, tensor_of
from gpuviz.analysis.blocks.ledger import driver_at
from gpuviz.analysis.blocks.lifetimes import LIVE, Layout, layout_at
from gpuviz.analysis.fatal_errors import settles_at
from gpuviz.analysis.finding import Details, Finding, OwnerBytes, at_place
from gpuviz.analysis.prediction.advice import fixes
from gpuviz.analysis.prediction.advice.fix import Fix
from gpuviz.analysis.prediction.advice.need import Need, fix_notes
from gpuviz.analysis.prediction.allocator import limits, settings
from gpuviz.analysis.prediction.allocator.limits import Limit
from gpuviz.analysis.prediction.step.baseline import LEARNT_AFTER_AN_OOM, Basis, failed_step
from gpuviz.analysis.prediction.step.earlier_work import LeftOver
from gpuviz.core import NEVER, select
from gpuviz.core.array_types import Blocks
from gpuviz.core.simulation import segment_size
from gpuviz.session.cache import Lag
from gpuviz.session.tables.rows import Oom
from gpuviz.session.tables.versions import EVERYTHING, Table
from gpuviz.session.trace import Trace
from gpuviz.units import GIB, counted, format_size, format_sizes

from .composition import composition, largest_modules
from .outside_torch import suspects
from .unused_reserved import UnusedReserved, cure_for, unused_reserved

MOST_FATAL = OWNERS_NAMED = 3
_USUAL_OUTSIDE = GIB  # What a CUDA context and its libraries take.
_NOTABLE_OUTSIDE = 0.1  # A share of the GPU.
_RELEASE = "Run %gpuviz release to drop its traceback, and delete any variable that keeps its results."
_RELEASE_FIRST = "The traceback keeps this step's tensors, so run %gpuviz release before you try again."
_NEGLIGIBLE = 0.02  # A share of the limit. No allocator leaves less than this unused.


class _Words(NamedTuple):
    """The two parts of a finding's message that follow the colon."""

    cause: str
    advice: str = ""


def _outside(trace: Trace, oom: Oom, reserved: int, limit: Limit, missing: int) -> int:
    """The bytes in use outside PyTorch, if they are unusually many and the step would have fitted without them."""
    total = driver_at(trace, oom.device, oom.time).total
    if not total or limit.of_process:
        return 0
    outside, others = total - oom.device_free - reserved, driver_at(trace, oom.device, oom.time).others or 0
    unusual = max(outside - _USUAL_OUTSIDE, others) if outside >= total * _NOTABLE_OUTSIDE else 0
    return outside if unusual > max(missing, 0) else 0


def _stranded(cause: str, unused: UnusedReserved) -> str:
    size, hole = format_sizes(unused.by_cause[cause], unused.largest_hole)
    return {
        "fragmentation": f"{size} is free, but fragmented: the largest free block is {hole}.",
        "other_stream": f"{size} is free, but cached for another stream.",
        "graph_pool": f"{size} is free, but inside {counted(unused.pools, 'other pool')} (CUDA graphs or MemPools).",
        "pending_free": f"{size} has been freed, but waits for another stream after record_stream.",
    }[cause]


def _blame_outside(trace: Trace, oom: Oom, outside: int) -> _Words:
    driver = driver_at(trace, oom.device, oom.time)
    others, library = driver.others, suspects(trace, oom.device, outside, driver.total)
    total, theirs = format_sizes(outside, min(others or 0, outside))
    text = f"{total} of the GPU is in use outside this process's PyTorch allocator"
    if others is None:
        return _Words(f"{text}.", f"Look for other processes with nvidia-smi. {library}")
    if others > outside / 2:
        return _Words(f"{text}, {theirs} of it by other processes.", "Stop them, or use another GPU.")
    return _Words(f"{text}, by another library in this process.", library)


def _still_growing(need: Need, oom: Oom) -> _Words:
    step, limit, needs = need.step, need.limit, need.least
    assert step.growth
    rate, unit = format_size(step.growth.per_step), "token" if step.growth.is_kv_cache else "step"
    what, advice = "memory", "Keep less from each step, or move it to the CPU."
    if step.growth.is_kv_cache:
        what, advice = "the KV cache", "Generate fewer sequences at once, or fewer tokens."
    further = int(limit.bytes * (1 - _NEGLIGIBLE) - needs) // step.growth.peak_per_step
    if further > 0 and (avoiding := fixes.settings_that_avoid(step.likely.trace, oom, limit)):
        advice += f" {avoiding[0].name} would delay the OOM by {counted(further, unit)} at most."
    return _Words(
        f"{what} grows by {rate} a {unit}, and has filled the capacity of {format_size(limit.bytes)}.", advice
    )


def _held_since(left_over: LeftOver) -> str:
    return f"{format_size(left_over.bytes)} is still held from the step that failed in {left_over.cell.title}."


def contents(trace: Trace, device: int, time: int, live: Blocks, *, until: int = NEVER) -> list[str]:
    """A line for each of the largest roles and owners among the blocks that were live at that time."""
    owners, parts = owners_of(trace), composition(trace, device, live, until=until)
    lines = [
        f"{part.name.capitalize().replace('Kv', 'KV')}: {format_size(part.bytes)} ({modules})"
        for part in parts[:2]
        if (modules := largest_modules(part))
    ]
    for each in by_site(by_owner(owners, live))[:OWNERS_NAMED]:
        tensor, holders = (
            main_tensor(trace, blocks_of_row(owners, live, each.owner)),
            owners.held_by(each.number, time),
        )
        line = f"Allocated at {each.owner.place}: {format_size(each.bytes)}"
        lines.append(line + (f" of {tensor}" if tensor else "") + (f", held by {holders}" if holders else ""))
    return lines


def largest_owners(trace: Trace, live: Blocks) -> list[OwnerBytes]:
    owners = by_site(by_owner(owners_of(trace), live))[:OWNERS_NAMED]
    return [{"owner": each.owner.place, "bytes": each.bytes} for each in owners]


def _need(trace: Trace, oom: Oom, live: Blocks) -> Need:
    step, allocated = failed_step(trace, oom), int(live["size"].sum())
    rounding = allocated - int(live["requested"].sum())
    at_least = allocated + oom.requested - (step.left_over.bytes if step.left_over else 0)
    least, likely = (
        max(each.needed(step.first).bytes + rounding, at_least - step.unused)
        for each in (step.lower_bound, step.likely)
    )
    return Need(step, limits.at_oom(trace, oom), least, max(likely, least))


def _over_capacity(trace: Trace, oom: Oom, need: Need, live: Blocks) -> _Words:
    if oom.requested > need.limit.bytes and need.step.is_one_request:
        capacity, _ = format_sizes(need.limit.bytes, oom.requested)
        return _Words(f"that alone is more than the capacity of {capacity}. Check the tensor's shape.")
    parts = composition(trace, oom.device, live, until=settles_at(oom))[:1]
    largest = "".join(f"The largest part so far is {part.name} ({format_size(part.bytes)})." for part in parts)
    return _Words(need.sentence, f"{largest} {need.what_to_do}".lstrip())


def _cause(trace: Trace, oom: Oom, layout: Layout, need: Need, found: list[Fix]) -> tuple[str, _Words]:
    """The OOM's cause and its words. The advice in them is used only if there is no fix."""
    step, limit, unused = need.step, need.limit, unused_reserved(trace.notes, layout, oom.origin)
    outside = _outside(trace, oom, int(layout.segments["size"].sum()), limit, need.least - limit.bytes)
    # An OOM from a larger input, or from inputs that vary too much for any setting, is not fragmentation.
    is_for_its_input = step.variation and step.variation.is_seen and not (found and found[0].kind == "setting")
    would_fit = (
        need.likely + step.unused <= limit.bytes and not step.growth and not is_for_its_input and not step.keeps_graph
    )
    if would_fit and unused.total >= max(limit.bytes * _NEGLIGIBLE, outside):
        unhelped = "No allocator setting would help; allocate long-lived tensors first, or free them sooner."
        is_unknown = step.basis is Basis.LOWER_BOUND and not step.is_one_request
        otherwise = "What the rest of the step needs is unknown." if is_unknown else unhelped
        return unused.main_cause, _Words(
            _stranded(unused.main_cause, unused), cure_for(unused.main_cause, trace) or otherwise
        )
    if step.growth and not found:
        return "capacity", _still_growing(need, oom)
    if outside:
        return "outside_torch", _blame_outside(trace, oom, outside)
    words = _over_capacity(trace, oom, need, select(layout.blocks, layout.state == LIVE))
    if step.unused and need.likely < limit.bytes:
        words = words._replace(
            cause=f"{words.cause[:-1]}, but {format_size(step.unused)} more is held by unused variables."
        )
    elif need.likely < limit.bytes and unused.total:
        words = words._replace(cause=f"{words.cause[:-1]}, but {format_size(unused.total)} is lost to fragmentation.")
    return "capacity", words


def _explain(trace: Trace, oom: Oom, layout: Layout, finding: Finding) -> _Words:
    """Fill in the finding's cause, notes and details. Returns the words for its message."""
    live, reserved = select(layout.blocks, layout.state == LIVE), int(layout.segments["size"].sum())
    need, in_a_cell = _need(trace, oom, live), bool(cells_at(trace.notes, np.array([oom.time]))[0] >= 0)
    limit, left_over = need.limit, need.step.left_over
    found = fixes.Search(need.step, limit, oom).fixes()
    if left_over and need.least <= limit.bytes:
        then = "" if need.is_lower_bound else f" Then {need.sentence}"
        finding.cause, words = "left_over", _Words(_held_since(left_over), _RELEASE + then)
    else:
        finding.cause, words = _cause(trace, oom, layout, need, found)
        words = words._replace(advice=found[0].sentence) if found and finding.cause != "outside_torch" else words
        finding.notes += filter(None, [cure_for(finding.cause, trace) if found else None])
        finding.notes += [f"{_held_since(left_over)} That is not part of what the step needs."] if left_over else []
    finding.notes[:0] = [*fix_notes(found, said=words.advice), *[_RELEASE_FIRST] * bool(found and in_a_cell)]
    finding.notes += need.notes(found, in_a_cell=in_a_cell)
    in_use, held, capacity = format_sizes(live["size"].sum(), reserved, limit.bytes)
    finding.notes.append(f"At the OOM, {in_use} was allocated and {held} reserved, of {capacity}.")
    finding.notes += contents(trace, oom.device, oom.time, live, until=settles_at(oom))
    finding.notes += filter(None, [limit.caveat])
    size_unknown = not driver_at(trace, oom.device, oom.time).total
    if size_unknown and not limit.of_process:
        finding.notes.append("The file does not record the GPU's size, so the capacity is inferred from the OOM.")
    asked = segment_size(oom.requested, settings.recorded(trace, oom.time).large_segment)
    finding.details |= need.details(found) | Details(
        missing=need.least - limit.bytes if need.least > limit.bytes else max(reserved + asked - limit.bytes, 1),
        limit_inferred=limit.bounds is not None or size_unknown,
        owners=largest_owners(trace, live),
    )
    return words


def _diagnosis(trace: Trace, oom: Oom) -> tuple[Finding, _Words]:
    def diagnose() -> tuple[Finding, _Words]:
        owner, tensor = owners_of(trace)[oom.owner], tensor_of(trace, oom.owner, oom.origin, oom.requested)
        shape = None if tensor.shape is None else list(tensor.shape)
        details = Details(
            operator=tensor.operator,
            dtype=tensor.dtype,
            shape=shape,
            basis=Basis.LOWER_BOUND.value,
            needs=None,
            unused=None,
            parts=[],
            needs_is_floor=None,
            fixes=[],
        )
        finding = Finding("oom", "", [trace.rank], oom.time, None, oom.requested, owner, oom.device, details)
        layout = layout_at(trace, oom.device, oom.time) if trace.has_segments(oom.device) else None
        unknown = _Words("the allocations of that moment were not recorded.")
        return finding, _explain(trace, oom, layout, finding) if layout else unknown

    series = trace.notes.driver.get(oom.device)
    sampled_since = bool(series and series.rows["time"][-1] > oom.time)
    # Once it has settled, the diagnosis stays as it is, unless the job names a holder.
    is_recent = trace.last_event < settles_at(oom)
    reads = LEARNT_AFTER_AN_OOM if is_recent else Table.HOLDERS
    lag = Lag(EVERYTHING, renew_on=(sampled_since, is_recent and trace.totals(oom.device).events))
    return trace.cache.get((Oom, oom), diagnose, reads=reads, given=trace.rank, lag=lag)


def _was_filled_by(leak: Finding, oom: Oom, bare: Finding) -> bool:
    stops_it = any(fix["kind"] in ("no_grad", "eval_accumulation") for fix in bare.details["fixes"])
    if bare.cause != "capacity" or oom.requested > bare.details["limit"] or stops_it:
        return False
    return leak.time <= oom.time and leak.details["held"] >= bare.details["missing"]


def _finding(trace: Trace, oom: Oom, group: list[Oom], *, survived: bool, leak: Finding | None = None) -> Finding:
    bare, (cause, advice) = _diagnosis(trace, oom)
    count = len(group) + (trace.notes.removed("ooms", oom.device) if survived else 0)
    details: Details = {**bare.details, "survived": survived, "count": count}
    if leak and _was_filled_by(leak, oom, bare):
        advice = f"A leak{at_place(leak.owner)} filled the GPU; fix that first."
        details |= Details(fixes=[], conf=None)
    tensor = tensor_of(trace, oom.owner, oom.origin, oom.requested).text
    request = format_size(oom.requested) + (f" ({tensor})" if tensor else "")
    message = f"{at_place(bare.owner)}, allocating {request}: {cause} {advice}".rstrip()
    if not survived:
        message = (f"Out of memory {len(group)} times, last" if len(group) > 1 else "Out of memory") + message
    elif count > 1:
        message = f"The program caught and survived {count:,} out-of-memory errors, the last{message}"
    else:
        message = f"The program caught and survived an out-of-memory error{message}"
    if fixed := None if survived else fatal_errors.fixed_in(trace, oom):
        message = f"Fixed in {fixed.title}. {message}"
    return replace(bare, message=message, details=details, is_over=survived or bool(fixed))


def out_of_memory(trace: Trace, device: int, fatal: list[Oom], leak: Finding | None) -> list[Finding]:
    """One finding for each of the latest lines with a fatal OOM, and one for all the OOMs that the program caught."""
    by_line: dict[str, list[Oom]] = {}
    for oom in fatal:
        by_line.setdefault(owners_of(trace)[oom.owner].place, []).append(oom)
    groups = list(by_line.values())[:MOST_FATAL]
    found = [_finding(trace, group[0], group, survived=False, leak=leak) for group in groups]
    survived = [oom for oom in trace.notes.ooms if oom.device == device and oom not in fatal]
    return found + ([_finding(trace, survived[-1], survived, survived=True)] if survived else [])
