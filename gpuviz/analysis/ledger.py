"""One account of a device's memory at a moment, from the driver's total down to tensors."""

from __future__ import annotations

from typing import NamedTuple

from ..session.trace import Trace
from .blocks import FREE, LIVE, PENDING_FREE, Layout


class Entry(NamedTuple):
    depth: int
    name: str
    bytes: int | None
    hint: str = ""


def driver_at(trace: Trace, device: int, time: int) -> dict[str, int | None]:
    """The driver's figures as last sampled. `outside` is what is used and not in PyTorch's segments."""
    series = trace.notes.driver.get(device)
    sample = (series and series.at(time)) or dict.fromkeys(["total", "used", "reserved", "own", "others", "limit"])
    sample["total"] = sample["total"] or (trace.notes.value("devices", device) or {}).get("total_memory")
    used, reserved = sample["used"], sample["reserved"]
    return sample | {"outside": None if used is None or reserved is None else max(used - reserved, 0)}


def ledger(trace: Trace, device: int, time: int, layout: Layout) -> list[Entry]:
    """Each entry is the sum of those one level below it."""
    driver = driver_at(trace, device, time)
    total, outside, others = driver["total"], driver["outside"], driver["others"]
    reserved, allocated = int(layout.segments["size"].sum()), layout.total(LIVE)
    requested = int(layout.blocks["requested"][layout.state == LIVE].sum())
    free = None if total is None or outside is None else max(total - outside - reserved, 0)
    entries = [Entry(0, "Device", total), Entry(1, "Free", free, "No process holds it")]
    if outside is not None and others is not None:
        others = min(others, outside)
        entries.append(Entry(1, "Other processes", others))
        entries.append(Entry(1, "Outside PyTorch", outside - others, "This process: CUDA context, NCCL, libraries"))
    else:
        entries.append(Entry(1, "Outside PyTorch", outside, "CUDA context, NCCL, libraries and other processes"))
    return [
        *entries,
        Entry(1, "Reserved", reserved, "PyTorch's segments"),
        Entry(2, "Cached", layout.total(FREE), "Free blocks that PyTorch keeps for reuse"),
        Entry(2, "Pending free", layout.total(PENDING_FREE), "Freed, but another stream may still use it"),
        Entry(2, "Allocated", allocated),
        Entry(3, "Rounding", allocated - requested, "Blocks are larger than what was asked for"),
        Entry(3, "Tensors", requested),
    ]
