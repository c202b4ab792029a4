"""The facts about a process, which the `info` table holds by name."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple, TypedDict, Unpack


class TrainerFacts(TypedDict, total=False):
    """What a trainer's callback knows, so that a fix can be given in the trainer's own arguments."""

    name: str  # "transformers" or "lightning"
    batch: int
    evaluation_batch: int
    accumulation: int
    # Only Lightning's callback notes these.
    precision: str
    clips: bool | None  # None if the module's own code decides.
    automatic_optimization: bool


class Measurement(TypedDict):
    """Says that `measure` made the recording, with host memory for what the device could not hold."""

    capacities: dict[str, int]  # By a device's number: what PyTorch could have reserved in a real run.
    of_process: bool  # Whether that is the job's own limit, or was given, and is not the GPU's size.
    spilled: int  # The most bytes that were in host memory.
    is_cut_short: bool  # Whether the host's memory ran short too, so that the last OOM is a real one.


class LibraryPool(TypedDict):
    library: str
    device: int
    held: int
    in_use: int


class Info(TypedDict, total=False):
    """Facts about the process. Each is stored as one row of the `info` table."""

    rank: int
    rendezvous: str  # Where the default process group's ranks met: a TCP store's HOST:PORT, or a file store's path.
    mode: tuple[str, str]  # A fallback capture mode, and why it was used.
    left_out: dict[str, str]  # The names in GPUVIZ_OFF, each with what the recording lacks for it.
    collectives_unseen: bool  # Whether collectives could not be recorded, so that having none means nothing.
    nccl_plugin: str  # If gpuviz's plugin was asked for: "on", or else a key of `communicators.PLUGIN_PROBLEMS`.
    bypassing_libraries: list[str]  # Keys of `communicators.BYPASSING_LIBRARIES`.
    unseen_graphs: list[str]  # "older" than the recording, or "foreign" to `torch.cuda.CUDAGraph`.
    cpu: bool  # Whether CPU tensors are recorded.
    succeeded: bool  # Whether the watched code ended without an error.
    error: str | None  # The last line of that error's traceback.
    command_error: str  # How the command of `gpuviz run --` failed, in a process that ended well or cannot tell.
    versions: dict[str, str | None]
    driver: str | None
    folders: dict[str, str]  # Where torch, gpuviz and the standard library are installed.
    user: str | None  # The login name, so that a redacted copy can leave it out of the names of code.
    settings_variable: str
    kernel: bool  # Whether the process is a Jupyter kernel.
    wsl: bool
    vllm: str  # "loaded", or "sleeps" once it has made the pool of its sleep mode.
    gpu_libraries: list[str]  # Other libraries in the process that allocate GPU memory for themselves.
    library_pools: list[LibraryPool]  # What they last said that they hold.
    saw_every_pin: bool  # Whether recording began before any host memory was pinned.
    kill_counter: tuple[str, int]  # The file that counts its cgroup's OOM kills, and the inode of its pid namespace.
    ended_by: tuple[int | None, int | None]  # Under `gpuviz run --`: the signal that killed it, and that count then.
    where: tuple[int, Sequence[tuple[str, int, str]]]  # A time, and the main thread's frames then, outermost first.
    where_since: int  # Since when the main thread had been at that line.
    stays: Sequence[tuple[int, int, Sequence[tuple[str, int, str]]]]  # Its last long stays at a line: from, to, frames.
    raised: tuple[int, str]  # A time and an error, seen as it destroyed a process group or began to exit.
    trainer: TrainerFacts
    measured: Measurement
    untimed: bool  # Whether an imported file held no times.
    ties: str  # How a snapshot's torch chose between equal free blocks.


class InfoRow(NamedTuple):
    name: str
    value: Any  # Its type is given by `Info`.


def info_rows(**facts: Unpack[Info]) -> list[InfoRow]:
    return [InfoRow(name, value) for name, value in facts.items()]


def no_segments(device: int) -> InfoRow:
    """The note that only a device's total of reserved bytes is known, and not its segments."""
    return InfoRow(f"no segments on {device}", True)
