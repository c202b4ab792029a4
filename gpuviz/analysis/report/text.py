"""Formats the report as text for a terminal."""

from __future__ import annotations

import time
from typing import Any

from gpuviz.analysis.attribution.by_owner import blocks_of_row, by_owner, by_site
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.attribution.shapes import main_tensor
from gpuviz.analysis.blocks.ledger import driver_at, private_pools
from gpuviz.analysis.blocks.trimmed import blocks_at_peak
from gpuviz.analysis.memory.composition import Part, by_layer, largest_modules, peak_composition
from gpuviz.analysis.selection import highest_device
from gpuviz.analysis.timing.idle.lines import latest_stretch
from gpuviz.analysis.timing.typical_step import first_with_steps, typical_step
from gpuviz.core.array_types import Blocks
from gpuviz.session.file.mirror import device_name
from gpuviz.session.run import Run
from gpuviz.session.status import is_starting
from gpuviz.session.trace import Trace
from gpuviz.terminal import printable, table
from gpuviz.units import KIB, counted, format_duration, format_ranks, format_size, format_sizes

from . import measurement
from .host import host_lines

MOST_OWNERS = 8
MOST_DEVICES = 32


def _layers(parts: list[Part]) -> list[str]:
    if len(layers := dict(list(by_layer(parts).items())[:MOST_OWNERS])) < 2:
        return []
    roles = [part.name for part in parts if any(part.name in sizes for sizes in layers.values())]
    rows = [
        (name, *(format_size(sizes[role]) if sizes[role] else "" for role in roles)) for name, sizes in layers.items()
    ]
    return ["", *table([("layer", *roles), *rows], "<" + ">" * len(roles))]


def _beside_tensors(trace: Trace, device: int, *, is_only_device: bool) -> list[str]:
    """What else holds the device's memory at the end: CUDA graphs' pools, other libraries and other processes."""
    driver, lines = driver_at(trace, device, trace.end), []
    if pooled := private_pools(trace, device):
        pools = counted(len(pooled), "private pool")
        lines.append(
            f"Held by CUDA graphs or MemPools, and not free for other tensors: {format_size(sum(pooled))} in {pools}"
        )
    if driver.outside is not None and driver.others is None:
        lines.append(f"Outside PyTorch, in this process or others: {format_size(driver.outside)}")
    elif driver.outside is not None and driver.others is not None:
        line = f"Outside PyTorch: {format_size(max(driver.outside - driver.others, 0))} in this process"
        lines.append(f"{line}, {format_size(driver.others)} in others" if driver.others else line)
    where = "" if is_only_device else f" (rank {trace.rank}, {device_name(device)})"
    return ["", *(line + where for line in lines)] if lines else []


def owner_lines(trace: Trace, blocks: Blocks, most: int = MOST_OWNERS) -> list[str]:
    """A table of the largest owners among these blocks."""
    owners, rows = owners_of(trace), []
    for _, owner, size, _ in by_site(by_owner(owners, blocks))[:most]:
        tensor = main_tensor(trace, blocks_of_row(owners, blocks, owner))
        rows.append(
            (format_size(size), owner.place, owner.folded_module or "", owner.phase or "", tensor, owner.code[:60])
        )
    return table(rows, "><<<<<")


def largest_owners(trace: Trace, device: int, most: int = MOST_OWNERS) -> list[str]:
    peak_at = trace.totals(device).peak_at
    if (blocks := blocks_at_peak(trace, device)) is None or not len(blocks):
        return []
    where = f"rank {trace.rank}, {device_name(device)}, {format_duration(peak_at - trace.start)} in"
    return [f"Largest owners at the peak ({where}):", *owner_lines(trace, blocks, most)]


def _peak(trace: Trace, device: int) -> list[str]:
    if not (parts := peak_composition(trace, device)):
        return []
    made_of = table([(format_size(part.bytes), part.name, largest_modules(part)) for part in parts], "><<")
    if trace.replay_at(device, trace.totals(device).peak_at) is None:
        made_of.append("Its events were trimmed to keep within max_disk, so each role is inferred from its line alone.")
    return ["", "The peak is made of:", *made_of, *_layers(parts), "", *largest_owners(trace, device)]


def step_lines(run: Run) -> list[str]:
    step = (trace := first_with_steps(run)) and typical_step(run, trace)
    return [f"A typical step takes {step.in_words}"] if step else []


def utilisation_lines(run: Run) -> list[str]:
    stretch = (trace := first_with_steps(run)) and latest_stretch(trace)
    if not stretch or stretch.busy is None:
        return []
    busy = (
        f"The GPU was busy for {stretch.busy:.0%} of the last {counted(stretch.steps, 'step')}, according to the driver"
    )
    return list(filter(None, [busy, stretch.sharing_notice]))


def finding_lines(finding: dict[str, Any]) -> list[str]:
    title = finding["kind"] if finding["severity"] == "problem" else f"{finding['kind']} (hint)"
    return [printable(line) for line in (f"{title}: {finding['message']}", *(f"  {n}" for n in finding["notes"]))]


def render(run: Run, data: dict[str, Any]) -> str:
    ranks, processes = run.rank_count, data["processes"]
    length = max((p["end"] for p in processes), default=0) - min((p["start"] for p in processes), default=0)
    lines = [printable(f"{run.location}: {format_duration(length)}, {counted(ranks, 'rank')}")]
    devices = data["devices"]
    if len(devices) > MOST_DEVICES:
        lines.append(f"The {MOST_DEVICES} highest peaks of {len(devices):,} devices:")
        devices = sorted(devices, key=lambda device: -device["peak_allocated"])[:MOST_DEVICES]
    sizes = ("allocated", "peak_allocated", "reserved", "peak_reserved")
    rows = [
        (d["rank"], d["device"], *(format_size(d[key]) for key in sizes), f"{d['events']:,}", f"{d['dropped']:,}")
        for d in devices
    ]
    head = ("rank", "device", "allocated", "peak", "reserved", "peak", "events", "dropped")
    lines += ["", *table([head, *rows], "><>>>>>>")] if rows else ["", "No tensor was allocated during this recording."]
    lines += _beside_tensors(*highest_device(run), is_only_device=len(devices) == 1) if devices else []
    lines += ["", *hosts] if (hosts := host_lines(data["host"], ranks)) else []
    if held := [entry for entry in data["pinned"] if entry["peak_held"] >= KIB]:  # Each .item() pins a few bytes.
        top = max(held, key=lambda entry: entry["peak_held"])
        lines += [] if hosts else [""]
        lines += ["Pinned host memory: {} held, {} at most".format(*format_sizes(top["held"], top["peak_held"]))]
        if ranks > 1:
            lines[-1] += f" (rank {top['rank']})"
    if count := data["collectives"]["count"]:
        lines += [
            "",
            f"Collectives: {counted(count, 'call')} in {counted(len(data['collectives']['groups']), 'group')}",
        ]
    lines += ["", *unseen] if (unseen := [each["message"] for each in data["collectives"]["unseen"]]) else []
    lines += ["", *timed, *utilisation_lines(run)] if (timed := step_lines(run)) else []
    notices = [
        f"Rank {d['rank']}, {d['device']}: totals are inexact in {len(d['inexact'])} span(s)"
        for d in devices
        if d["inexact"]
    ]
    unfinished = []
    for process in data["processes"][:MOST_DEVICES]:
        if process["failure"]:
            notices.append(printable(f"Rank {process['rank']}: recording stopped early: {process['failure']}"))
        elif is_starting(run.select(process["rank"])[0], time.time_ns()):
            notices.append(f"Rank {process['rank']}: starting; it has not imported torch yet")
        elif not process["finished"] and not run.live:
            unfinished.append(process["rank"])
    if unfinished:
        notices.append(
            f"{format_ranks(unfinished).capitalize()}: still running, or was killed; the recording has no end"
        )
    notices += dict.fromkeys(printable(process["mode_notice"]) for process in processes if process["mode_notice"])
    notices += [printable(attempt["message"]) for attempt in (*data["earlier_attempts"], *data["other_jobs"])]
    notices += [printable(f"Warning: {warning}") for warning in run.missing[:MOST_DEVICES]]
    lines += ["", *notices] if notices else []
    if devices:
        lines += _peak(*highest_device(run))
    for finding in data["findings"]:
        lines += ["", *finding_lines(finding)]
    lines += [] if data["findings"] else ["", "No findings."]
    measured = measurement.lines(run, has_oom=any(finding["kind"] == "oom" for finding in data["findings"]))
    return "\n".join([*lines, "", *measured] if measured else lines)
