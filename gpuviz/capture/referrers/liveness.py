"""Tells from a frame's source which of its variables will not be read again before they are given a new value."""

from __future__ import annotations

import ast
import dis
import inspect
import linecache
from collections.abc import Iterable, Iterator
from types import CodeType, FrameType

_LOOPS = (ast.For, ast.AsyncFor, ast.While)
_FUNCTIONS = (ast.FunctionDef, ast.AsyncFunctionDef)
_READ_ANYTHING = {"locals", "globals", "vars", "eval", "exec", "get_ipython"}  # A magic holds its code in a string.


def is_a_function(code: CodeType) -> bool:
    return bool(code.co_flags & inspect.CO_OPTIMIZED)


def globals_read(code: CodeType) -> set[str]:
    found = {each.argval for each in dis.get_instructions(code) if each.opname in ("LOAD_GLOBAL", "LOAD_NAME")}
    return found.union(*(globals_read(each) for each in code.co_consts if isinstance(each, CodeType)))


def _reads(nodes: Iterable[ast.AST]) -> Iterator[ast.Name]:
    """`del x` and `x += 1` need its value too."""
    for node in (inner for each in nodes for inner in ast.walk(each)):
        if isinstance(node, ast.Name) and not isinstance(node.ctx, ast.Store):
            yield node
        elif isinstance(node, ast.AugAssign) and isinstance(node.target, ast.Name):
            yield node.target


def _always_run(body: list[ast.stmt]) -> Iterator[ast.AST]:
    """The statements in order, with each `with` block opened."""
    for statement in body:
        if isinstance(statement, ast.With):
            yield from (*(item.context_expr for item in statement.items), *_always_run(statement.body))
        else:
            yield statement


def _end(node: ast.AST) -> int:
    return getattr(node, "end_lineno", 0)


class Scope:
    """A function's body, or a script's or a cell's, that is running the given line."""

    def __init__(self, node: ast.AST, line: int) -> None:
        around = [each for each in ast.walk(node) if isinstance(each, ast.stmt) and each.lineno <= line <= _end(each)]
        self._line, self._loops = line, [each for each in around if isinstance(each, _LOOPS)]
        self._reads = list(_reads([node]))
        since = min(each.lineno for each in self._loops or around[-1:])
        # A nested function can run at any time, and a `with` block's manager is called again as the block ends.
        later: list[ast.AST] = [item for each in around if isinstance(each, ast.With) for item in each.items]
        if not isinstance(node, ast.Module):
            kinds = (*_FUNCTIONS, ast.Lambda, ast.GeneratorExp, ast.ClassDef)
            later += [each for each in ast.walk(node) if isinstance(each, kinds) and each is not node]
        self._to_come = [*_reads(later), *(read for read in self._reads if read.lineno >= since)]

    @classmethod
    def of(cls, frame: FrameType, line: int) -> Scope | None:
        """None if the source is missing, or if it can read variables by other means than their names."""
        code, tree = frame.f_code, ast.parse("".join(linecache.getlines(frame.f_code.co_filename)))
        functions = (each for each in ast.walk(tree) if isinstance(each, _FUNCTIONS) and each.name == code.co_name)
        node = next((f for f in functions if f.lineno < line <= _end(f)), None) if is_a_function(code) else tree
        if not node or not node.body or not node.body[0].lineno <= line <= _end(node.body[-1]):
            return None
        return None if _READ_ANYTHING & {read.id for read in _reads([node])} else cls(node, line)

    def last_use(self, name: str) -> int | None:
        return max((read.lineno for read in self._reads if read.id == name), default=None)

    def is_finished_with(self, name: str) -> bool:
        return all(read.id != name for read in self._to_come)

    def loop_that_replaces(self, name: str) -> int | None:
        """The first line of a loop that assigns the variable before reading it, if no later code reads it."""
        reads = [read.lineno for read in self._to_come if read.id == name]
        for loop in reversed(self._loops):
            uses = (
                each for each in _always_run(loop.body) if any(getattr(n, "id", "") == name for n in ast.walk(each))
            )
            first = next(uses, None)
            if isinstance(first, ast.Assign) and self._line <= _end(first):
                return loop.lineno if all(_end(first) < line <= _end(loop) for line in reads) else None
        return None
