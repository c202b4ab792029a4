"""What a recording knows about a model's parameters and its repeated layers."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from typing import NamedTuple

import numpy as np

from gpuviz.analysis.attribution import roles
from gpuviz.analysis.attribution.module_names import is_outermost
from gpuviz.core.array_types import Blocks, RoleNumbers
from gpuviz.session.trace import Trace
from gpuviz.terminal import as_unicode

_NUMBERED = re.compile(r"(?:[^.]*\.)*?\d+(?![^.])")


class Parameter(NamedTuple):
    """A parameter or a buffer. Only `bytes` is known for every one."""

    bytes: int
    module: str = ""
    shape: tuple[int, ...] | None = None
    trains: bool | None = None
    allocated_at: int = 0

    @property
    def elements(self) -> int:
        """Without a shape, it is taken to be 32-bit."""
        return self.bytes // 4 if self.shape is None else math.prod(self.shape)


def parameters_among(trace: Trace, blocks: Blocks, role: RoleNumbers) -> list[Parameter]:
    """The parameters that were live when the last of these blocks was allocated."""
    latest = blocks["allocated_at"][role != roles.OTHER].max(initial=0)
    live = blocks["free_requested_at"] > latest
    labelled = roles.roles_of(trace).labelled(blocks)
    found = []
    for index in np.flatnonzero(live & (role == roles.PARAMETER)).tolist():
        size, allocated_at = blocks[["requested", "allocated_at"]][index].tolist()
        if index in labelled:
            label = trace.notes.tensors[int(blocks["address"][index])]
            shape = None if label.shape is None else tuple(map(int, label.shape))
            found.append(Parameter(size, as_unicode(str(label.module)), shape, label.trains, allocated_at))
        elif not labelled:
            found.append(Parameter(size))
    return found


def trainable(parameters: list[Parameter]) -> list[Parameter]:
    """Where the recording does not say which parameters train, it is all of them, or else only LoRA's."""
    if any(each.trains is not None for each in parameters):
        return [each for each in parameters if each.trains]
    return [each for each in parameters if "lora_" in each.module] or parameters


def shards_in(trace: Trace) -> int:
    """How many ranks share each parameter, taking FSDP2 to shard over all of them."""
    return trace.world_size if any(each.name.startswith("FSDP") for each in trace.notes.module_classes.values()) else 1


def without_a_teacher(parameters: list[Parameter]) -> list[Parameter]:
    """A frozen model that runs beside the one that trains often has the same paths."""
    training = {each.module for each in parameters if each.trains}
    return [each for each in parameters if each.trains or each.module not in training]


def layer_in(path: str) -> str:
    """The numbered layer that a module is a part of, as `h.3` is for `h.3.mlp`. It is empty if there is none."""
    found = _NUMBERED.match(path)
    return found[0] if found else ""


class LayerSize(NamedTuple):
    bytes: int = 0
    parameters: int = 0
    channels: int = 0  # Of its last convolution, if it has one whose shape is known.

    def activations_over(self, other: LayerSize) -> tuple[float, float]:
        """The least and the most that this layer's activations are likely to be, as a multiple of another's.

        In a vision model, a layer of twice the width has four times the parameters and a quarter of the pixels.
        """
        if not self.bytes or not other.bytes:
            return 1, 1
        depth = self.parameters / other.parameters
        weights = self.bytes / other.bytes / depth
        guesses = [1 / math.sqrt(weights) if weights > 1 else weights]
        guesses += [other.channels / self.channels] if self.channels and other.channels else []
        return depth * min(guesses), depth * max(guesses)


def layer_sizes(parameters: list[Parameter]) -> dict[str, LayerSize]:
    sizes = defaultdict[str, LayerSize](LayerSize)
    for each in without_a_teacher(parameters):
        so_far = sizes[layer := layer_in(each.module)]
        channels = each.shape[0] if each.shape and len(each.shape) > 3 else so_far.channels
        sizes[layer] = LayerSize(so_far.bytes + each.bytes, so_far.parameters + 1, channels)
    return sizes


def module_classes(trace: Trace) -> dict[str, str]:
    """Each module's class by its path, in the model's own order. The class is empty where an old file lacks it."""
    notes = trace.notes
    named = [(row.name, notes.module_classes[number].name) for number, row in sorted(notes.modules.items())]
    listed = [(path, kind) for model in notes.models.values() for path, kind in model.modules]
    found = {path: "" if path == kind else kind for path, kind in [*listed, *named] if not is_outermost(path)} | dict(
        listed
    )
    return {as_unicode(path): as_unicode(kind) for path, kind in found.items()}
