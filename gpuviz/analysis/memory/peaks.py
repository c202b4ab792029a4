"""Names the common causes of a high peak, each with what its fix would save."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.owners import Author, Owner
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.prediction.changes import checkpointing, optimizers
from gpuviz.analysis.prediction.recorded import large_tensors
from gpuviz.analysis.prediction.recorded.loading import load
from gpuviz.analysis.prediction.recorded.workload import BACKWARD, FOREVER, FORWARD, OPTIMIZER, PlannedBlocks, Workload
from gpuviz.core import select
from gpuviz.core.array_types import Mask
from gpuviz.session.cache import Lag
from gpuviz.session.tables.versions import EVERYTHING, Table
from gpuviz.session.trace import Trace
from gpuviz.units import MIB, SECOND, format_size, format_sizes

from . import reference_cycles

_LEAST_BYTES, _LEAST_SHARE = 16 * MIB, 0.1  # A fix that saves less of the peak is not worth a hint.
_LOGITS_SHARE, _SCORES_SHARE, _KV_SHARE = 0.4, 0.25, 0.25  # Shares of the peak, below which they are not its cause.
_TOKENS_COMPARED = 9


class _Cause(NamedTuple):
    name: str
    saving: int
    owner: Owner
    words: str  # "{saving}" stands for the saving beside the peak.


def _largest_owner(job: Workload, blocks: PlannedBlocks) -> Owner:
    owners, index = np.unique(blocks["owner"], return_inverse=True)
    return job.owner(owners[np.bincount(index, blocks["requested"]).argmax()])


def _saving(job: Workload, changed: Workload) -> int:
    return job.peak().bytes - changed.peak().bytes


def _foreach(job: Workload, at_peak: PlannedBlocks) -> Iterator[_Cause]:
    copies = select(at_peak, (at_peak["phase"] == OPTIMIZER) & (at_peak["role"] != roles.STATE))
    owner = _largest_owner(job, copies) if len(copies) else Owner()
    if frameworks.FOREACH_UPDATE.is_among(owner.stack):
        blocks = job.blocks
        fused = job.with_blocks(select(blocks, (blocks["phase"] != OPTIMIZER) | (blocks["role"] == roles.STATE)))
        option = "fused=True or foreach=False" if optimizers.can_be_fused(job) else "foreach=False"
        size = format_size(copies["requested"].sum())
        words = f"The optimizer's foreach step{at_place(owner)} holds {size} of copies. {option} saves {{saving}}."
        yield _Cause("foreach", _saving(job, fused), owner, words)


def _held(job: Workload, chosen: Mask) -> tuple[PlannedBlocks, str]:
    """The chosen blocks that are live at the peak, and their size, dtype and shape in words."""
    held = select(job.blocks, chosen & job.live_at(job.peak().position))
    form = len(held) and job.tensors[held["tensor"][held["requested"].argmax()]].form
    return held, format_size(held["requested"].sum()) + (f" ({form})" if form else "")


def _logits(job: Workload, at_peak: PlannedBlocks) -> Iterator[_Cause]:
    (held, size), loss = _held(job, large_tensors.logits(job)), large_tensors.largest_loss(job)
    if loss is not None and held["requested"].sum() > at_peak["requested"].sum() * _LOGITS_SHARE:
        owner = job.owner(job.blocks["owner"][loss])
        words = (
            f"The logits and the loss{at_place(owner)} take {size}. A loss that works in "
            f"{large_tensors.CHUNKS_OF_LOGITS} chunks, such as Liger's FusedLinearCrossEntropy, saves about {{saving}}."
        )
        yield _Cause("logits", _saving(job, large_tensors.in_chunks(job)), owner, words)


def _attention(job: Workload, at_peak: PlannedBlocks) -> Iterator[_Cause]:
    held, size = _held(job, large_tensors.attention_scores(job))
    if held["requested"].sum() > at_peak["requested"].sum() * _SCORES_SHARE:
        owner, fix = _largest_owner(job, held), f"torch.nn.functional.{frameworks.SDPA}"
        if frameworks.MULTIHEAD_ATTENTION.is_among(owner.stack):
            fix = "need_weights=False"
        elif frameworks.HUB_MODEL.is_among(owner.stack[-3:]) and _may_support_sdpa(job):
            fix = 'attn_implementation="sdpa"'
        words = f"Attention scores{at_place(owner)} take {size}. Fused attention, with {fix}, saves about {{saving}}."
        yield _Cause("attention", _saving(job, large_tensors.with_fused_attention(job)), owner, words)


def _may_support_sdpa(job: Workload) -> bool:
    eager = [row for row in job.trace.notes.module_facts.values() if row.attention == "eager"]
    return not eager or any(row.supports_sdpa for row in eager)


def _unused_graph(job: Workload, at_peak: PlannedBlocks) -> Iterator[_Cause]:
    """A call of the model that saves activations, where no backward pass ever starts from that call."""
    blocks, by_call = job.blocks, defaultdict(list)
    for number in np.unique(blocks["owner"][blocks["phase"] == FORWARD]).tolist():
        by_call[job.owner(number).call_site].append(number)
    call = (
        _largest_owner(job, forward).call_site if len(forward := select(at_peak, at_peak["phase"] == FORWARD)) else None
    )
    made, peak_at = np.isin(blocks["owner"], by_call[call]), job.peak().position
    if not call or not made.any():
        return
    live = select(blocks, made & job.live_at(peak_at))
    ends = live["end"][live["role"] != roles.CAST]
    backward = blocks["start"][(blocks["phase"] == BACKWARD) & (blocks["start"] > live["start"].min())]
    # Until the graph is freed, a backward pass may still come. A graph that is never freed is a leak.
    if not len(ends) or np.median(ends) == FOREVER or (len(backward) and backward[0] <= np.median(ends)):
        return
    if any(live["start"].min() < job.position(oom.time) <= np.median(ends) for oom in job.trace.notes.ooms):
        return  # An error cut the pass short.
    own = [line for line in call if line.author is Author.USER] or list(call)
    calls = job.calls[np.unique(live["call"])]
    if any(grad == 1 and job.models[module].trains for module, grad in calls[["module", "grad"]].tolist()):
        owner = replace(job.owner(live["owner"][0]), site=own[-1], inner=own[-1])
        words = (
            f"The model's call{at_place(owner)} saves {format_size(live['requested'].sum())} for a backward pass that "
            "never comes. Running it under torch.no_grad() saves about {saving}."
        )
        yield _Cause("unused_graph", _saving(job, checkpointing.without_graphs(job, made)), owner, words)


def _garbage(job: Workload, at_peak: PlannedBlocks) -> Iterator[_Cause]:
    owners = list(reference_cycles.owners_collected(job.trace, job.device, int(job.blocks["time"][-1])))
    waiting = select(at_peak, np.isin(at_peak["owner"], owners))
    if len(waiting):
        in_use = sum(waiting["requested"][waiting["owner"] == owner][-1] for owner in set(waiting["owner"].tolist()))
        owner = _largest_owner(job, waiting)
        words = (
            f"Tensors allocated{at_place(owner)} are in a reference cycle, and stay until the garbage collector runs. "
            "Breaking the cycle after each step saves about {saving}."
        )
        yield _Cause("garbage", int(waiting["requested"].sum() - in_use), owner, words)


def _kv_cache(job: Workload, at_peak: PlannedBlocks) -> Iterator[_Cause]:
    cached = select(at_peak, at_peak["role"] == roles.KV_CACHE)
    blocks = select(job.blocks, (job.blocks["role"] == roles.KV_CACHE) & (job.blocks["start"] <= job.peak().position))
    if cached["requested"].sum() < at_peak["requested"].sum() * _KV_SHARE:
        return
    # The first of its lines runs once for each token, or once for each layer where modules have no paths.
    first = cached["owner"][0]
    runs = blocks["start"][blocks["owner"] == first][:: -max(int((cached["owner"] == first).sum()), 1)][
        :_TOKENS_COMPARED
    ]
    levels = [blocks["requested"][(blocks["start"] < at) & (blocks["end"] >= at)].sum() for at in runs.tolist()]
    if len(levels) > 2 and (rate := np.median(-np.diff(levels))) > 0:
        size, owner = int(cached["requested"].sum()), _largest_owner(job, cached)
        words = (
            f"The KV cache grows by {format_size(rate)} a token, and reached {format_size(size)}. "
            "Half as many sequences at once, or half as many tokens, saves about {saving}."
        )
        yield _Cause("kv_cache", size // 2, owner, words)


def _findings(trace: Trace, device: int) -> list[Finding]:
    job, totals = load(trace, device), trace.totals(device)
    at_peak, found = select(job.blocks, job.live_at(job.peak().position)), []
    for find in (_foreach, _logits, _attention, _unused_graph, _garbage, _kv_cache):
        for name, saving, owner, words in find(job, at_peak):
            if saving >= max(_LEAST_BYTES, totals.peak_allocated * _LEAST_SHARE):
                opening, _, closing = words.rpartition("{saving}")
                saved, peak = format_sizes(saving, totals.peak_allocated)
                message = f"{opening}{saved} of the {peak} peak{closing}"
                details = Details(saving=saving)
                found.append(
                    Finding("peak", message, [trace.rank], totals.peak_at, name, saving, owner, device, details)
                )
    return sorted(found, key=lambda finding: -(finding.bytes or 0))


def peak_causes(trace: Trace, device: int) -> list[Finding]:
    totals = trace.totals(device)
    if totals.peak_allocated < _LEAST_BYTES or not totals.events or not trace.replay_at(device, totals.peak_at):
        return []
    # What follows the peak shows what its blocks were, but less and less so. The causes are therefore looked for again
    # only at a new peak, when the events have doubled, and when the job goes idle or ends.
    is_idle = trace.end - trace.last_event > SECOND
    lag = Lag(EVERYTHING, renew_on=(totals.peak_allocated, totals.events.bit_length(), is_idle, trace.finished))
    reads = Table.NAMES | Table.TENSORS | Table.OOMS
    return trace.cache.get(
        (peak_causes, device), lambda: _findings(trace, device), reads=reads, given=trace.rank, lag=lag
    )
