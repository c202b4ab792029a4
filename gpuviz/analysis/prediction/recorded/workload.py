"""A device's requests as a list of blocks with lifetimes, which a prediction can change and then replay.

Lifetimes are positions in the order of events, not times. A change puts new events between old ones by using fractions.
"""

from __future__ import annotations

import math
import re
from bisect import bisect_right
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any, Literal, NamedTuple

import numpy as np
from numpy.typing import ArrayLike, NDArray

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.loops import call_site
from gpuviz.analysis.attribution.module_names import is_outermost
from gpuviz.analysis.attribution.owners import Author, Owner, owners_of
from gpuviz.analysis.attribution.shapes import Tensor, size_of, tensors_of
from gpuviz.analysis.blocks.lifetimes import blocks_between
from gpuviz.analysis.prediction.recorded.parameters import Parameter, layer_in, parameters_among
from gpuviz.core import BLOCK, CPU, NEVER, record_type, select
from gpuviz.core.array_types import Floats, Indexes, Mask, Record, Times
from gpuviz.errors import GpuvizError
from gpuviz.session.tables.rows import PHASES, Oom
from gpuviz.session.trace import Trace

NO_PHASE, FORWARD, BACKWARD, OPTIMIZER = range(len(PHASES))
FOREVER = math.inf
CHUNKS_READ = 4  # A prediction reads this many chunks, so that it costs the same however long the run is.

_LOSS = re.compile(r"cross_entropy|log_softmax|nll_loss|LMLoss")


PlannedRecord = Record[Literal["planned"]]  # One block of a workload.
PlannedBlocks = NDArray[PlannedRecord]
Positions = Floats  # In the order of events.
PLANNED: np.dtype[PlannedRecord] = record_type(
    requested="i8",
    **dict.fromkeys(("start", "end", "done"), "f8"),  # `end` is the free, and `done` its completion.
    **dict.fromkeys(("owner", "origin", "role", "phase", "module", "tensor"), "i4"),
    # The shares of its size that grow with the batch and with its square, and the least and most of the first.
    **dict.fromkeys(("linear", "square", "least", "most"), "f8"),
)


# Where an optimizer step begins and ends.
OptimizerSteps = NDArray[Record[Literal["optimizer step"]]]


def steps_from(starts: ArrayLike, ends: ArrayLike) -> OptimizerSteps:
    return np.column_stack([starts, ends]).astype(float).ravel().view(record_type(start="f8", end="f8"))


class Sites(NamedTuple):
    places: list[object]
    site_of: Indexes  # For each block.


class Peak(NamedTuple):
    bytes: int
    position: float


def _site(owner: Owner) -> object:
    """An owner without the user's outer calls or line numbers, so that it is the same in another cell or recording."""
    callers = call_site(owner) or owner.stack
    first = max((n for n, line in enumerate(callers) if line.author is Author.USER), default=0)
    lines = tuple(
        (line.function, re.sub(r"\b\d+\b", "0", line.text or "") or line.line) for line in owner.stack[first:]
    )
    return lines, owner.module, owner.phase


@dataclass(frozen=True)
class Workload:
    trace: Trace
    device: int
    blocks: PlannedBlocks  # In order of `start`.
    times: Times  # The time of each whole position.
    steps: OptimizerSteps
    releases: Positions  # The positions at which the job emptied the allocator's cache.
    modules: list[str]  # Paths, by a block's `module`. The first is empty, and stands for none.
    tensors: list[Tensor]  # By a block's `tensor`. The first stands for an unknown one.
    parameters: list[Parameter]
    batch: int | None = None  # The recorded batch size, if shapes show it.

    def with_blocks(self, *parts: PlannedBlocks, **changes: Any) -> Workload:
        blocks = np.concatenate(parts)
        return replace(self, blocks=blocks.take(np.argsort(blocks["start"], kind="stable")), **changes)

    def owner(self, number: int) -> Owner:
        return owners_of(self.trace)[int(number)]

    def module_number(self, path: str) -> int:
        if path not in self.modules:
            self.modules.append(path)
        return self.modules.index(path)

    def position(self, time: int) -> float:
        """A position after every event up to that time, and before the next."""
        return float(np.searchsorted(self.times, time, "right")) - 0.5

    @property
    def last_position(self) -> float:
        ends = self.blocks["done"][self.blocks["done"] != FOREVER]
        return float(max(self.blocks["start"].max(initial=0), ends.max(initial=0), self.steps["end"].max(initial=0)))

    def live_at(self, position: float) -> Mask:
        """A mask of the blocks that are allocated there."""
        return (self.blocks["start"] <= position) & (self.blocks["end"] > position)

    def peak(self, start: float = -FOREVER, end: float = FOREVER) -> Peak:
        """The most bytes that are requested at once in that span, and the position where that is."""
        blocks = self.blocks
        order = np.argsort(blocks["end"], kind="stable")
        freed = np.append(0, blocks["requested"][order].cumsum())
        levels = blocks["requested"].cumsum() - freed[np.searchsorted(blocks["end"][order], blocks["start"], "right")]
        inside = np.flatnonzero((blocks["start"] >= start) & (blocks["start"] < end))
        if not len(inside):
            return Peak(0, start)
        highest = inside[levels[inside].argmax()]
        return Peak(int(levels[highest]), float(blocks["start"][highest]))

    def sites(self) -> Sites:
        """The different places that allocate, and each block's index into them."""
        numbers, index = np.unique(self.blocks["owner"], return_inverse=True)
        found: dict[object, int] = {}
        of_owner = [found.setdefault(_site(self.owner(number)), len(found)) for number in numbers.tolist()]
        return Sites(list(found), np.array(of_owner, int)[index])

    def layers_of(self, blocks: PlannedBlocks) -> NDArray[np.object_]:
        """The path of each block's numbered layer, or an empty one."""
        return np.array([layer_in(path) for path in self.modules], object)[blocks["module"]]

    def made_by(self, is_chosen: Callable[[Owner], bool]) -> Mask:
        """A mask of the blocks whose owner is chosen."""
        return owners_of(self.trace).mask(self.blocks["owner"], is_chosen)

    def made_by_a_loss(self) -> Mask:
        """A mask of the blocks that a cross entropy made, going forward or backward."""
        return self.made_by(lambda owner: any(_LOSS.search(line.function) for line in owner.stack[-2:]))

    def forward_starts(self, chosen: Mask | bool = True) -> Positions:
        """The position at which each unbroken run of the chosen forward blocks begins."""
        is_forward = (self.blocks["phase"] == FORWARD) & chosen
        return self.blocks["start"][np.diff(is_forward.astype(int), prepend=0) > 0]

    def passes(self) -> Indexes:
        """The index of the first forward block of each pass. A pass includes its backward pass and optimizer."""
        phased = np.flatnonzero(self.blocks["phase"] != NO_PHASE)
        is_forward = self.blocks["phase"][phased] == FORWARD
        return phased[is_forward & ~np.append(False, is_forward[:-1])]


def free_at(blocks: PlannedBlocks, chosen: Mask | Indexes | slice | int, position: Positions | float) -> None:
    blocks["end"][chosen] = blocks["done"][chosen] = position


def _span(trace: Trace, device: int, around: int) -> tuple[int, int]:
    starts, chunks = trace.chunks(device)
    middle = max(bisect_right(starts, around) - 1, 0)
    if not chunks or not chunks[middle].offset:
        raise GpuvizError(f"{trace.name}: the detail that a prediction needs was trimmed to keep within max_disk")
    last = min(max(middle + 2, CHUNKS_READ), len(starts))
    first = max(last - CHUNKS_READ, 0)
    since, until = trace.untrimmed_around(device, around)
    return max(starts[first] if first else 0, since), min(starts[last] - 1 if last < len(starts) else NEVER - 1, until)


def _releases(trace: Trace, device: int, start: int, end: int) -> Times:
    """When segments were given back. That is left out if the allocator may have done it to make room."""
    replay = trace.replay_at(device, end)
    if replay is None or len(trace.notes.retries) or trace.notes.ooms:
        return np.zeros(0, np.int64)
    ends = replay.spans()["end"]
    return np.unique(ends[(ends >= start) & (ends <= end)])


def _paths_within_layers(owners: list[Owner], index: Indexes) -> tuple[list[str], Indexes]:
    """Modules' paths, and each block's index into them. `index` is each block's owner.

    A layer may call a module outside the model's tree, such as a fused kernel's. Its blocks count as the layer's.
    """
    paths = [owner.module or "" for owner in owners]
    numbers = {path: n for n, path in enumerate(dict.fromkeys(["", *paths]))}
    module = np.array([numbers[path] for path in paths], int)[index]
    nested = (sum(line.function == "_call_impl" for line in owner.stack) > 1 for owner in owners)
    is_stray = np.array([inner and is_outermost(path) for inner, path in zip(nested, paths, strict=True)], bool)[index]
    strays, others = np.flatnonzero(is_stray), np.flatnonzero(~is_stray)
    layers, around = [layer_in(path) for path in numbers], np.concatenate([[0], module[others], [0]])
    for stray, at in zip(strays.tolist(), np.searchsorted(others, strays).tolist(), strict=True):
        if (layer := layers[around[at]]) and layer == layers[around[at + 1]]:
            module[stray] = numbers.setdefault(layer, len(numbers))
    return list(numbers), module


def load(trace: Trace, device: int, *, span: tuple[int, int] | None = None, oom: Oom | None = None) -> Workload:
    """The blocks of a span, by default the one around the peak. With `oom`, it ends with that refused request."""
    start, end = span or _span(trace, device, oom.time if oom else trace.totals(device).peak_at)
    end = oom.time if oom else end
    found = blocks_between(trace, device, start, end, to_their_ends=False)
    role = roles.roles_of(trace).judge(found, device)
    if oom:
        refused = np.array([(0, oom.requested, oom.requested, oom.time, NEVER, NEVER, oom.owner, oom.origin)], BLOCK)
        found, role = np.append(found, refused), np.append(role, roles.roles_of(trace).guesses(refused["owner"]))
    moments = [np.maximum(found["allocated_at"], start), found["free_requested_at"], found["freed_at"]]
    times = np.unique(np.concatenate([each[each <= end] for each in moments]))
    blocks = np.zeros(len(found), PLANNED)
    for name, column in zip(("start", "end", "done"), moments, strict=True):
        blocks[name] = np.where(column <= end, np.searchsorted(times, column), FOREVER)
    for name in ("requested", "owner", "origin"):
        blocks[name] = found[name]
    numbers, index = np.unique(found["owner"], return_inverse=True)
    owners = [owners_of(trace)[number] for number in numbers.tolist()]
    modules, blocks["module"] = _paths_within_layers(owners, index)
    blocks["phase"] = np.array([PHASES.index(owner.phase) for owner in owners], int)[index]
    blocks["phase"][blocks["start"] == 0] *= not start  # A pass that began before the span is not looked into.
    blocks["phase"][role == roles.PARAMETER] = NO_PHASE  # A lazy module makes its own in the first forward pass.
    tensors, tensor = tensors_of(trace, found)
    blocks["role"], blocks["tensor"] = role, tensor + 1
    steps = trace.notes.steps.rows
    steps = steps[(steps["start"] >= start) & (steps["time"] <= end) & (steps["start"] < steps["time"])]
    began, ended = (np.searchsorted(times, steps[name], "right") - gap for name, gap in (("start", 0.6), ("time", 0.4)))
    # A step that has a closure runs the passes too, and updates the parameters only after them.
    in_passes = np.append(0, np.sort(blocks["start"][np.isin(blocks["phase"], (FORWARD, BACKWARD))]))
    began = np.maximum(began, in_passes[np.searchsorted(in_passes, ended).clip(1) - 1] + 0.4)
    releases = np.searchsorted(times, _releases(trace, device, start, end)) - 0.5
    parameters = parameters_among(trace, found, role)
    kept = select(blocks, blocks["end"] > blocks["start"])
    return Workload(
        trace, device, kept, times, steps_from(began, ended), releases, modules, [Tensor(), *tensors], parameters
    )


def with_unseen_parameters(workload: Workload) -> Workload:
    """CPU tensors that are older than the recording have no blocks, but the parameters among them were labelled."""
    if workload.device != CPU:
        return workload
    seen = set(blocks_between(workload.trace, workload.device, 0, NEVER - 1)["address"].tolist())
    labels = workload.trace.notes.tensors.values()
    unseen = [label for label in labels if label.address not in seen and label.shape is not None]
    blocks = np.zeros(len(unseen), PLANNED)
    blocks["requested"] = [size_of(str(label.dtype), label.shape or ()) for label in unseen]
    blocks["role"] = roles.PARAMETER
    free_at(blocks, slice(None), FOREVER)
    return workload.with_blocks(blocks, workload.blocks)
