"""Finds ranks that allocate on another rank's GPU, as torch.load does without map_location."""

from __future__ import annotations

from collections import defaultdict

from gpuviz.analysis.attribution.by_owner import by_owner, by_site
from gpuviz.analysis.attribution.owners import owners_of
from gpuviz.analysis.blocks.lifetimes import live_at
from gpuviz.analysis.finding import Finding, at_place
from gpuviz.session.file.mirror import device_name
from gpuviz.session.run import Run
from gpuviz.session.trace import Trace
from gpuviz.units import format_size


def _gpus(trace: Trace) -> dict[object, int]:
    """The GPUs on which the rank allocated, by an identity that does not depend on CUDA_VISIBLE_DEVICES."""
    used = [device for device in trace.devices if device >= 0 and trace.totals(device).peak_allocated]
    return {(trace.header.get("host"), trace.notes.properties(device).get("uuid") or device): device for device in used}


def on_others_gpus(run: Run) -> list[tuple[Trace, Finding]]:
    """A GPU belongs to a rank that uses no other. A rank that has no GPU to itself is sharing on purpose."""
    ranks = [(trace, _gpus(trace)) for trace in run.traces if trace.own_rank is not None]
    homes, found = defaultdict(list), []
    for trace, gpus in ranks:
        if len(gpus) == 1:
            homes[next(iter(gpus))].append(trace.rank)
    for trace, gpus in ranks:
        for gpu in gpus.keys() & homes.keys() if gpus.keys() - homes.keys() else ():
            totals = trace.totals(device := gpus[gpu])
            blocks = live_at(trace, device, totals.peak_at)
            owner = by_site(by_owner(owners_of(trace), blocks))[0].owner if blocks is not None and len(blocks) else None
            message = (
                f"{format_size(totals.peak_allocated)} is allocated{at_place(owner)} on {device_name(device)}, which "
                f"is rank {homes[gpu][0]}'s GPU, and creates a CUDA context there too. Use this rank's own device: "
                "call torch.cuda.set_device() first, and give torch.load() a map_location."
            )
            size = totals.peak_allocated
            found.append(
                (trace, Finding("wrong_device", message, [trace.rank], totals.peak_at, None, size, owner, device))
            )
    return found
