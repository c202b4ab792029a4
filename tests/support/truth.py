"""What PyTorch itself says, in the shape that gpuviz reports it."""

import json
import sys
from pathlib import Path

import gpuviz

MIB = 1 << 20
TOTALS = ("allocated", "reserved", "peak_allocated", "peak_reserved")
H100 = json.loads((Path(__file__).parents[1] / "data/h100.json").read_text())
STATES = {"active_allocated": "live", "active_pending_free": "pending_free", "inactive": "free"}


def empty(size, device="cuda", **options):
    import torch

    return torch.empty(size, dtype=torch.uint8, device=device, **options)


def next_line():
    return sys._getframe(1).f_lineno + 1


def reset_peaks():
    import torch

    for device in range(torch.cuda.device_count()):
        torch.cuda.reset_peak_memory_stats(device)


def counters():
    import torch

    found = {}
    for device in range(torch.cuda.device_count()):
        stats = torch.cuda.memory_stats(device)
        values = [stats[f"{kind}_bytes.all.{when}"] for when in ("current", "peak") for kind in TOTALS[:2]]
        if any(values):
            found[f"cuda:{device}"] = values
    return found


def totals(report):
    return {device["device"]: [device[key] for key in TOTALS] for device in report["devices"]}


def assert_exact(report):
    assert totals(report) == counters()
    assert [(device["dropped"], device["inexact"]) for device in report["devices"]] == [(0, [])] * len(counters())


def assert_same_blocks(session):
    """Every block of every segment, against a snapshot."""
    import torch

    expected = sorted(
        (
            f"cuda:{segment['device']}",
            block["address"],
            block["size"],
            STATES[block["state"]],
            segment["address"],
            segment["total_size"],
            segment["is_expandable"],
            segment["stream"],
            str(tuple(segment["segment_pool_id"])),
        )
        for segment in torch.cuda.memory_snapshot()
        for block in segment["blocks"]
    )
    columns = ["device", "address", "size", "state", "segment", "segment_size", "expandable", "stream", "pool"]
    assert sorted(tuple(row.values()) for row in session.segments().select(columns).to_pylist()) == expected


def totals_by_rank(session):
    return [
        (device["rank"], device["device"], *(device[key] for key in TOTALS)) for device in session.report()["devices"]
    ]


def last_allocation(path):
    """When the newest block in a recording was allocated, or 0 if it has none yet."""
    return max(gpuviz.open(path).allocations()["allocated_at"].drop_null().to_pylist(), default=0)
