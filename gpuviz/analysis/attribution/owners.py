"""Describes an owner: the user's line, the innermost line outside torch, the module and the phase."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import dataclass
from enum import Enum, auto
from functools import cached_property
from itertools import dropwhile, pairwise, takewhile

import numpy as np

from gpuviz.analysis import frameworks
from gpuviz.analysis.blocks.grouping import UNKNOWN, Grouping
from gpuviz.core.array_types import Mask, Numbers, OwnerNumbers, Times
from gpuviz.session.tables.notes import Notes
from gpuviz.session.tables.rows import PHASES, CompiledRow, Frame, OwnerRow
from gpuviz.session.trace import Trace
from gpuviz.terminal import as_unicode

from .module_names import ModuleNames

GROUPINGS = ("line", "module", "phase")


class Author(Enum):
    """Whose code a line is."""

    USER = auto()
    LIBRARY = auto()
    TORCH = auto()
    LAUNCHER = auto()  # The code that started the user's, such as IPython. It is left out of stacks.


@dataclass(frozen=True)
class Line:
    """A stack frame, in the form in which it is shown to the user."""

    file: str  # "cell [7]" for a notebook cell
    line: int
    function: str
    text: str | None
    author: Author

    @cached_property
    def place(self) -> str:
        if self.file.startswith("cell ["):
            return f"{self.file}, line {self.line}"
        return f"{self.file.replace(chr(92), '/').rpartition('/')[2]}:{self.line}" if self.file else self.function


@dataclass(frozen=True)
class Owner:
    stack: tuple[Line, ...] = ()  # Outermost first, starting at the user's first frame.
    site: Line | None = None  # The innermost line of the user's own code, or `inner` if there is none.
    inner: Line | None = None  # The innermost line outside torch.
    module: str | None = None
    phase: str | None = None
    folded_module: str | None = None
    is_in_a_submodule: bool = False

    @cached_property
    def place(self) -> str:
        if not self.site:
            return f"{self.phase}, with no Python stack" if self.phase else UNKNOWN
        return self.site.place if self.inner in (None, self.site) else f"{self.site.place} › {self.inner.place}"

    @property
    def row(self) -> tuple[str, str | None, str | None]:
        """The key of this owner's row in a table. Repeated layers, and different callers of one line, share a row."""
        return self.place, self.folded_module, self.phase

    @cached_property
    def generated_lines(self) -> list[Line]:
        """Its frames in code that torch.compile generated."""
        return [
            line
            for line in self.stack
            if frameworks.GENERATED_FUNCTION.fullmatch(line.function)
            if frameworks.GENERATED_FILE.search(line.file)
        ]

    @cached_property
    def call_site(self) -> tuple[Line, ...] | None:
        """The stack that leads to the outermost module call, if there is one."""
        entered = (index for index, line in enumerate(self.stack) if frameworks.CALLS_A_MODULE.is_at(line))
        return None if (index := next(entered, None)) is None else self.stack[:index]

    @property
    def outside_torch(self) -> bool:
        return self.inner is not None

    @property
    def code(self) -> str:
        line = self.inner or self.site
        return (line and line.text) or ""

    @cached_property
    def summary(self) -> str:
        return "\n".join(filter(None, [self.place, ", ".join(filter(None, [self.module, self.phase])), self.code[:80]]))

    @property
    def stack_text(self) -> str | None:
        return "\n".join(f"{line.file}:{line.line} in {line.function}" for line in self.stack) or None

    def group(self, grouping: str) -> str:
        if grouping == "line" or not (self.stack or self.phase):
            return self.place
        return (self.folded_module or "outside modules") if grouping == "module" else self.phase or "set-up and data"


def _is_in_a_closure(stack: tuple[Line, ...]) -> bool:
    """Lightning and L-BFGS run the whole training step inside the optimizer's, as its closure."""
    inside = dropwhile(lambda line: not frameworks.OPTIMIZERS.is_at(line), stack)
    return any(
        (frameworks.CALLS_A_CLOSURE.is_at(caller) and called.author is not Author.TORCH)
        or (caller.text or "").endswith(frameworks.CLOSURE_CALL)
        or frameworks.LIGHTNING_CLOSURE.is_at(called)
        for caller, called in pairwise(line for line in inside if not frameworks.GRAD_MODE_DECORATOR.is_at(line))
    )


def _phase_from_frames(stack: tuple[Line, ...]) -> str | None:
    """Infer a phase that the tracker cannot see: a compiled optimizer, or the first gradient of `backward()`."""
    for line in takewhile(lambda line: line.author is Author.TORCH, reversed(stack)):
        if frameworks.OPTIMIZER_STEP.is_at(line):
            return "optimizer"
        if frameworks.STARTS_BACKWARD.is_at(line):
            return "backward"
    return None


def _true_phase(recorded: str | None, bare: Owner) -> str | None:
    """The tracker's phase, corrected where the stack shows that it is missing or misleading."""
    if recorded == "optimizer" and _is_in_a_closure(bare.stack):
        return "backward" if bare.phase == "backward" else None
    # Autograd records how FSDP2 cuts its shards, so they seem to be made in a forward pass.
    if recorded == "forward" and frameworks.FSDP_SHARDING.is_among(bare.stack):
        return None
    return recorded or bare.phase


class Owners:
    """Looks up an `Owner` by the number that events carry."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._renames = notes.renames
        self._lines: dict[int, Line] = {}
        self._stacks: dict[tuple[int, bool], Owner] = {}
        self._owners: dict[int, Owner] = {}
        self._names: ModuleNames | None = None
        self._groupings: dict[str, Grouping] = {}

    def __getitem__(self, number: int) -> Owner:
        self._forget_if_renamed()
        if number not in self._owners:
            row = self._notes.owners.get(number)
            if row is None:
                return Owner()
            compiled = self._compiled(row) if self._notes.compiled else None
            bare = self._describe_stack(row.stack, compiled)
            phase = _true_phase(PHASES[row.phase % len(PHASES)], bare)
            path = self._path(row.module, compiled)
            is_inner = self._is_submodule(row.module) or bool(compiled and compiled.module)
            self._owners[number] = Owner(bare.stack, bare.site, bare.inner, path, phase, self.folded(path), is_inner)
        return self._owners[number]

    def mask(self, numbers: OwnerNumbers, is_chosen: Callable[[Owner], bool]) -> Mask:
        """Which of these numbers stand for a chosen owner. Each different owner is judged once."""
        return np.isin(numbers, [number for number in np.unique(numbers).tolist() if is_chosen(self[number])])

    def _compiled(self, owner: OwnerRow) -> CompiledRow | None:
        """The graph node behind the innermost frame of torch.compile's generated code, if the stack has one."""
        frames = {number: self._notes.frame(number) for number in self._notes.frames_of(owner.stack)}
        generated = [number for number, frame in frames.items() if frameworks.GENERATED_FILE.search(frame.file)]
        row = self._notes.compiled.get(generated[-1]) if generated else None
        # A compiled graph is one autograd node, so its forward line says nothing about a block of its backward pass.
        is_one_node = frameworks.COMPILED_AUTOGRAD_NODE.is_among(frames.values())
        return None if row and is_one_node and row.backward != (owner.phase == PHASES.index("backward")) else row

    def _path(self, module: int, compiled: CompiledRow | None) -> str | None:
        row = self._notes.modules.get(module)
        if not (compiled and compiled.module):
            return as_unicode(row.name) if row else None
        return as_unicode(f"{row.name}.{compiled.module}" if row and self._is_submodule(module) else compiled.module)

    def _module_names(self) -> ModuleNames:
        self._forget_if_renamed()
        self._names = self._names or ModuleNames(self._notes)
        return self._names

    def _is_submodule(self, module: int) -> bool:
        return module in self._notes.modules and not self._module_names().is_outermost(module)

    def folded(self, path: str | None) -> str | None:
        """A module's path as it is shown."""
        return self._module_names().folded(path) if path else None

    def _forget_if_renamed(self) -> None:
        if self._renames != self._notes.renames:
            self._renames, self._lines, self._stacks, self._owners = self._notes.renames, {}, {}, {}
            self._names = None

    def held_by(self, number: int, since: int) -> str | None:
        """The first holders that the job saved after that time, for this owner or one that shares its row."""
        later = (row for row in self._notes.holders.values() if row.time >= since)
        saved = [row for row in later if self[row.owner].row == self[number].row]
        return as_unicode(", and by ".join(map(str, min(saved, key=lambda row: row.time).names))) if saved else None

    def grouping(self, by: str) -> Grouping:
        grouping = self._groupings.setdefault(by, Grouping())
        known, count = grouping.of_owner, len(self._notes.owners) + 1
        first = len(known) if grouping.renames == self._notes.renames else 0
        if first < count:
            added = [grouping.number(self[number].group(by)) for number in range(first, count)]
            grouping.of_owner = np.concatenate([known[:first], np.array(added, np.int32)])
            grouping.version += not np.array_equal(grouping.of_owner[: len(known)], known)
            grouping.renames = self._notes.renames
        return grouping

    def of_frames(self, frames: list[Frame]) -> Owner:
        """Describe a stack that the recording did not number. `frames` are outermost first."""
        return self._describe_lines([self._shown(frame, None) for frame in frames])

    def _describe_stack(self, number: int, compiled: CompiledRow | None) -> Owner:
        if (key := (number, compiled is None)) not in self._stacks:
            lines = [self._line(frame) for frame in self._notes.frames_of(number)]
            lines += [
                self._shown(Frame(file, line, function), text)
                for file, line, function, text, *_ in (compiled.stack if compiled else ())
            ]
            self._stacks[key] = self._describe_lines(lines)
        return self._stacks[key]

    @staticmethod
    def _describe_lines(lines: list[Line]) -> Owner:
        # The frames before the user's first are the same for every allocation, so they are dropped.
        first_own = next((i for i, line in enumerate(lines) if line.author is Author.USER), 0)
        stack = tuple(line for line in lines[first_own:] if line.author is not Author.LAUNCHER)
        inner = next((line for line in reversed(stack) if line.author is not Author.TORCH and line.file), None)
        own = next((line for line in reversed(stack) if line.author is Author.USER), None)
        return Owner(stack, own or inner or (stack[-1] if stack else None), inner, None, _phase_from_frames(stack))

    def _line(self, number: int) -> Line:
        if number not in self._lines:
            source = self._notes.source.get(number)
            self._lines[number] = self._shown(self._notes.frame(number), source.text if source else None)
        return self._lines[number]

    def _shown(self, frame: Frame, text: str | None) -> Line:
        function, text = as_unicode(frame.function), text and as_unicode(text)
        if cell := self._notes.cell_files.get(frame.file):
            return Line(f"cell [{cell.execution_count}]", frame.line + cell.line_offset, function, text, Author.USER)
        return Line(as_unicode(frame.file), frame.line, function, text, self._source_of(frame))

    def _source_of(self, frame: Frame) -> Author:
        file, folders = frame.file.replace("\\", "/"), self._notes.info.get("folders", {})

        def inside(name: str) -> bool:
            return name in folders and file.startswith(folders[name] + "/")

        if inside("gpuviz") or frameworks.LAUNCHER_FILE.search(file):
            return Author.LAUNCHER
        if inside("torch") or frameworks.TORCH_FILE.search(file):
            return Author.TORCH
        return Author.LIBRARY if not file or inside("stdlib") or frameworks.INSTALLED_FILE.search(file) else Author.USER


def owners_of(trace: Trace) -> Owners:
    return trace.cache.keep(Owners, lambda: Owners(trace.notes))


def cells_at(notes: Notes, times: Times) -> Numbers:
    """The number of the cell that was running at each time, or -1."""
    cells = sorted((s.start, s.end or 2**63 - 1, s.name) for s in notes.ranges.values() if s.kind == "cell")
    starts, ends, numbers = np.array([(0, 0, -1), *cells], np.int64).T
    index = np.searchsorted(starts, times, "right") - 1
    return np.where(times <= ends[index], numbers[index], -1)
