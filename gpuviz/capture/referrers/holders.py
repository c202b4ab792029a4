"""Names what keeps a block alive, by searching the job's objects from its variables outward."""

from __future__ import annotations

import gc
import inspect
import re
import sys
from collections.abc import Container, Iterator
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpuviz.capture.ipython_internals import current_shell, output_cache
from gpuviz.capture.torch_internals import storage_address
from gpuviz.paths import PACKAGE
from gpuviz.session.run import Holder

from .objects import instances, subclasses
from .references import GRAPH, References, locals_of

MOST_HOLDERS = 12
_FARTHEST, _WIDEST = 12, 64  # These bound the backward search, each step of which scans the whole heap.
LAST_ERROR = ("last_exc", "last_value", "last_traceback")
_OURS = f"{PACKAGE}/"
_RUNNERS = re.compile(r"/(IPython|ipykernel|tornado|asyncio|traitlets|_pytest|pluggy)/|/(threading|runpy)\.py$")
_KINDS = ("variable", "optimizer_state", "autograd_graph", "output_cache", "traceback", "cycle", "unknown")


class Root(NamedTuple):
    kind: str
    name: str
    value: Any


def is_ipythons(shell: Any, name: str, value: Any) -> bool:
    """Whether IPython put it in the namespace, and the user has not since rebound it."""
    return name in shell.user_ns_hidden and shell.user_ns_hidden[name] is value


def _job_frames() -> list[FrameType]:
    """The job's function frames, on all threads.

    This function's own frame must never be stored in a variable. That would make a cycle that holds the job's tensors.
    """
    found, waiting = [], list(sys._current_frames().values())
    while waiting:
        code = waiting[-1].f_code
        foreign = code.co_filename.startswith(_OURS) or _RUNNERS.search(code.co_filename)
        if code.co_flags & inspect.CO_OPTIMIZED and not foreign:
            found.append(waiting[-1])
        waiting[-1:] = filter(None, [waiting[-1].f_back])
    return found


def user_roots(shell: Any) -> Iterator[Root]:
    namespace = shell.user_ns if shell else vars(sys.modules["__main__"])
    for name, value in list(namespace.items()):
        if not name.startswith("__") and not (shell and is_ipythons(shell, name, value)):
            yield Root("variable", name, value)
    for frame in _job_frames():
        for name, value in locals_of(frame).items():
            yield Root("variable", f"{name}\0, a local of {frame.f_code.co_name}()", value)


def leftovers(shell: Any) -> Iterator[Root]:
    """The objects that IPython and Python keep on their own: cell outputs and the last error."""
    cache = dict(output_cache(shell)) if shell else {}
    yield from (Root("output_cache", f"Out[{number}]", value) for number, value in cache.items())
    for name in ("_", "__", "___") if shell else ():
        value = getattr(shell.displayhook, name, None)
        if not any(value is cached for cached in cache.values()):
            yield Root("output_cache", name, value)
    yield from (Root("traceback", "the traceback of the last error", getattr(sys, name, None)) for name in LAST_ERROR)


def _describe(torch: ModuleType, root: Root, graph: References, routes: dict[int, Any]) -> Holder:
    (name, _, where), kind, at = root.name.partition("\0"), root.kind, id(root.value)
    while route := routes[at]:
        if route[1] == GRAPH and kind == "variable":
            return Holder("autograd_graph", f"the autograd graph of {name}{where}")
        if route[1] == GRAPH:
            return Holder(kind, f"{name}, through an autograd graph")
        if route[1] == ".state" and isinstance(graph.objects[at], torch.optim.Optimizer) and kind == "variable":
            kind = "optimizer_state"
        at, name = route[0], name + route[1]
    return Holder(kind, name + where)


def _in_a_cycle(graph: References, ancestors: Container[int], start: list[int]) -> bool:
    """Repeatedly remove the objects that refer to no remaining object. If any are left, they form a cycle."""
    onward: dict[int, int] = {}
    for child in graph.referrers:
        for parent, _ in graph.referrers[child] if child in ancestors else ():
            onward[parent] = onward.get(parent, 0) + 1
    waiting = [target for target in start if not onward.get(target)]
    while waiting:
        for parent, _ in graph.referrers.get(waiting.pop(), ()):
            onward[parent] -= 1
            if not onward[parent]:
                waiting.append(parent)
    return any(onward.values())


def _search(torch: ModuleType, graph: References, roots: list[Root], addresses: Container[int]) -> list[Holder]:
    graph.explore(root.value for root in roots)
    routes = graph.routes_to(thing for thing, address in graph.addresses.items() if address in addresses)
    return [_describe(torch, root, graph, routes) for root in roots if id(root.value) in routes]


def holders(torch: ModuleType, addresses: Container[int]) -> list[Holder]:
    """What holds the blocks that start at `addresses`, the most direct first. The job waits for the GIL meanwhile."""
    shell, collecting = current_shell(), gc.isenabled()
    gc.disable()  # Otherwise the search could trigger the collection of the very cycle that it looks for.
    try:
        graph = References(torch)
        graph.avoided = {id(shell), id(shell and shell.user_ns), id(vars(sys.modules["__main__"]))}
        found = _search(torch, graph, [*user_roots(shell), *leftovers(shell)], addresses)
        found = found or [_elsewhere(torch, addresses)]
    finally:
        if collecting:
            gc.enable()
    ordered = sorted(set(found), key=lambda each: (_KINDS.index(each.kind), each.name.count("["), len(each.name), each))
    errors = [each for each in ordered if each.kind == "traceback"]
    return [each for each in ordered if each.kind != "traceback" or each is errors[0]][:MOST_HOLDERS]


def _ancestors(torch: ModuleType, addresses: Container[int]) -> dict[int, Any]:
    """Search backward from the tensors at those addresses, as far as the nearest Python module."""
    layer = [each for each in instances(subclasses(torch.Tensor)) if storage_address(torch, each) in addresses]
    found = {id(each): each for each in layer}
    for _ in range(_FARTHEST):
        if not layer or any(isinstance(each, ModuleType) for each in layer):
            break
        asked = tuple(layer[:_WIDEST])
        ours = {id(found), id(layer), id(asked)}
        layer = [each for each in gc.get_referrers(*asked) if id(each) not in found and id(each) not in ours]
        layer = [each for each in layer if not (type(each) is FunctionType and id(each.__globals__) in found)]
        found.update((id(each), each) for each in layer)
    return found


def _elsewhere(torch: ModuleType, addresses: Container[int]) -> Holder:
    """Find the holder of a block that none of the user's variables leads to."""
    ancestors = _ancestors(torch, addresses)
    graph = References(torch, among=ancestors.keys())
    modules = [Root("variable", each.__name__, each) for each in ancestors.values() if isinstance(each, ModuleType)]
    if found := _search(torch, graph, modules, addresses):
        return found[0]
    graph.explore(ancestors.values())
    targets = [thing for thing, address in graph.addresses.items() if address in addresses]
    routes = graph.routes_to(targets)
    if _in_a_cycle(graph, routes, targets):
        plain = (dict, list, tuple)
        kinds = [type(graph.objects[thing]) for thing in routes if thing not in targets]
        name = next((kind for kind in kinds if kind not in plain), kinds[0] if kinds else object).__name__
        return Holder("cycle", f"a reference cycle through a {name}; gc.collect() would free it")
    return Holder("unknown", "nothing that Python can see: an autograd graph, a CUDA graph or a library's workspace")
