"""The lines to paste for a fix: in the trainer's own arguments, or with the methods that the model really has."""

from __future__ import annotations

from typing import NamedTuple

from gpuviz.analysis import frameworks
from gpuviz.analysis.prediction.change import Change
from gpuviz.analysis.prediction.changes import checkpointing
from gpuviz.analysis.prediction.changes.smaller import LORA_RANK
from gpuviz.analysis.prediction.recorded import large_tensors
from gpuviz.analysis.prediction.recorded.workload import Workload
from gpuviz.analysis.prediction.step.baseline import Baseline
from gpuviz.session.tables.notes import Notes
from gpuviz.session.tables.variable_rows import RELEASE, UnusedRow
from gpuviz.terminal import printable

from . import stack
from .layer_lines import as_an_expression, lines_to_shard

_RENAMED_CHECKPOINTING = (5, 23)  # In transformers, which deprecated the old name then.


class Wording(NamedTuple):
    """Each field is a format string."""

    batch: str = "batch_size = {}"
    evaluation_batch: str = "batch_size = {}"
    accumulation: str = "gradient_accumulation_steps = {}  # in a custom loop, divide the loss by it"
    fused: str = "fused=True  # in the optimizer's arguments"
    # The groups carry the job's own learning rates, betas and weight decay.
    adamw8bit: str = "optimizer = bitsandbytes.optim.AdamW8bit(optimizer.param_groups)  # right after it is made"


_BY_TRAINER = {
    "transformers": Wording(
        batch="per_device_train_batch_size={}",
        evaluation_batch="per_device_eval_batch_size={}",
        accumulation="gradient_accumulation_steps={}",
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
_LORA = f'peft.LoraConfig(r={LORA_RANK}, target_modules="all-linear"), autocast_adapter_dtype=False'


def _wording(notes: Notes) -> Wording:
    wording = _BY_TRAINER.get(frameworks.trainer_of(notes) or "", Wording())
    by_hand = "gradient_accumulation_steps = {}  # in training_step: scale the loss, and delay the step"
    return wording._replace(accumulation=by_hand) if stack.refuses_accumulation(notes) else wording


def batch_lines(
    change: Change, notes: Notes, batch: int | None, passes_per_step: int | None, *, trains: bool
) -> list[str]:
    """`batch` and `passes_per_step` are the job's own, where they are known."""
    wording, parts = _wording(notes), round(1 / change.scale)
    size = max(round(batch * change.scale), 1) if batch else f"batch_size // {parts}"
    remark = f"or = {parts} if it is unset; in a custom loop, divide the loss by it"
    accumulation = f"gradient_accumulation_steps *= {parts}  # {remark}"
    if passes_per_step:
        accumulation = wording.accumulation.format(round(passes_per_step / change.scale))
    return [(wording.batch if trains else wording.evaluation_batch).format(size), *[accumulation] * change.accumulate]


def optimizer_lines(name: str, notes: Notes) -> list[str]:
    line = getattr(_wording(notes), name)
    return ["import bitsandbytes"] * ("bitsandbytes." in line) + [line]


def own_checkpointing(notes: Notes, call: str | None) -> str | None:
    """`call` is the model's own method for checkpointing.

    An old file shows only whether transformers built the model.
    """
    is_renamed = (notes.version_of("transformers") or (0, 0)) >= _RENAMED_CHECKPOINTING
    feature = "activation_checkpointing" if is_renamed else "gradient_checkpointing"
    if not notes.module_facts and frameworks.has_run(notes, frameworks.HUB_LAYER):
        call = f"model.{feature}_enable()"
    return f"{feature}=True" if call and frameworks.trainer_of(notes) == "transformers" else call


def _checkpoint_lines(workload: Workload, patterns: tuple[str, ...]) -> list[str]:
    notes, lines, chosen = workload.trace.notes, [], checkpointing.chosen_layers(workload, patterns)
    for model, layers in chosen.items():
        # A wrapper, such as PEFT's, passes the call on to the model inside it.
        around = [each for each in layers[0].lineage if all(each in layer.lineage for layer in layers)]
        calls = (
            stack.checkpoint_call(notes, notes.module_facts[m.number]) for m in around if not workload.models.is_coarse
        )
        which = f"  # model is the {model.kind!r}" * (sum(bool(each.all_weights) for each in workload.models.roots) > 1)
        if own := own_checkpointing(notes, next(filter(None, calls), None)):
            lines.append(own + which)
        else:
            lines += [
                "import functools",
                "from torch.utils.checkpoint import checkpoint",
                f"for layer in {as_an_expression(workload, layers, 'model')}:{which}",
                "    layer.forward = functools.partial(checkpoint, layer.forward, use_reentrant=False)",
            ]
    return lines


def _attention_line(baseline: Baseline) -> str:
    workload = baseline.likely
    if own := next(filter(None, map(stack.sdpa_line, workload.facts_of(baseline.call))), None):
        return own
    owner = workload.owner(workload.blocks["owner"][large_tensors.attention_scores(workload)].max(initial=0))
    if frameworks.MULTIHEAD_ATTENTION.is_among(owner.stack):
        return "need_weights=False  # in each call of MultiheadAttention"
    if frameworks.HUB_MODEL.is_among(owner.stack):
        return 'attn_implementation="sdpa"  # in from_pretrained'
    place = printable(owner.place)
    return f"torch.nn.functional.scaled_dot_product_attention(q, k, v, attn_mask)  # for the scores at {place}"


def _loss_lines(notes: Notes) -> list[str]:
    inputs = ["# In place of the logits and their loss. `head` is the last Linear, and `hidden` is its input."]
    if frameworks.has_run(notes, frameworks.CAUSAL_LOSS):
        inputs = [
            "# In place of model(input_ids, labels=labels).loss:",
            "hidden = model.get_decoder()(input_ids, attention_mask=attention_mask).last_hidden_state[:, :-1]",
            "head, labels = model.get_output_embeddings(), labels[:, 1:]",
        ]
    count = large_tensors.CHUNKS_OF_LOGITS
    return [
        *inputs,
        "from torch.utils.checkpoint import checkpoint",
        'def part(x, y): return torch.nn.functional.cross_entropy(head(x).float(), y, reduction="sum")',
        f"parts = zip(hidden.flatten(0, -2).chunk({count}), labels.flatten().chunk({count}))",
        "loss = sum(checkpoint(part, x, y, use_reentrant=False) for x, y in parts) / (labels != -100).sum()",
    ]


def _delete(variable: UnusedRow) -> str:
    if variable.name == frameworks.CELL_OUTPUTS:
        return RELEASE
    where = f", in {printable(variable.function)}()" if variable.function else ""
    if variable.is_replaced:
        return f"del {variable.name}  # as the last line of the loop at line {variable.line}{where}"
    return f"del {variable.name}" + (f"  # after its last use, at line {variable.line}{where}" if variable.line else "")


def lines_for(change: Change, baseline: Baseline) -> list[str]:
    workload, notes, batch = baseline.likely, baseline.likely.trace.notes, baseline.batch and baseline.batch.size
    freeing = [RELEASE] * bool(baseline.left_over) + [_delete(each) for each in workload.unused if change.free]
    lines = list(dict.fromkeys(freeing))
    plain = {
        "with torch.no_grad():  # around the evaluation": change.no_grad,
        "model.train()  # before the training loop": change.train_mode,
        "eval_accumulation_steps=1": change.offload,
        "model = model.to(torch.bfloat16)  # before it goes to the GPU": change.bfloat16,
        f"truncation=True, max_length={change.length}  # in the tokenizer's call, or cut the ids": change.length,
    }
    lines += filter(plain.get, plain)
    if change.attention:
        lines.append(_attention_line(baseline))
    if change.scale != 1:
        lines += batch_lines(change, notes, batch, baseline.passes_seen, trains=baseline.trains)
    if change.checkpoint and not change.train_mode:
        lines += _checkpoint_lines(workload, change.checkpoint)
    if change.lora:
        lines += ["import peft", f"model = peft.get_peft_model(model, {_LORA})  # before the optimizer is made"]
    lines += _loss_lines(notes) if change.chunks else []
    lines += lines_to_shard(workload, change.gpus) if change.gpus else []
    return lines + (optimizer_lines(change.optimizer, notes) if change.optimizer else [])
