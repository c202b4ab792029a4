"""Works out the lines that drop what a cell left behind when it ran out of memory, so that it can be run again."""

from __future__ import annotations

import ast
import linecache
import traceback
from collections.abc import Iterator, Sequence
from types import FunctionType, ModuleType
from typing import Any

from gpuviz.session.tables.variable_rows import RELEASE, FailedCell
from gpuviz.units import MIB

from .contents import GRADIENT, PARAMETER, STATE, Contents
from .holders import Root
from .liveness import globals_read
from .sharing import Block, Sharing, bits_of, bytes_of

RELEASED_KINDS = ("output_cache", "traceback", "cycle")
_WORTH_A_NAME = MIB


def _cell(shell: Any, error: BaseException) -> ast.Module | None:
    """The code of the cell that failed, or its body if it starts with a magic such as %%time."""
    frames = (frame for frame, _ in traceback.walk_tb(error.__traceback__) if frame.f_globals is shell.user_ns)
    if (frame := next((each for each in frames if each.f_code.co_name == "<module>"), None)) is None:
        return None
    try:
        tree = ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        match tree.body:
            case [ast.Expr(ast.Call(ast.Attribute(attr="run_cell_magic"), [_, _, ast.Constant(str(body))]))]:
                return ast.parse("# The magic's line.\n" + shell.transform_cell(body))
    except SyntaxError:
        return None
    return tree


def _uses(node: ast.AST, *, always: bool = True) -> Iterator[tuple[ast.Name, bool]]:
    """Each use of a global name in the order of running, and whether it is an assignment that no `if` can skip."""
    if isinstance(node, ast.Name):
        yield node, always and isinstance(node.ctx, ast.Store)
    elif isinstance(node, ast.FunctionDef | ast.ClassDef | ast.Lambda | ast.ListComp | ast.GeneratorExp):
        yield from ((each, False) for each in ast.walk(node) if isinstance(each, ast.Name) and _is_read(each))
    else:
        children = list(ast.iter_child_nodes(node))
        if isinstance(node, ast.Assign | ast.AnnAssign | ast.NamedExpr | ast.For):  # Their targets are written first.
            source = node.iter if isinstance(node, ast.For) else node.value
            children.sort(key=lambda child: child is not source)
        may_not = isinstance(node, ast.If | ast.Match | ast.ExceptHandler | ast.AugAssign | ast.DictComp | ast.SetComp)
        for child in children:
            yield from _uses(child, always=always and not may_not)


def _is_read(name: ast.Name) -> bool:
    return isinstance(name.ctx, ast.Load)


def _read_by_functions(shell: Any) -> set[str]:
    """The globals that the notebook's functions, and the methods of its classes, can read."""
    values = list(shell.user_ns.values())
    values += [member for each in values if issubclass(type(each), type) for member in vars(each).values()]
    functions = (each for each in values if type(each) is FunctionType and each.__globals__ is shell.user_ns)
    return set[str]().union(*(globals_read(each.__code__) for each in functions))


def _remade(uses: list[tuple[ast.Name, bool]]) -> set[str]:
    """The variables to which the cell gives a new value before it reads the old one."""
    first = {name.id: is_assigned for name, is_assigned in reversed(uses)}
    return {name for name, is_assigned in first.items() if is_assigned}


def _only(names: list[str], reads: set[str]) -> str | None:
    names = [name for name in names if name in reads] or names
    return names[0] if len(names) == 1 else None


class _Aftermath:
    def __init__(self, torch: ModuleType, sharing: Sharing, contents: Contents, roots: Sequence[list[Root]]) -> None:
        self._torch, self._sharing, self._contents, self._roots = torch, sharing, contents, roots
        own = (each[0] for each in roots if each[0].kind == "variable" and each[0].name.isidentifier())
        self._values = {root.name: root.value for root in own if id(root.value) in sharing.children}

    def names_of(self, kind: type) -> list[str]:
        return [name for name, value in self._values.items() if issubclass(type(value), kind)]

    def _held(self, name: str, role: str) -> set[Block]:
        blocks = self._sharing.reach([id(self._values[name])], set(), through_graphs=False)
        return {block for block in blocks if self._contents.role_of(block) == role}

    def results(self, remade: set[str]) -> tuple[list[str], set[Block]]:
        """The variables to delete, largest first, and the bytes that they and the traceback free.

        Weights always stay.
        """
        remade = {name for name in remade & self._values.keys() if not self._held(name, PARAMETER)}
        firsts = [each[0] for each in self._roots]
        released = sum(1 << bit for bit, root in enumerate(firsts) if root.kind in RELEASED_KINDS)
        allowed = released | sum(1 << bit for bit, root in enumerate(firsts) if root.name in remade)
        sizes: dict[int, int] = {}
        for (_, mask), blocks in self._sharing.groups.items():
            for bit in () if mask & ~allowed else bits_of(mask & ~released):
                sizes[bit] = sizes.get(bit, 0) + bytes_of(blocks)
        chosen = sorted((bit for bit in sizes if sizes[bit] >= _WORTH_A_NAME), key=lambda bit: -sizes[bit])
        freed = self._sharing.freed_with(released | sum(1 << bit for bit in chosen))
        return [firsts[bit].name for bit in chosen], set(freed)

    def half_made_step(self, optimizer: str | None, model: str | None) -> tuple[list[str], set[Block]]:
        """Lines that undo a partial step.

        Leftover gradients would be added to the next step's, and partial optimizer state fails with a KeyError.
        """
        if not (holder := optimizer or model):
            return [], set()
        freed = self._held(holder, GRADIENT)
        lines = [f"{holder}.zero_grad()"] if freed else []
        states = self._contents.states(self._values[holder]) if optimizer else []
        # Only an optimizer that has never stepped is cleared whole. It counts steps on the CPU unless it is fused.
        counts: list[Any] = [state.get("step") for _, state in states if state]
        if counts and all(type(n) is self._torch.Tensor and n.is_cpu and n.numel() == 1 and not n for n in counts):
            return [*lines, f"{holder}.state.clear()"], freed | self._held(holder, STATE)
        if len(lengths := {len(state) for _, state in states if state}) > 1 and len({*map(type, counts)}) == 1:
            whole = f"len(state) == {max(lengths)}"
            lines.append(
                f"for state in {holder}.state.values(): {whole} or state.clear()  # drops partly created state"
            )
        return lines, freed


def failed_cell(
    torch: ModuleType, shell: Any, error: BaseException, sharing: Sharing, contents: Contents, roots: list[list[Root]]
) -> FailedCell:
    tree, found = _cell(shell, error), _Aftermath(torch, sharing, contents, roots)
    uses = list(_uses(tree)) if tree else []
    reads = {name.id for name, _ in uses if _is_read(name)}
    model, optimizer = (_only(found.names_of(kind), reads) for kind in (torch.nn.Module, torch.optim.Optimizer))
    names, results = found.results(_remade(uses) - (in_functions := _read_by_functions(shell)))
    lines, of_the_step = found.half_made_step(optimizer, model)
    return FailedCell(
        lines=[*([f"del {', '.join(names)}"] if names else []), *lines, RELEASE],
        frees=bytes_of(block for block in results | of_the_step if block.device >= 0),
        assigns={name.id: name.lineno for name, _ in reversed(uses) if isinstance(name.ctx, ast.Store)},
        reads=sorted((reads | in_functions) & shell.user_ns.keys()),
        model=model,
        optimizer=optimizer,
    )
