"""Names the common causes of a high peak, each with what its fix would save."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterator
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.owners import Author, Owner, owners_of
from gpuviz.analysis.finding import Details, Finding, at_place
from gpuviz.analysis.prediction.changes import checkpointing, optimizers
from gpuviz.analysis.prediction.recorded.loading import load
from gpuviz.analysis.prediction.recorded.workload import BACKWARD, FOREVER, FORWARD, OPTIMIZER, PlannedBlocks, Workload
from gpuviz.core import select
from gpuviz.core.array_types import Mask
from gpuviz.session.cache import Lag
from gpuviz.session.tables.versions import EVERYTHING, Table
from gpuviz.session.trace import Trace
from gpuviz.units import MIB, SECOND, format_size

from . import reference_cycles

_LEAST_BYTES, _LEAST_SHARE = 16 * MIB, 0.1  # A fix that saves less of the peak is not worth a hint.
_CHUNKS_OF_LOGITS = 8
_LOGITS_SHARE, _KV_SHARE = 0.4, 0.25  # Of the peak. Below that, they are not what makes it high.
_A_TOKEN_LONGER = 0.05  # A language model drops the last token's logits before the loss.
_NEAR_THE_LOSS = 16  # In allocations. The head, casts and slices lie this close to the loss, and the layers do not.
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
        words = (
            f"The optimizer's foreach step{at_place(owner)} takes {size} of copies at once. {option} saves {{saving}}."
        )
        yield _Cause("foreach", _saving(job, fused), owner, words)


def _made_by_a_log_softmax(job: Workload) -> Mask:
    """By the recorded operator. Without one, torch's own function on the stack stands for it."""
    operators = [each.operator for each in job.tensors]
    is_loss = np.array([bool(frameworks.LOSS_OVER_CLASSES.fullmatch(name or "")) for name in operators])
    is_unknown = np.array([name is None for name in operators])
    called = owners_of(job.trace).mask(
        job.blocks["owner"], lambda each: frameworks.LOG_SOFTMAX.is_among(each.stack[-2:])
    )
    return is_loss[job.blocks["tensor"]] | (is_unknown[job.blocks["tensor"]] & called)


def _like_the_logits(job: Workload, largest: int) -> Mask:
    """A mask of the blocks with that one's shape, or its size if a shape is unknown. They may be in 16 bits."""
    sizes, logits = job.blocks["requested"], job.tensors[job.blocks["tensor"][largest]]
    alike = np.isclose(sizes, sizes[largest], _A_TOKEN_LONGER) | np.isclose(sizes, sizes[largest] / 2, _A_TOKEN_LONGER)
    if logits.shape:
        has_its_classes = [not each.shape or each.shape[-1] == logits.shape[-1] for each in job.tensors]
        alike &= np.array(has_its_classes)[job.blocks["tensor"]]
    return alike & np.isin(job.blocks["role"], (roles.ACTIVATION, roles.TEMPORARY, roles.OTHER))


def _logits(job: Workload, at_peak: PlannedBlocks) -> Iterator[_Cause]:
    """The logits are what a log-softmax is given, and the loss makes more tensors of their shape."""
    blocks, of_loss = job.blocks, _made_by_a_log_softmax(job)
    if not of_loss.any():
        return
    largest = int((blocks["requested"] * of_loss).argmax())
    owner, alike = job.owner(blocks["owner"][largest]), _like_the_logits(job, largest)
    losses, places = np.flatnonzero(of_loss & alike), np.arange(len(blocks))
    next_loss = np.append(losses, len(blocks) + _NEAR_THE_LOSS)[np.searchsorted(losses, places - _NEAR_THE_LOSS)]
    alike &= next_loss <= places + _NEAR_THE_LOSS
    held = select(blocks, alike & job.live_at(job.peak().position))
    if held["requested"].sum() > at_peak["requested"].sum() * _LOGITS_SHARE:
        chunked = blocks.copy()
        chunked["requested"][alike] //= _CHUNKS_OF_LOGITS
        form = job.tensors[held["tensor"][held["requested"].argmax()]].form
        words = (
            f"The logits and the loss{at_place(owner)} take {format_size(held['requested'].sum())}"
            f"{f' ({form})' if form else ''}. A loss that works in {_CHUNKS_OF_LOGITS} chunks, such as Liger's "
            "FusedLinearCrossEntropy, saves about {saving}."
        )
        yield _Cause("logits", _saving(job, job.with_blocks(chunked)), owner, words)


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
            "Breaking the cycle, or deleting them from it after each step, saves about {saving}."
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
    for find in (_foreach, _logits, _unused_graph, _garbage, _kv_cache):
        for name, saving, owner, words in find(job, at_peak):
            if saving >= max(_LEAST_BYTES, totals.peak_allocated * _LEAST_SHARE):
                opening, _, closing = words.rpartition("{saving}")
                message = f"{opening}{format_size(saving)} of the {format_size(totals.peak_allocated)} peak{closing}"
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
