"""The fixes that the job's libraries or platform rule out, or that need a caveat. Each reason is a sentence."""

from __future__ import annotations

from gpuviz.analysis import frameworks
from gpuviz.session.tables.model_rows import ModuleFacts
from gpuviz.session.tables.notes import Notes

_FIRST_ROCM_THAT_EXPANDS = (7, 0)
_FIRST_TRANSFORMERS_NOT_REENTRANT = (5, 0)


def _clips_under_mixed_precision(notes: Notes) -> bool | None:
    """Without Lightning's callback, this is read from the code that has run. None if the job may yet clip."""
    facts = notes.info.get("trainer", {})
    if frameworks.has_run(notes, frameworks.LIGHTNING_MIXED_CLIPPING):
        return True
    if "precision" in facts:
        return facts["precision"] in frameworks.MIXED_PRECISIONS and facts.get("clips")
    return None if frameworks.has_run(notes, frameworks.LIGHTNING_MIXED_STEP) and not len(notes.steps) else False


def refuses_fused(notes: Notes) -> str | None:
    if _clips_under_mixed_precision(notes):
        return "Lightning's mixed precision cannot clip the gradients of a fused optimizer."
    return None


def fused_caveat(notes: Notes) -> str | None:
    if _clips_under_mixed_precision(notes) is None:
        return "Lightning's mixed precision rejects a fused optimizer if the job clips gradients."
    return None


def refuses_accumulation(notes: Notes) -> str | None:
    """Lightning rejects only its own argument. The job can still accumulate in its own training step."""
    is_automatic = notes.info.get("trainer", {}).get("automatic_optimization")
    if is_automatic is False or frameworks.has_run(notes, frameworks.LIGHTNING_MANUAL_STEP):
        return "Lightning rejects accumulate_grad_batches under manual optimization."
    return None


def refuses_8_bit(notes: Notes) -> str | None:
    if any(row.options.get("optim_bits") == 8 for row in notes.optimizers.values()):
        return "The optimizer is 8-bit already."
    if frameworks.has_run(notes, frameworks.FSDP2):
        return "bitsandbytes' optimizers cannot update FSDP2's parameters."
    return None


def refuses_expandable_segments(notes: Notes) -> str | None:
    if (rocm := notes.version_of("hip")) and rocm < _FIRST_ROCM_THAT_EXPANDS:
        return "ROCm ignores expandable segments before version 7."
    if notes.info.get("vllm") == "sleeps":
        return "vLLM's sleep mode cannot use expandable segments."
    return None


def expandable_segments_caveat(notes: Notes) -> str | None:
    if notes.info.get("vllm"):
        return "vLLM is loaded, and expandable segments can break its sleep mode and its sharing of weights."
    if notes.info.get("wsl"):
        return "On some WSL2 machines, the first allocation fails with expandable segments."
    return None


def checkpoint_call(notes: Notes, model: ModuleFacts) -> str | None:
    """The model's own call that turns checkpointing on, if it supports one.

    An older transformers is reentrant by default, which fails where the inputs need no gradient, as with LoRA.
    """
    if not (method := model.checkpoint_method) or not method.isidentifier():
        return None
    version = notes.version_of("transformers")
    is_reentrant = method == frameworks.HUB_CHECKPOINTING and version and version < _FIRST_TRANSFORMERS_NOT_REENTRANT
    arguments = 'gradient_checkpointing_kwargs={"use_reentrant": False}' if is_reentrant else ""
    return f"model.{method}({arguments})"


def sdpa_line(model: ModuleFacts) -> str | None:
    """The line that gives one of transformers' models fused attention, if it supports that and does not have it."""
    if model.attention != "eager" or not model.supports_sdpa:
        return None
    if model.sets_attention:
        return 'model.set_attn_implementation("sdpa")'
    return 'attn_implementation="sdpa"  # in from_pretrained'
