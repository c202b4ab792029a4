"""Finds the blocks that are kept only by variables which the running code will not read again."""

from __future__ import annotations

import contextlib
import gc
import inspect
import itertools
import sys
import traceback
from collections.abc import Iterable, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpuviz.capture import process_changes
from gpuviz.capture.ipython_internals import current_shell, output_cache
from gpuviz.paths import PACKAGE

from .allowance import Limits
from .holders import RUNNERS, is_ipythons
from .liveness import Scope, globals_read, is_a_function
from .references import References, locals_of

OUTPUTS = "Out"  # IPython's cache of the cells' results.
_MOST_VARIABLES = 2000


class Variable(NamedTuple):
    name: str
    function: str | None  # None for a global.
    line: int | None  # The line of its last use, or of the loop that replaces it.
    is_replaced: bool


def _is_the_jobs(place: tuple[FrameType, int]) -> bool:
    file = place[0].f_code.co_filename
    return not file.startswith(f"{PACKAGE}/") and not RUNNERS.search(file)


def _frames(error: BaseException | None) -> dict[FrameType, int]:
    """The frames that are running on any thread, and those that the error has left, with their lines.

    This function's own frame must never be stored in a variable. That would make a cycle that holds the job's tensors.
    """
    left = error.__traceback__ if error else None
    running = itertools.chain.from_iterable(map(traceback.walk_stack, sys._current_frames().values()))
    return dict(filter(_is_the_jobs, itertools.chain(running, traceback.walk_tb(left))))


def _dead_in(frame: FrameType, line: int, names: Iterable[str]) -> Iterator[Variable]:
    function = frame.f_code.co_name if is_a_function(frame.f_code) else None
    with contextlib.suppress(SyntaxError):  # The file may have been edited since.
        scope = None if "-packages/" in frame.f_code.co_filename else Scope.of(frame, line)
        for name in names if scope else ():
            if scope and (loop := scope.loop_that_replaces(name)):
                yield Variable(name, function, loop, is_replaced=True)
            elif scope and scope.is_finished_with(name):
                yield Variable(name, function, scope.last_use(name), is_replaced=False)


def _sorted_variables(error: BaseException | None, shell: Any) -> tuple[dict[Variable, Any], list[Any]]:
    """The values of the dead variables, and those of all the others."""
    namespace = shell.user_ns if shell else vars(sys.modules["__main__"])
    own = {name: value for name, value in namespace.items() if not (shell and is_ipythons(shell, name, value))}
    functions = (each.__code__ for each in gc.get_referrers(namespace) if type(each) is FunctionType)
    read_by_functions = set[str]().union(*map(globals_read, filter(is_a_function, functions)))
    dead, live = dict[Variable, Any](), list[Any]()
    for frame, line in _frames(error).items():
        if is_a_function(frame.f_code):
            values = locals_of(frame)
            # An argument is still held by the caller.
            names = values.keys() - {*frame.f_code.co_freevars, *inspect.getargs(frame.f_code).args}
            found = {each: values.pop(each.name) for each in list(_dead_in(frame, line, names))}
            live += values.values()
        elif frame.f_globals is namespace:
            found = {each: own.pop(each.name) for each in list(_dead_in(frame, line, own.keys() - read_by_functions))}
        else:
            found, live = {}, [*live, *frame.f_globals.values()]
        dead |= found
    if shell:
        dead[Variable(OUTPUTS, None, None, is_replaced=False)] = dict(output_cache(shell))
    return dead, [*live, *own.values()]


def unused(torch: ModuleType, error: BaseException | None, seconds: float) -> dict[Variable, set[int]]:
    """The addresses that each dead variable leads to, and no other does. There are none if the search gives up."""
    if process_changes.is_off("holder_search"):
        return {}
    process_changes.applied("holder_search")
    shell, limits = current_shell(), Limits(seconds)
    dead, live = _sorted_variables(error, shell)

    def reached_from(values: Iterable[Any]) -> set[int]:
        graph = References(torch, limits)
        graph.avoided = {id(shell), id(shell and shell.user_ns), id(vars(sys.modules["__main__"]))}
        graph.explore(values)
        return set(graph.addresses.values())

    if len(dead) > _MOST_VARIABLES or not reached_from(dead.values()):
        return {}
    used = reached_from(live)
    found = {variable: reached_from([value]) - used for variable, value in dead.items()}
    return {} if limits.gave_up else {variable: addresses for variable, addresses in found.items() if addresses}
