"""The typed row of each table of notes, and its form in a file: the JSON list `[table, *fields]`.

Notes are everything in a recording that is not an allocator event or a collective: names, ranges and samples. Fields
are listed in the order in which docs/reference/format.md stores them. Times are Unix nanoseconds.
"""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple, TypedDict, Unpack

from .communicators import CommunicatorRow
from .host_rows import ChildSample, HostError, HostSample
from .members import PackedMembers, unpack_members
from .step_rows import LineSample
from .transfers import Transfer, Utilisation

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


class LabelRow(NamedTuple):
    """Text that collectives refer to by number: a group, an operation, a dtype or an error."""

    number: int
    text: str


class GroupRow(NamedTuple):
    name: str
    packed_members: PackedMembers
    backend: str | None
    description: str | None
    created_at: int

    @property
    def members(self) -> Sequence[int]:
        return unpack_members(self.packed_members)


class DestroyedRow(NamedTuple):
    group: str
    time: int


class RegisteredRow(NamedTuple):
    """Says that segments are registered with NCCL: those of one pool, of all `private` pools, or `all`."""

    pool: str
    registered: bool = True


class ProgressRow(NamedTuple):
    group: str
    issued_and_finished: tuple[int, int]  # The last sequence numbers that a Flight Recorder dump shows.


class TensorRow(NamedTuple):
    """A parameter or a piece of optimizer state that was found at this address."""

    address: int
    time: int
    role: str
    module: str
    dtype: str | None = None
    shape: list[int] | None = None
    trains: bool | None = None  # For a parameter, whether it requires a gradient.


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


class HoldersRow(NamedTuple):
    """What kept an owner's blocks alive at `time`, most direct first."""

    owner: int
    time: int
    names: list[str]


class VariablePart(NamedTuple):
    """A role within a model, or an item of a container. A variable's parts add up to what it reaches."""

    name: str
    type: str
    bytes: int
    tensors: int


class Variable(NamedTuple):
    """Something that holds memory on a device. There, the `retained` bytes of all rows add up to what is allocated."""

    name: str
    kind: str  # A holder's kind, or "shared" for what only several of them together would free.
    type: str
    device: int
    retained: int
    reachable: int
    tensors: int  # Views of one block count once.
    line: str | None  # What to paste in order to free it.
    parts: list[VariablePart]


RELEASE = "%gpuviz release"  # The line that drops what only IPython holds.


class FailedCell(TypedDict):
    """What must be known about a cell that ran out of memory, in order to get it running again."""

    lines: list[str]  # They drop what its last step left behind.
    frees: int
    assigns: dict[str, int]  # The first line that sets each global variable.
    reads: list[str]
    model: str | None  # The variables for these, if there is just one of each.
    optimizer: str | None


class VariablesRow(NamedTuple):
    moment: str  # "start", "cell", "oom" or "end"
    time: int
    variables: Sequence[Sequence[Any]]  # Each has the fields of `Variable`.
    gave_up: str | None = None  # Why the search is incomplete, in words that follow "it gave up".
    failed_cell: FailedCell | None = None


class UnusedRow(NamedTuple):
    """A variable that the code which was running at `time` would not have read again, and the blocks that it kept."""

    time: int
    name: str
    function: str | None  # None for a global.
    line: int | None  # That of its last use, or of the loop that replaces it.
    is_replaced: bool
    addresses: list[int]  # Only such variables lead to these.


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


class Retries(NamedTuple):
    """How often the allocator has emptied its cache and tried again since the previous row."""

    time: int
    retries: int


class DroppedCalls(NamedTuple):
    time: int
    dropped: int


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
