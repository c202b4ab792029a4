"""`%gpuviz release`: drops the tensors that only IPython keeps. The user's own variables are never touched."""

from __future__ import annotations

import gc
import sys
from types import ModuleType
from typing import Any

from gpuviz.capture.ipython_internals import output_cache
from gpuviz.errors import GpuvizError
from gpuviz.terminal import say

from .allowance import Limits
from .holders import LAST_ERROR, is_ipythons, leftovers
from .objects import own_dict
from .references import References


def _leftovers_with_tensors(torch: ModuleType, shell: Any, limits: Limits) -> tuple[set[int], list[str]]:
    roots, graph = list(leftovers(shell)), References(torch, limits)
    graph.avoided = {id(shell), id(shell.user_ns)}
    graph.explore(root.value for root in roots)
    routes = graph.routes_to(graph.addresses).next
    holding = [root for root in roots if id(root.value) in routes]
    return {id(root.value) for root in holding}, list(dict.fromkeys(root.name for root in holding))


def _drop_outputs(shell: Any, doomed: set[int]) -> None:
    cache = output_cache(shell)
    numbers = [number for number in cache if id(cache[number]) in doomed]
    for name in (*(f"_{number}" for number in numbers), "_", "__", "___"):
        if id(shell.user_ns.get(name)) in doomed and is_ipythons(shell, name, shell.user_ns[name]):
            del shell.user_ns[name]
        if id(shell.user_ns_hidden.get(name)) in doomed:
            del shell.user_ns_hidden[name]
        if id(getattr(shell.displayhook, name, None)) in doomed:
            setattr(shell.displayhook, name, "")
        # IPython stops updating all three if one is missing while the others are there.
        if not name.strip("_") and name not in shell.user_ns:
            shell.user_ns[name] = shell.user_ns_hidden[name] = getattr(shell.displayhook, name, "")
    for number in numbers:
        del cache[number]


def _drop_tracebacks(shell: Any) -> None:
    for name in (*LAST_ERROR, "last_type"):
        if hasattr(sys, name):
            delattr(sys, name)
    for formatter in (shell.InteractiveTB, shell.SyntaxTB):
        if hasattr(formatter, "tb"):
            formatter.tb = None


def is_within_reach(shell: Any, thing: object) -> bool:
    """Whether anything refers to it but IPython's record of the cells' results."""
    for name, value in list(shell.user_ns.items()):
        if value is thing and not is_ipythons(shell, name, value):
            return True
    kept_by = (shell.displayhook, shell.last_execution_result)
    caches = (shell.user_ns, shell.user_ns_hidden, output_cache(shell), *kept_by, *map(own_dict, kept_by))
    return bool(set(map(id, gc.get_referrers(thing))) - set(map(id, caches)))


def release(torch: ModuleType, shell: Any) -> list[str]:
    """Returns the names of what was dropped. Garbage is collected too, even if there are none."""
    doomed, names = _leftovers_with_tensors(torch, shell, limits := Limits())
    _drop_outputs(shell, doomed)
    if any("traceback" in name for name in names):
        _drop_tracebacks(shell)
    if names:
        shell.last_execution_result = None
    gc.collect()  # A traceback is a reference cycle, so an earlier error's tensors outlive it too.
    if limits.gave_up:
        notice = f"the search gave up {limits.gave_up}, so outputs may still hold tensors; %reset out drops them all"
        if not names:
            raise GpuvizError(notice)
        say(notice)
    return names
