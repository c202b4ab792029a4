"""The rows about steps, and where their time went."""

from __future__ import annotations

from typing import NamedTuple


class Step(NamedTuple):
    """An optimizer step, which ended at `time`. If it has no length, it is a call of `gpuviz.step()`."""

    time: int
    start: int
    passes: int | None = None  # Calls of `backward()` since the step before. `autograd.grad` is not counted.
    blocked: int | None = None  # For how long, since then, the loop's own threads were inside copies and waits.


class Call(NamedTuple):
    """A call of a module from outside any other, not in a backward pass. `time` is that of its first allocation.

    A later row with the same time and module replaces it.
    """

    time: int
    module: int
    inputs: int | None  # A row of `inputs`.
    elements: int | None  # Of all the tensors that it was given.
    grad: int | None  # 1 if grad mode was on. It is None inside an autograd.Function's forward, which hides it.
    autocast: int | None  # The bits of autocast's dtype, or 0 if it was off.
    training: int | None  # 1 if the module was in training mode.


class Fetch(NamedTuple):
    """A wait for a DataLoader's next batch, which ended at `time`."""

    time: int
    start: int
    loader: int
    owner: int | None = None
    is_first: int | None = None  # 1 for an epoch's first batch. Its wait begins when the workers are started.
    in_background: int | None = None  # 1 on a thread that takes no steps, such as a prefetcher's.


class DeviceStep(NamedTuple):
    """When the GPU ran the step that the host ended at `time`, and how long it spent in each part."""

    time: int
    started_at: int
    ended_at: int
    first_pass_at: int
    forward: int
    backward: int
    optimizer: int
    exposed: int | None = None
    loading: int | None = None  # The time between passes during which the host waited for a DataLoader.
    graphs: int | None = None  # The time in CUDA graphs that hold several parts, or unknown ones.
    gap_start: int | None = None  # The longest stretch between passes.
    gap_end: int | None = None


class Pause(NamedTuple):
    """A garbage collection, which ended at `time`."""

    time: int
    start: int


class LineSample(NamedTuple):
    """Where the main thread was at `time`, outside any forward or backward pass."""

    time: int
    owner: int
