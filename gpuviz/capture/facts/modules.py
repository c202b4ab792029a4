"""Reads a model's modules into rows of `module_facts`, without running any of the job's code."""

from __future__ import annotations

import sys
from types import ModuleType
from typing import Any, NamedTuple

from gpuviz.capture.referrers.objects import own_dict
from gpuviz.capture.torch_internals import COMPILED_MODULE, SUBMODULES
from gpuviz.session.tables.model_rows import ModuleFacts

from .weights import Weights

_DEEPEST = 200
_CHECKPOINT_SWITCH = "gradient_checkpointing"
# For each library: the flag which says that a model can checkpoint, and the methods that turn it on, newest first.
_CHECKPOINTING = {
    "transformers": (
        "supports_gradient_checkpointing",
        ("activation_checkpointing_enable", "gradient_checkpointing_enable"),
    ),
    "diffusers": ("_supports_gradient_checkpointing", ("enable_gradient_checkpointing",)),
}
# transformers' names.
_SETS_ATTENTION, _CAN_SET_ATTENTION = "set_attn_implementation", "_can_set_attn_implementation_cached_value"
_ATTENTION, _ATTENTION_TABLE, _SUPPORTS_SDPA = (
    "_attn_implementation_internal",
    "ALL_ATTENTION_FUNCTIONS",
    "_supports_sdpa",
)


def children_of(module: object) -> list[Any]:
    return [child for child in list(own_dict(module).get(SUBMODULES, {}).values()) if child is not None]


class _Kind(NamedTuple):
    """What all modules of a class share."""

    builtin: str | None
    checkpoints: bool | None
    checkpoint_method: str | None
    supports_sdpa: bool | None
    sets_attention: bool | None


def _class_flag(kind: type, name: str) -> bool | None:
    value = next((vars(base)[name] for base in kind.__mro__ if name in vars(base)), None)
    return value if type(value) is bool else None


def _bases_from(library: str, kind: type) -> list[type]:
    return [base for base in kind.__mro__ if str(base.__module__).partition(".")[0] == library]


def _checkpoint_method(kind: type) -> str | None:
    for library, (flag, methods) in _CHECKPOINTING.items():
        bases = _bases_from(library, kind)
        if bases and _class_flag(kind, flag):
            return next((method for method in methods if any(method in vars(base) for base in bases)), None)
    return None


def _sets_attention(kind: type) -> bool:
    """Every model has the method, but it only warns unless the model's own file looks attention up in the table."""
    if not any(_SETS_ATTENTION in vars(base) for base in _bases_from("transformers", kind)):
        return False
    known = _class_flag(kind, _CAN_SET_ATTENTION)
    return _ATTENTION_TABLE in own_dict(sys.modules.get(kind.__module__)) if known is None else known


def _attention(module: object) -> str | None:
    name = own_dict(own_dict(module).get("config")).get(_ATTENTION)
    return name if type(name) is str else None


def _describe_class(torch: ModuleType, kind: type) -> _Kind:
    public = vars(torch.nn)
    builtins = (base for base in kind.__mro__ if base is not torch.nn.Module and public.get(base.__name__) is base)
    builtin = next((base.__name__ for base in builtins), None)
    supports_sdpa = _class_flag(kind, _SUPPORTS_SDPA) if _bases_from("transformers", kind) else None
    sets_attention = None if supports_sdpa is None else _sets_attention(kind)
    return _Kind(
        builtin, _class_flag(kind, _CHECKPOINT_SWITCH), _checkpoint_method(kind), supports_sdpa, sets_attention
    )


def _is_training(module: object) -> bool:
    """torch.compile's wrapper has no flag of its own. A scripted module's is out of reach, and counts as on."""
    children = own_dict(module).get(SUBMODULES)
    inner = children.get(COMPILED_MODULE, module) if isinstance(children, dict) else module
    return own_dict(inner).get("training") is not False


class Describer:
    """It holds references to tensors, so use it once and drop it."""

    def __init__(self, torch: ModuleType, numbers: dict[int, int], modules: list[Any]) -> None:
        """`numbers` has the tracker's number for the `id()` of each of `modules`."""
        self._torch, self._numbers = torch, numbers
        self._weights = Weights(torch, modules)
        self._kinds: dict[type, _Kind] = {}
        self._seen: set[int] = set()
        self._rows: dict[int, ModuleFacts] = {}

    def rows(self, models: list[Any]) -> list[ModuleFacts]:
        for model in models:
            self._add(model, parent=0, place=0, depth=0)
        return sorted(self._rows.values(), key=lambda row: row.number)

    def _add(self, module: object, parent: int, place: int, depth: int) -> bool:
        """Returns whether anything in the module checkpoints. One with two parents is listed under the first."""
        if id(module) in self._seen or depth > _DEEPEST:
            return False
        self._seen.add(id(module))
        if (kind := self._kinds.get(type(module))) is None:
            kind = self._kinds[type(module)] = _describe_class(self._torch, type(module))
        switch = own_dict(module).get(_CHECKPOINT_SWITCH)
        checkpoints = switch if type(switch) is bool else kind.checkpoints
        parameters: list[Any] = self._weights.of(module)
        if number := self._numbers.get(id(module), 0):
            name, training = type(module).__name__, _is_training(module)
            row = ModuleFacts(number, parent, place, name, kind.builtin, training, parameters, checkpoints)
            if kind.supports_sdpa is not None:
                row = row._replace(
                    attention=_attention(module), supports_sdpa=kind.supports_sdpa, sets_attention=kind.sets_attention
                )
            self._rows[number] = row
        elif parent:  # The parts of a scripted module have no numbers.
            self._rows[parent].parameters.extend(parameters)
        inside = [self._add(child, number or parent, i, depth + 1) for i, child in enumerate(children_of(module))]
        if number and kind.checkpoint_method:  # The model's method sets the switches of its layers.
            method, is_on = kind.checkpoint_method, checkpoints or any(inside)
            self._rows[number] = self._rows[number]._replace(checkpoints=is_on, checkpoint_method=method)
        return checkpoints or any(inside)
