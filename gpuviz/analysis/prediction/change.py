"""A change to the job: its parts, its description, and the workload that results."""

from __future__ import annotations

import math
from typing import NamedTuple

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.units import counted, listed

from .changes import checkpointing, optimizers, sharding, smaller
from .recorded import large_tensors
from .recorded.workload import FORWARD, Workload
from .step.baseline import Baseline

_OPTIMIZER_WORDS = {
    "sgd": "SGD with no momentum",
    "adamw": "AdamW",
    "fused": "a fused optimizer",
    "adamw8bit": "8-bit AdamW",
    "adafactor": "Adafactor",
}
_SIMPLE_CHANGES = {
    "free": smaller.without_unused,
    "offload": smaller.with_predictions_offloaded,
    "bfloat16": smaller.in_bfloat16,
    "attention": large_tensors.with_fused_attention,
    "chunks": smaller.with_loss_in_chunks,
}


class Change(NamedTuple):
    scale: float = 1  # The batch is multiplied by this.
    checkpoint: tuple[str, ...] = ()
    optimizer: str | None = None
    accumulate: bool = False  # Whether more passes make up for the smaller batch.
    no_grad: bool = False
    offload: bool = False  # Whether the Trainer moves each batch's predictions to the CPU.
    bfloat16: bool = False
    free: bool = False  # Whether the unused variables are deleted.
    train_mode: bool = False  # Whether model.train() is what turns checkpointing on.
    attention: bool = False  # Whether attention becomes fused.
    chunks: bool = False  # Whether the loss is computed in chunks of the logits.
    length: int | None = None  # Inputs are cut to this many tokens. The baseline must hold no longer input.
    lora: bool = False
    gpus: int | None = None  # The number of GPUs to shard over.

    def plus(self, other: Change) -> Change:
        given = {name: value for name, value in other._asdict().items() if value != self._field_defaults[name]}
        return self._replace(**given)

    @property
    def keeps_the_effective_batch(self) -> bool:
        return self.scale == 1 or (self.accumulate and math.isclose(round(1 / self.scale) * self.scale, 1))

    @property
    def stops_growth(self) -> bool:
        return self.no_grad or self.offload

    def in_words(self, baseline: Baseline) -> str:
        recorded_batch, names = baseline.batch and baseline.batch.size, [each.name for each in baseline.likely.unused]
        own = [name for name in names if name != frameworks.CELL_OUTPUTS]
        shares = {1 / parts: f"1/{parts} of" for parts in range(5, 100)}
        shares |= {1 / 2: "half", 1 / 3: "a third of", 1 / 4: "a quarter of", 1 / 8: "an eighth of"}
        share = f"{shares.get(self.scale, f'{self.scale:g} times')} the batch"
        parts = {
            "%gpuviz release": self.free and (baseline.left_over or frameworks.CELL_OUTPUTS in names),
            f"del {', '.join(own)}": self.free and own,
            "torch.no_grad()": self.no_grad,
            "model.train()": self.train_mode,
            f"cutting inputs to {self.length or 0:,} tokens": self.length,
            "fused attention": self.attention,
            "the loss in chunks": self.chunks,
            "LoRA": self.lora,
            f"FSDP2 on {counted(self.gpus or 0, 'GPU')}": self.gpus,
            "moving predictions to the CPU": self.offload,
            "the model in bfloat16": self.bfloat16,
            f"a batch of {round(recorded_batch * self.scale):,}" if recorded_batch else share: self.scale != 1,
            f"checkpointing {checkpointing.in_words(self.checkpoint)}": self.checkpoint and not self.train_mode,
            _OPTIMIZER_WORDS.get(self.optimizer or "", ""): self.optimizer,
        }
        return listed([words for words, applies in parts.items() if applies])


def changed(workload: Workload, change: Change) -> Workload:
    """Apply every part of the change except the batch size and accumulation."""
    if change.no_grad:  # The same loop's earlier calls may have left their graphs, too.
        owners = workload.blocks["owner"][checkpointing.unused_graphs(workload) & (workload.blocks["phase"] == FORWARD)]
        workload = checkpointing.without_graphs(workload, np.isin(workload.blocks["owner"], owners))
    for name, apply in _SIMPLE_CHANGES.items():
        workload = apply(workload) if getattr(change, name) else workload
    if change.gpus:
        workload = sharding.sharded(workload, change.gpus)
    if change.checkpoint:
        workload = checkpointing.checkpointed(workload, change.checkpoint)
    if change.optimizer is not None:
        workload = optimizers.with_optimizer(workload, change.optimizer)
    return smaller.with_lora(workload) if change.lora else workload
