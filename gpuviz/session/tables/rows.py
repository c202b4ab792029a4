"""The typed row of each table of notes, and its form in a file: the JSON list `[table, *fields]`.

Notes are everything in a recording that is not an allocator event or a collective: names, ranges and samples. Fields
are listed in the order in which docs/reference/format.md stores them. Times are Unix nanoseconds.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict

from .communicators import CommunicatorRow
from .facts import InfoRow
from .group_rows import DestroyedRow, DroppedCalls, GroupRow, LabelRow, ProgressRow, RegisteredRow
from .host_rows import ChildSample, HostError, HostSample
from .model_rows import Census, InputsRow, LoaderRow, ModelRow, ModuleFacts, OptimizerRow, TensorRow
from .step_rows import Call, DeviceStep, Fetch, LineSample, Pause, Step
from .transfers import Transfer, Utilisation
from .variable_rows import HoldersRow, UnusedRow, VariablesRow

PHASES = (None, "forward", "backward", "optimizer")
UNEXPLAINED = "not broken down"  # The only frame of a block that stands for memory of which only the total is known.


class Frame(NamedTuple):
    file: str
    line: int
    function: str


class FrameRow(NamedTuple):
    number: int
    file: str
    line: int
    function: str


class SourceRow(NamedTuple):
    frame: int
    text: str


class ExcerptRow(NamedTuple):
    """The code around a frame of the user's, less the lines that an earlier row has."""

    frame: int
    saved_at: int | None  # When the file was last changed.
    lines: list[tuple[int, str]]  # Each with its number. Strings and comments are blanked.


class StackRow(NamedTuple):
    """A stack is its innermost frame plus the stack of its caller, so stacks share their outer frames."""

    number: int
    parent: int
    frame: int


class ModuleRow(NamedTuple):
    number: int
    name: str


class OwnerRow(NamedTuple):
    number: int
    stack: int
    module: int
    phase: int  # An index into PHASES.


class Origin(NamedTuple):
    """The thread, stream and memory pool that an event came from."""

    number: int
    thread: int
    stream: int
    pool_high: int
    pool_low: int
    turn: int = 0  # The block's place, from 1, among its owner's allocations in a row. It is 0 without shapes.

    @property
    def pool_id(self) -> tuple[int, int]:
        return self.pool_high, self.pool_low

    @property
    def pool(self) -> str:
        return str(self.pool_id)

    @property
    def is_private_pool(self) -> bool:
        return any(self.pool_id)


DEFAULT_ORIGIN = Origin(0, 0, 0, 0, 0)


class ShapeRow(NamedTuple):
    """Describes the blocks with this owner, turn and size. A field that was seen to vary among them is None."""

    number: int
    owner: int
    turn: int
    requested: int
    operator: str | None
    dtype: str | None
    shape: list[int] | None


class CompiledRow(NamedTuple):
    """Says which module and line of the model a frame of torch.compile's generated code stands for."""

    frame: int
    module: str | None
    stack: list[tuple[str, int, str, str]]  # Each frame's file, line, function and text, outermost first.
    backward: bool  # Whether the code is a backward graph's.


class CellRow(NamedTuple):
    execution_count: int
    source: str


class CellFileRow(NamedTuple):
    """Maps the file name that IPython gave a cell's code to the cell."""

    file: str
    execution_count: int
    line_offset: int


class DeviceProperties(TypedDict, total=False):
    name: str
    total_memory: int | None
    capability: str
    multiprocessors: int
    uuid: str
    pci: list[int | None]
    integrated: bool  # Whether it shares the host's memory.
    # The bytes that cuBLAS, and then cuBLASLt, take for each thread and stream. The second is 0 if they share one.
    workspaces: list[int]


class DeviceRow(NamedTuple):
    device: int
    properties: DeviceProperties


class FatalRow(NamedTuple):
    """Says that an out-of-memory error was seen to escape the watched code."""

    time: int
    fatal: bool = True


class Range(NamedTuple):
    """A notebook cell or a `gpuviz.mark`. It is written once when it begins, and again when it ends."""

    number: int
    kind: str  # "cell" or "mark"
    name: int | str  # A cell's execution count, or a mark's text.
    start: int
    end: int | None
    failed: bool = False  # Whether an error or an interrupt ended the cell.

    @property
    def title(self) -> str:
        return str(self.name) if self.kind == "mark" else f"cell [{self.name}]"


class Oom(NamedTuple):
    time: int
    device: int
    requested: int
    device_free: int
    owner: int
    origin: int


class Gap(NamedTuple):
    """A span in which totals are inexact, because events were dropped or replay had drifted from the allocator."""

    device: int
    start: int
    end: int
    dropped: int


class Loss(NamedTuple):
    """A span that the recording should cover but does not, with a sentence that says why."""

    start: int
    end: int
    message: str


class Thinned(NamedTuple):
    """Says that some rows from before `time` were left out, to bound the file's size.

    The table is `marks`, `steps`, `calls`, `fetches`, `pauses` or `ooms`.
    For steps, `time` is the end of the step that came right after them.
    """

    time: int
    table: str
    removed: int
    duration: int | None = None  # Of those pauses, in all.
    device: int | None = None  # Of those OOMs.


class SettingsRow(NamedTuple):
    time: int
    text: str


class Retries(NamedTuple):
    """How often the allocator has emptied its cache and tried again since the previous row."""

    time: int
    retries: int


class PinnedSample(NamedTuple):
    time: int
    held: int
    in_use: int | None
    blocks: int
    pin_calls: int | None
    pin_ns: int | None
    peak_held: int


class DriverSample(NamedTuple):
    """The driver's figures for one device, with PyTorch's reserved bytes at the same moment."""

    device: int
    time: int
    total: int | None = None
    used: int | None = None
    reserved: int | None = None
    own: int | None = None
    others: int | None = None
    limit: int | None = None  # Set by torch.cuda.set_per_process_memory_fraction.
    available: int | None = None  # What the host has free, if the GPU shares its memory.

    @property
    def outside(self) -> int | None:
        """Bytes in use on the device that are not in this process's PyTorch segments, other processes' included."""
        return None if self.used is None or self.reserved is None else max(self.used - self.reserved, 0)


# In these tables the first field is a key, and a later row replaces an earlier one.
KeyedNote = (
    ExcerptRow
    | FrameRow | SourceRow | StackRow | ModuleRow | OwnerRow | Origin | CellFileRow | CellRow | DeviceRow | InfoRow
    | LabelRow | GroupRow | DestroyedRow | RegisteredRow | ProgressRow | TensorRow | FatalRow | HoldersRow
    | ShapeRow | CompiledRow | ModelRow | OptimizerRow | ModuleFacts | Census | InputsRow | LoaderRow
    | VariablesRow | UnusedRow | CommunicatorRow
)  # fmt: skip
HostNote = HostSample | ChildSample | HostError
StepNote = Step | Call | Fetch | DeviceStep | LineSample | Transfer | Utilisation
Sample = HostNote | StepNote | Pause | Retries | DroppedCalls | PinnedSample | DriverSample
Note = KeyedNote | Sample | Range | Oom | Gap | Loss | Thinned | SettingsRow

ROW_TYPES: dict[str, type[Note]] = {
    "frames": FrameRow,
    "source": SourceRow,
    "excerpts": ExcerptRow,
    "stacks": StackRow,
    "modules": ModuleRow,
    "owners": OwnerRow,
    "origins": Origin,
    "shapes": ShapeRow,
    "compiled": CompiledRow,
    "models": ModelRow,
    "optimizers": OptimizerRow,
    "module_facts": ModuleFacts,
    "censuses": Census,
    "inputs": InputsRow,
    "loaders": LoaderRow,
    "cell_files": CellFileRow,
    "cells": CellRow,
    "devices": DeviceRow,
    "info": InfoRow,
    "labels": LabelRow,
    "groups": GroupRow,
    "communicators": CommunicatorRow,
    "destroyed": DestroyedRow,
    "registered": RegisteredRow,
    "progress": ProgressRow,
    "tensors": TensorRow,
    "fatal": FatalRow,
    "holders": HoldersRow,
    "variables": VariablesRow,
    "unused": UnusedRow,
    "ranges": Range,
    "ooms": Oom,
    "gaps": Gap,
    "losses": Loss,
    "thinned": Thinned,
    "settings": SettingsRow,
    "steps": Step,
    "calls": Call,
    "fetches": Fetch,
    "device_steps": DeviceStep,
    "transfers": Transfer,
    "utilisation": Utilisation,
    "line_samples": LineSample,
    "pauses": Pause,
    "retries": Retries,
    "dropped": DroppedCalls,
    "pinned": PinnedSample,
    "host": HostSample,
    "children": ChildSample,
    "host_errors": HostError,
    "driver": DriverSample,
}
_TABLE_NAMES = {row_type: table for table, row_type in ROW_TYPES.items()}


def key_of(note: Note) -> Any:
    """What identifies a keyed note or a range: its first field."""
    key, *_ = note
    return key


def encode(notes: Iterable[Note]) -> list[list[Any]]:
    return [[_TABLE_NAMES[type(note)], *note] for note in notes]


def decode(rows: Iterable[Sequence[Any]]) -> list[Note]:
    """Tables and trailing fields that this version does not know are skipped, as format 1 requires."""
    return [row_type(*row[1 : len(row_type._fields) + 1]) for row in rows if (row_type := ROW_TYPES.get(row[0]))]
