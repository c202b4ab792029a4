"""Hints that a line's waits, or its copy of pageable memory, leave the GPU idle.

Time blocked is not time lost: a host that waits for a busy GPU loses nothing. A line is charged no more than the GPU's
idle time, and no more than the host would gain without it.
"""

from __future__ import annotations

from gpuviz.analysis.attribution.owners import Author
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.ranks.calls.clocks import offsets
from gpuviz.analysis.selection import main_device
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.units import MIB, MILLISECOND, counted, format_duration, format_size

from . import rewriting
from .lines import Calls, LineCost, Stretch, latest_stretch

FEWEST_STEPS, SHORTEST_STEP = 5, 2 * MILLISECOND
IDLE_BELOW = 0.85  # The driver's utilisation, which reads several points higher than the kernels' own share.
# The share of the step that a fix must be able to save. Each wait also costs the host about as much outside the call.
WORTH_FIXING, WORTH_FIXING_WAITS = 0.1, 0.05
MANY_WAITS = 8  # On one line, for each forward or backward pass. Logging a loss and a few metrics takes fewer.
LARGE_COPY = MIB  # A smaller copy of pageable memory is staged by the driver, and gains nothing from pinning.
_SLOWEST_PAGEABLE = 5  # In bytes for each nanosecond. A copy that took longer was waiting for earlier kernels.
_MOST_OTHER_LINES = 3


def _own_text(line: LineCost) -> str | None:
    """The line's source, if it is the user's own and makes the calls itself."""
    site = line.owner.site
    return site.text if site and site.author is Author.USER and site == line.owner.inner else None


def _read_at_once(name: str | None) -> str:
    remark = "" if name else "  # values is a flat list of those tensors"
    return f"  numbers = torch.stack({name or 'values'}).tolist(){remark}"


def _fix_for_waits(line: LineCost) -> list[str]:
    text = _own_text(line)
    if line.to_host.number >= max(line.to_device.number, line.waits.number / 2):
        if rewritten := rewriting.without_items(text):
            return [
                "Keep the values on the GPU, as tensors:",
                f"  {rewritten}",
                "When you log them, copy them to the host in one call:",
                _read_at_once(rewriting.flat_list_in(text)),
            ]
        return [
            "Each .item(), .cpu(), if tensor:, nonzero() or boolean index waits for the GPU. If the line is in a "
            "loop over a tensor's rows or elements, work on the whole tensor at once, or loop over its .tolist().",
            "Otherwise, use torch.where in place of a test or a mask. Keep values for a log as tensors, and copy them "
            "to the host in one call:",
            _read_at_once(None),
        ]
    if line.to_device.number >= line.waits.number / 2:
        return [
            "Each blocking copy to the GPU waits for all earlier kernels. Copy constants once, before the loop, "
            "and make the other copies without waiting:",
            f"  {rewriting.non_blocking(text) or 'tensor = tensor.to(device, non_blocking=True)'}",
        ]
    return [
        "Remove the synchronize() there. To order two streams without blocking the host:",
        "  torch.cuda.current_stream().wait_stream(other_stream)",
    ]


def _has_unpinned_loader(trace: Trace, stretch: Stretch) -> bool:
    used = set(trace.notes.fetches.between(stretch.start, stretch.end)["loader"][1:].tolist())
    return any(not row.pins for number, row in trace.notes.loaders.items() if number in used)


def _fix_for_pageable(trace: Trace, stretch: Stretch, line: LineCost) -> list[str]:
    if line.pageable_to_host.bytes > line.pageable_to_device.bytes:
        return [
            "Copy only what you need, into a pinned buffer that you make once. Synchronise before you read the buffer:",
            "  buffer = torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True)",
            "  buffer.copy_(tensor, non_blocking=True)",
        ]
    if _has_unpinned_loader(trace, stretch):
        notes = ["Have the DataLoader pin each batch:", "  DataLoader(..., pin_memory=True)"]
    else:
        notes = ["Pin the tensor where it is made, outside the step:", "  tensor = tensor.pin_memory()"]
    if not line.waits.number:
        return [*notes, "non_blocking=True has little effect until the tensor is pinned."]
    rewritten = rewriting.non_blocking(_own_text(line)) or "tensor = tensor.to(device, non_blocking=True)"
    return [*notes, "Then copy it without waiting:", f"  {rewritten}"]


def _large_pageable(line: LineCost) -> Calls:
    copies = [each for each in (line.pageable_to_device, line.pageable_to_host) if each.bytes >= LARGE_COPY]
    return Calls(*(sum(each[field] for each in copies) for field in range(len(Calls._fields))))


def _time_copying(line: LineCost) -> float:
    copies = _large_pageable(line)
    return min(copies.blocked, copies.bytes / _SLOWEST_PAGEABLE)


def _waits(stretch: Stretch, idle: float) -> tuple[LineCost, str, list[str]] | None:
    lines = [line for line in stretch.lines if line.waits.number >= MANY_WAITS * stretch.passes]
    if min(sum(line.blocked - _time_copying(line) for line in lines), idle) < WORTH_FIXING_WAITS * stretch.length:
        return None
    line, *others = sorted(lines, key=lambda line: -line.waits.number)
    message = (
        f"the host waits for the GPU {line.waits.number:,.0f} times a step{at_place(line.owner)}, and is blocked there "
        f"for {format_duration(line.blocked)}. After each wait, the GPU has no work until the host launches more."
    )
    also = [f"{each.owner.place} waits {each.waits.number:,.0f} times a step too." for each in others]
    return line, message, [*_fix_for_waits(line), *also[:_MOST_OTHER_LINES]]


def _pageable(trace: Trace, stretch: Stretch, idle: float) -> tuple[LineCost, str, list[str]] | None:
    if min(sum(map(_time_copying, stretch.lines)), idle) < WORTH_FIXING * stretch.length:
        return None
    line, *others = sorted(filter(_time_copying, stretch.lines), key=_time_copying, reverse=True)
    copies = _large_pageable(line)
    way = "from the GPU to" if line.pageable_to_host.bytes > line.pageable_to_device.bytes else "to the GPU from"
    message = (
        f"the host copies {format_size(copies.bytes)} a step {way} pageable memory{at_place(line.owner)}, and is "
        f"blocked there for {format_duration(line.blocked)}. The GPU runs no kernel during such a copy."
    )
    also = [f"{each.owner.place} copies {format_size(_large_pageable(each).bytes)} that way too." for each in others]
    return line, message, [*_fix_for_pageable(trace, stretch, line), *also[:_MOST_OTHER_LINES]]


def idle_gpu_hints(run: Run, trace: Trace) -> list[Finding]:
    """Other processes can only raise the driver's figure, so a GPU that reads as idle is idle even if it is shared."""
    stretch = latest_stretch(trace)
    if not stretch or stretch.steps < FEWEST_STEPS or stretch.length < SHORTEST_STEP:
        return []
    if stretch.busy is None or stretch.busy >= IDLE_BELOW:
        return []
    # Time that is saved in a loop which waits for its DataLoader would only be spent waiting longer.
    idle = (1 - stretch.busy) * stretch.length - stretch.loading
    opening = f"The GPU is idle for {1 - stretch.busy:.0%} of each step ({format_duration(stretch.length)} on average)"
    evidence = [f"These are the means of the last {counted(stretch.steps, 'step')}.", stretch.sharing_notice]
    hints = []
    for cause, found in (("waits", _waits(stretch, idle)), ("pageable", _pageable(trace, stretch, idle))):
        if found:
            line, message, notes = found
            time, notes = stretch.end - offsets(run)[trace.rank], [*notes, *filter(None, evidence)]
            details = Details(rank=trace.rank)
            where = line.owner, main_device(trace)
            hints.append(Finding("slow_step", f"{opening}: {message}", [], time, cause, None, *where, details, notes))
    return hints
