"""The lines to paste for a fix, in the trainer's own arguments where the job has a trainer."""

from __future__ import annotations

from typing import NamedTuple

from gpuviz.analysis import frameworks
from gpuviz.analysis.prediction.changes.checkpointing import in_words
from gpuviz.analysis.prediction.predicting import Change
from gpuviz.session.tables.notes import Notes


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


def _wording(notes: Notes, method: str | None) -> Wording:
    """`method` is the model's own for checkpointing. An old file shows only whether its layers are transformers'."""
    wording = _BY_TRAINER.get(frameworks.trainer_of(notes) or "", Wording())
    if not notes.module_facts and frameworks.has_run(notes, frameworks.HUB_LAYER):
        method = f"{_checkpointing_feature(notes)}_enable"
    is_usable = method and wording.checkpoint == Wording().checkpoint and method.isidentifier()
    return wording._replace(checkpoint=f"model.{method}()") if is_usable else wording


def _checkpointing_feature(notes: Notes) -> str:
    """transformers 5.23 renamed it, and deprecated the old name."""
    is_renamed = (notes.version_of("transformers") or (0, 0)) >= (5, 23)
    return "activation_checkpointing" if is_renamed else "gradient_checkpointing"


def _accumulation(wording: Wording, factor: int, passes_per_step: int | None) -> str:
    if passes_per_step:
        return wording.accumulation.format(factor * passes_per_step)
    return f"gradient_accumulation_steps *= {factor}  # from 1 if it has none; divide a loop's own loss by it"


def lines_for(
    change: Change,
    notes: Notes,
    batch: int | None,
    *,
    trains: bool,
    passes_per_step: int | None = 1,
    checkpoint_method: str | None = None,
) -> list[str]:
    """`batch` and `passes_per_step` are the job's own, where they are known."""
    wording, passes = _wording(notes, checkpoint_method), round(1 / change.scale)
    size = max(round(batch * change.scale), 1) if batch else f"batch_size // {passes}"
    checkpoint = wording.checkpoint.format(modules=in_words(change.checkpoint), feature=_checkpointing_feature(notes))
    lines = {
        "with torch.no_grad():  # around the evaluation": change.no_grad,
        "eval_accumulation_steps=1": change.offload,
        "model = model.to(torch.bfloat16)  # before it goes to the GPU": change.bfloat16,
        (wording.batch if trains else wording.evaluation_batch).format(size): change.scale != 1,
        _accumulation(wording, passes, passes_per_step): change.accumulate,
        checkpoint: change.checkpoint,
        wording.fused: change.optimizer == "fused",
        wording.adamw8bit: change.optimizer == "adamw8bit",
    }
    return [line for line, applies in lines.items() if applies]
