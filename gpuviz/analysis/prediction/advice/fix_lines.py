"""The lines to paste for a fix, in the trainer's own arguments where a callback has named the trainer."""

from __future__ import annotations

from typing import NamedTuple

from gpuviz.analysis.prediction.predicting import Change
from gpuviz.session.tables.notes import Notes
from gpuviz.units import listed


class Wording(NamedTuple):
    """Each field is a format string."""

    batch: str = "batch_size = {}"
    evaluation_batch: str = "batch_size = {}"
    accumulation: str = "gradient_accumulation_steps = {}  # in a loop of your own, divide the loss by it"
    checkpoint: str = "x = torch.utils.checkpoint.checkpoint(layer, x, use_reentrant=False)  # for {modules}"
    fused: str = "fused=True  # in the optimizer's arguments"
    # The groups carry the job's own learning rates, betas and weight decay.
    adamw8bit: str = "optimizer = bitsandbytes.optim.AdamW8bit(optimizer.param_groups)  # right after it is made"


_BY_TRAINER = {
    "transformers": Wording(
        batch="per_device_train_batch_size={}",
        evaluation_batch="per_device_eval_batch_size={}",
        accumulation="gradient_accumulation_steps={}",
        checkpoint="{feature}=True",
        fused='optim="adamw_torch_fused"',
        adamw8bit='optim="adamw_bnb_8bit"',
    ),
    "lightning": Wording(
        batch="batch_size={}  # in the training DataLoader",
        evaluation_batch="batch_size={}  # in the validation DataLoader",
        accumulation="accumulate_grad_batches={}  # in the Trainer",
        adamw8bit="optimizer = bitsandbytes.optim.AdamW8bit(optimizer.param_groups)  # in configure_optimizers",
    ),
}


def _wording(notes: Notes) -> Wording:
    wording = _BY_TRAINER.get(notes.info.get("trainer", {}).get("name", ""), Wording())
    is_from_the_hub = any(frame.file.endswith("/transformers/modeling_layers.py") for frame in notes.frames.values())
    if is_from_the_hub and wording.checkpoint == Wording().checkpoint:
        return wording._replace(checkpoint="model.{feature}_enable()")
    return wording


def _checkpointing_feature(notes: Notes) -> str:
    """transformers 5.23 renamed it, and deprecated the old name."""
    is_renamed = (notes.version_of("transformers") or (0, 0)) >= (5, 23)
    return "activation_checkpointing" if is_renamed else "gradient_checkpointing"


def _accumulation(wording: Wording, factor: int, passes_per_step: int | None) -> str:
    if passes_per_step:
        return wording.accumulation.format(factor * passes_per_step)
    return f"gradient_accumulation_steps *= {factor}  # from 1 if it has none; divide a loop's own loss by it"


def lines_for(
    change: Change, notes: Notes, batch: int | None, *, trains: bool, passes_per_step: int | None = 1
) -> list[str]:
    """`batch` and `passes_per_step` are the job's own, as far as its allocations show them."""
    wording, facts, passes = _wording(notes), notes.info.get("trainer", {}), round(1 / change.scale)
    batch = (facts.get("batch") if trains else facts.get("evaluation_batch")) or batch
    size = max(int(batch * change.scale + 1e-6), 1) if batch else f"batch_size // {passes}"
    checkpoint = wording.checkpoint.format(modules=listed(change.checkpoint), feature=_checkpointing_feature(notes))
    lines = {
        "with torch.no_grad():  # around the evaluation": change.no_grad,
        (wording.batch if trains else wording.evaluation_batch).format(size): change.scale != 1,
        _accumulation(wording, passes, facts.get("accumulation", passes_per_step)): change.accumulate and passes > 1,
        checkpoint: change.checkpoint,
        wording.fused: change.optimizer == "fused",
        wording.adamw8bit: change.optimizer == "adamw8bit",
    }
    return [line for line, applies in lines.items() if applies]
