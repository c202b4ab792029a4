"""Explains an out-of-memory error: why the request was refused, and what would have let it through."""

from __future__ import annotations

from dataclasses import replace
from typing import NamedTuple

from gpuviz.analysis import roles
from gpuviz.analysis.blocks import LIVE, Layout, allocated_after, layout_at
from gpuviz.analysis.by_owner import by_owner, by_site
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.ledger import driver_at
from gpuviz.analysis.owners import owners_of
from gpuviz.analysis.prediction import limits, settings, what_if
from gpuviz.analysis.prediction.limits import Limit
from gpuviz.core import select
from gpuviz.core.simulation import segment_size
from gpuviz.session.rows import Oom
from gpuviz.session.trace import Trace
from gpuviz.units import GIB, counted, format_size

from .composition import Part, composition, largest_modules
from .outside_torch import suspects
from .unused_reserved import CURES, UnusedReserved, unused_reserved

MOST_FATAL = OWNERS_NAMED = 3
_USUAL_OUTSIDE = GIB  # What a CUDA context and its libraries take.
_NEGLIGIBLE = 0.02  # A share of the limit. No allocator leaves less than this unused.


class _Words(NamedTuple):
    """The two parts of a finding's message that follow the colon."""

    cause: str
    advice: str = ""


def _was_survived(trace: Trace, oom: Oom) -> bool:
    notes = trace.notes
    if notes.info.get("succeeded"):
        return True
    if any(s.kind == "cell" and s.start <= oom.time <= (s.end or 0) for s in notes.ranges.values()):
        return True
    return allocated_after(trace, oom.device, oom.time)


def fatal_ooms(trace: Trace, device: int) -> list[Oom]:
    """The OOMs that the program did not catch, latest first. An uncaught error belongs to the last OOM before it."""
    every = trace.notes.ooms
    fatal = {max((oom for oom in every if oom.time <= time), default=None) for time in trace.notes.fatal}
    ooms = [oom for oom in every if oom.device == device][::-1]
    fatal.update(last for last in ooms[:1] if not _was_survived(trace, last))
    return [oom for oom in ooms if oom in fatal]


def _outside(trace: Trace, oom: Oom, reserved: int, limit: Limit, missing: int) -> int:
    """The bytes in use outside PyTorch, if they are unusually many and the request would have fitted without them."""
    total = driver_at(trace, oom.device, oom.time).total
    if not total or limit.of_process:
        return 0
    outside = total - oom.device_free - reserved
    unusual = outside if outside >= total / 4 else outside - _USUAL_OUTSIDE if outside >= total / 10 else 0
    return outside if unusual > max(missing, 0) else 0


def _setting_that_fits(trace: Trace, oom: Oom, limit: Limit) -> settings.Settings | None:
    tried = what_if.candidates(settings.recorded(trace, oom.time), limit)
    control, *predictions = what_if.predict(trace, oom.device, tried, limit, around=oom.time)
    if oom.time - control.outcome.last_oom_at >= 1000:  # The model does not reproduce this OOM, so cannot test a fix.
        return None
    fitting = [each for each in predictions if oom.time - each.outcome.last_oom_at >= 1000]
    fitting = [each for each in fitting if each.outcome.ooms < control.outcome.ooms]
    best = min(fitting, key=lambda each: (each.outcome.ooms, not each.settings.expandable), default=None)
    return best.settings if best else None


def _ways_to_shrink(parts: list[Part], oom: Oom, phase: str | None) -> tuple[str, list[str]]:
    """Sentences on how to need less memory: the practical one that saves most, and then all of them."""
    size = {part.role: part.bytes for part in parts}
    activations, state = size.get(roles.ACTIVATION, 0), size.get(roles.STATE, 0)
    with_batch = activations + size.get(roles.TEMPORARY, 0) + size.get(roles.KV_CACHE, 0)
    with_batch += oom.requested * (phase in ("forward", "backward"))
    weights = size.get(roles.PARAMETER, 0) + size.get(roles.GRADIENT, 0)
    state += oom.requested * (phase == "optimizer")
    ways = [
        (with_batch // 2, "half the batch"),
        (activations, "activation checkpointing"),
        (state * 3 // 4, "an 8-bit optimizer"),
        (state, "an optimizer with no state (SGD)"),
        (weights // 2, "16-bit parameters, if they are 32-bit,"),
    ]
    sentences = [
        (saved, f"{name} would save at most {format_size(saved)}") for saved, name in ways if saved > oom.requested / 8
    ]
    practical = [entry for entry in sentences if "SGD" not in entry[1]]
    return max(practical, default=(0, ""))[1], [sentence for _, sentence in sentences]


def _does_not_fit(
    parts: list[Part], oom: Oom, phase: str | None, limit: Limit, missing: int
) -> tuple[_Words, list[str]]:
    room = format_size(limit.bytes)
    if oom.requested > limit.bytes:
        return _Words(f"that alone is more than the {room} that PyTorch can have.", "Check its shape."), []
    best, ways = _ways_to_shrink(parts, oom, phase)
    advice = ""
    if parts:
        advice = f"The largest part is {parts[0].name} ({format_size(parts[0].bytes)})" + (
            f"; {best}." if best else "."
        )
    words = _Words(f"it does not fit in {room}, by {format_size(missing)}.", advice)
    return words, [f"{way[0].upper()}{way[1:]}." for way in ways if way != best]


def _stranded(cause: str, unused: UnusedReserved) -> str:
    size = format_size(unused.by_cause[cause])
    return {
        "fragmentation": f"{size} is free, but in pieces of {format_size(unused.largest_hole)} at most.",
        "other_stream": f"{size} is free, but cached for another stream.",
        "graph_pool": f"{size} is free, but inside {counted(unused.pools, 'other pool')} (CUDA graphs or MemPools).",
        "pending_free": f"{size} has been freed, but waits for another stream after record_stream.",
    }[cause]


def _blame_outside(trace: Trace, oom: Oom, outside: int) -> _Words:
    others = driver_at(trace, oom.device, oom.time).others
    text = f"{format_size(outside)} of the GPU is held outside this PyTorch"
    if others is None:
        return _Words(
            f"{text}.", "Look for other processes with nvidia-smi, and for libraries that allocate on their own."
        )
    if others > outside / 2:
        theirs = format_size(min(others, outside))
        return _Words(f"{text}, {theirs} of it by other processes.", "Stop them, or use another GPU.")
    return _Words(f"{text}, by something else in this process.", suspects(trace))


def _explain(trace: Trace, oom: Oom, layout: Layout, finding: Finding) -> _Words:
    """Fill in the finding's cause, notes and details. Returns the words for its message."""
    limit, unused = limits.at_oom(trace, oom), unused_reserved(trace.notes, layout, oom.origin)
    live, reserved = select(layout.blocks, layout.state == LIVE), int(layout.segments["size"].sum())
    lacking = int(live["size"].sum()) + oom.requested - limit.bytes
    asked = segment_size(oom.requested, settings.recorded(trace, oom.time).large_segment)
    missing = lacking if lacking > 0 else max(reserved + asked - limit.bytes, 1)
    outside, parts = _outside(trace, oom, reserved, limit, lacking), composition(trace, oom.device, live)
    fix = _setting_that_fits(trace, oom, limit) if lacking <= 0 else None
    if lacking <= 0 and unused.total >= max(limit.bytes * _NEGLIGIBLE, outside):
        finding.cause = cause = unused.main_cause
        no_fix = "No allocator setting would help; allocate what lives longest first, or free it sooner."
        advice = f"{fix.name} would fit." if fix is not None else CURES.get(cause, no_fix)
        words = _Words(_stranded(cause, unused), advice)
        finding.notes += [CURES[cause]] if fix is not None and cause in CURES else []
    elif outside:
        finding.cause, words = "outside_torch", _blame_outside(trace, oom, outside)
    else:
        finding.cause = "capacity"
        words, ways = _does_not_fit(parts, oom, owners_of(trace)[oom.owner].phase, limit, missing)
        finding.notes += ways
    if fix is not None:
        finding.notes.insert(
            0, f"{settings.line_to_paste(trace, fix)}  (replayed up to this request; what comes after is unknown)"
        )
    owners = by_site(by_owner(owners_of(trace), live))[:OWNERS_NAMED]
    finding.notes.append(
        f"{format_size(live['size'].sum())} allocated and {format_size(reserved)} reserved of "
        f"{format_size(limit.bytes)}; {format_size(missing)} was missing."
    )
    finding.notes += [
        f"{p.name.capitalize().replace('Kv', 'KV')}: {format_size(p.bytes)} ({m})"
        for p in parts[:2]
        if (m := largest_modules(p))
    ]
    for each in owners:
        note, holders = (
            f"Allocated at {each.owner.place}: {format_size(each.bytes)}",
            owners_of(trace).held_by(each.number, oom.time),
        )
        finding.notes.append(f"{note}, held by {holders}" if holders else note)
    finding.notes += filter(None, [limit.caveat])
    size_unknown = not driver_at(trace, oom.device, oom.time).total
    if size_unknown and not limit.of_process:
        finding.notes.append("The room is inferred from the refusal. On a larger GPU, the rest was outside PyTorch.")
    finding.details = Details(
        missing=missing,
        limit=limit.bytes,
        limit_inferred=limit.bounds is not None or size_unknown,
        conf=None if fix is None else str(fix),
        spare=unused.by_cause,
        owners=[{"owner": each.owner.place, "bytes": each.bytes} for each in owners],
    )
    return words


def _diagnosis(trace: Trace, oom: Oom) -> tuple[Finding, _Words]:
    def diagnose() -> tuple[Finding, _Words]:
        owner = owners_of(trace)[oom.owner]
        finding = Finding("oom", "", [trace.rank], oom.time, None, oom.requested, owner, oom.device)
        layout = layout_at(trace, oom.device, oom.time) if trace.has_segments(oom.device) else None
        unknown = _Words("the detail of that moment was not recorded.")
        return finding, _explain(trace, oom, layout, finding) if layout else unknown

    series = trace.notes.driver.get(oom.device)
    sampled_since = bool(series and series.rows["time"][-1] > oom.time)
    known = len(trace.notes.tensors), trace.notes.renames, list(trace.notes.holders.values())
    return trace.cache.get((Oom, oom), diagnose, inputs=(sampled_since, *known))


def _was_filled_by(leak: Finding, oom: Oom, bare: Finding) -> bool:
    if bare.cause != "capacity" or oom.requested > bare.details["limit"]:
        return False
    return leak.time <= oom.time and leak.details["held"] >= bare.details["missing"]


def _finding(trace: Trace, oom: Oom, group: list[Oom], *, survived: bool, leak: Finding | None = None) -> Finding:
    bare, (cause, advice) = _diagnosis(trace, oom)
    if leak and _was_filled_by(leak, oom, bare):
        advice = f"A leak{at_place(leak.owner)} filled it; mend that first."
    refusal = f"{at_place(bare.owner)}, asking for {format_size(oom.requested)}: {cause} {advice}".rstrip()
    if not survived:
        opening = f"Out of memory {len(group)} times, last" if len(group) > 1 else "Out of memory"
    elif len(group) > 1:
        opening = f"The program caught and survived {len(group):,} out-of-memory errors, the last"
    else:
        opening = "The program caught and survived an out-of-memory error"
    details: Details = {**bare.details, "survived": survived, "count": len(group)}
    return replace(bare, message=opening + refusal, details=details)


def out_of_memory(trace: Trace, device: int, fatal: list[Oom], leak: Finding | None) -> list[Finding]:
    """One finding for each of the latest lines with a fatal OOM, and one for all the OOMs that the program caught."""
    by_line: dict[str, list[Oom]] = {}
    for oom in fatal:
        by_line.setdefault(owners_of(trace)[oom.owner].place, []).append(oom)
    groups = list(by_line.values())[:MOST_FATAL]
    found = [_finding(trace, group[0], group, survived=False, leak=leak) for group in groups]
    survived = [oom for oom in trace.notes.ooms if oom.device == device and oom not in fatal]
    return found + ([_finding(trace, survived[-1], survived, survived=True)] if survived else [])
