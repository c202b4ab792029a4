"""The rows about the job's models, optimizers and loaders."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple


class ModelRow(NamedTuple):
    name: str  # The class of the outermost module.
    modules: list[tuple[str, str]]  # The path and class of each module in it, in order.
    training: bool  # False after `eval()`.


class OptimizerRow(NamedTuple):
    name: str  # Its class.
    package: str
    options: dict[str, Any]  # The plain values, each from the first parameter group that sets it.
    parameters: list[int] | None = None  # The address of each that an optimizer of this class updates.


class ParameterFacts(NamedTuple):
    """One of a module's own parameters. A file holds it as a plain list."""

    address: int  # Of its first element, so tied weights share it. It is 0 if this rank holds none of it.
    device: int
    bytes: int  # On this rank.
    dtype: str
    shape: list[int]  # Of the whole weight, before it was sharded or packed.
    trains: bool
    shards: int = 1  # How many ranks it is split over.


class ModuleFacts(NamedTuple):
    """One module of a model, whether or not it has run."""

    number: int  # As in `modules`.
    parent: int  # It is 0 for the outermost.
    place: int  # Among its parent's children.
    kind: str  # Its class.
    builtin: str | None  # The nearest class of torch.nn's that it derives from, apart from Module.
    training: bool
    parameters: list[Sequence[Any]]  # Each has the fields of `ParameterFacts`.
    checkpoints: bool | None = None  # Whether its library's switch for checkpointing is on, if it has one.
    checkpoint_method: str | None = None  # The method of its own that turns that switch on.
    # These are known for transformers' models.
    attention: str | None = None  # Its implementation, such as "eager" or "sdpa".
    supports_sdpa: bool | None = None
    sets_attention: bool | None = None  # Whether `set_attn_implementation` works on it.


class Census(NamedTuple):
    """The outermost modules that existed at an OOM or at the end, whether or not they had run."""

    time: int
    models: list[int]


class InputsRow(NamedTuple):
    """The dtype and shape of the first few tensors that a model was called with."""

    number: int
    tensors: list[tuple[str, list[int]]]


class LoaderRow(NamedTuple):
    number: int
    batch: int | None  # On this rank. It is None if a sampler of the job's own, or the data set, makes the batches.
    workers: int
    own_collate: bool  # Whether the job's own function joins the samples, which it needs if they differ in size.
    pins: bool = False
    keeps_workers: bool = False


class TensorRow(NamedTuple):
    """A parameter or a piece of optimizer state that was found at this address."""

    address: int
    time: int
    role: str
    module: str
    dtype: str | None = None
    shape: list[int] | None = None
    trains: bool | None = None  # For a parameter, whether it requires a gradient.
