"""Works out a language model's logits from its embeddings, before its head has run."""

from __future__ import annotations

import math
import re
from collections import Counter
from typing import NamedTuple

from gpuviz.analysis.prediction.recorded.parameters import layer_in, module_classes, shards_in, without_a_teacher
from gpuviz.analysis.prediction.recorded.workload import PlannedBlocks, Workload
from gpuviz.core.array_types import Mask

_UPCASTS = re.compile(r"CausalLM|LMHead")  # Hugging Face's loss for these classes always works in 32 bits.


class Logits(NamedTuple):
    elements: int
    head: str  # The module that makes them.
    is_upcast: bool
    unbegun_decoder: str | None  # The path of its embedding. `elements` is then a guess from the encoder's tokens.


def _tokens(workload: Workload, embedded: PlannedBlocks, row: int) -> int:
    """`row` is the bytes of a norm's weight, which are also a token's unless FSDP has sharded it."""
    size, tensor = embedded[["requested", "tensor"]][embedded["requested"].argmax()].tolist()
    if shape := workload.tensors[tensor].shape:
        return math.prod(shape[:-1])
    return size // row // shards_in(workload.trace)


def logits_of(workload: Workload, forward: Mask) -> Logits | None:
    """`forward` is a mask of the pass's blocks. There are no logits if it is no language model, or fuses its loss."""
    classes, blocks = module_classes(workload.trace), workload.blocks[forward]
    parameters = without_a_teacher(workload.parameters)
    described = {each: f"{each.module} {classes.get(each.module)}".lower() for each in parameters}
    tables = [each for each, words in described.items() if "embed" in words]
    widths = Counter(each.bytes for each, words in described.items() if "norm" in words)
    if not tables or not widths:
        return None
    table, row = max(tables, key=lambda each: each.bytes), widths.most_common(1)[0][0]
    if any("liger" in line.file for line in workload.owner(workload.blocks["owner"][-1]).stack):
        return None
    largest = {each.module: each.bytes for each in sorted(parameters, key=lambda each: each.bytes)}

    def of_the_vocabulary(kind: str) -> list[str]:
        """A module whose weight is tied to the table has none of its own."""
        paths = [path for path, own in classes.items() if own == kind and not layer_in(path)]
        return [path for path in paths if largest.get(path, 0) in (0, table.bytes, table.bytes // row * 4)]

    heads = of_the_vocabulary("Linear") or [path for path in of_the_vocabulary("") if "head" in path]
    embeddings = of_the_vocabulary("Embedding") or [table.module]
    looked_up = [blocks[blocks["module"] == workload.module_number(path)] for path in embeddings]
    if not heads or not (tokens := next((_tokens(workload, each, row) for each in looked_up[::-1] if len(each)), 0)):
        return None
    is_upcast = any(_UPCASTS.search(each.name) for each in workload.trace.notes.module_classes.values())
    return Logits(tokens * (table.bytes // row), heads[-1], is_upcast, None if len(looked_up[-1]) else embeddings[-1])
