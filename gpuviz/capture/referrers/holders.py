"""Names what keeps a block alive, by searching the job's objects from its variables outward."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import re
import sys
import time
import traceback
from collections.abc import Container, Iterable, Iterator, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpuviz.capture import process_changes
from gpuviz.capture.ipython_internals import current_shell, output_cache
from gpuviz.capture.torch_internals import seen_and_kept_bytes, storage_address
from gpuviz.diagnostics import optional
from gpuviz.paths import PACKAGE
from gpuviz.session.run import Holder
from gpuviz.units import format_size

from .allowance import LONGEST_SEARCH_S, Limits
from .objects import instances, subclasses
from .plain_data import base_container
from .references import GRAPH, References, Routes, locals_of

MOST_HOLDERS = 12
_FARTHEST, _WIDEST = 12, 64  # These bound the backward search, each step of which scans the whole heap.
_MOST_IN_A_LAYER = 5000
_PER_TARGET = 0.5  # Each object that a scan looks for adds at most this share to the scan's time.
_NOT_REACHED = "that the search did not reach (it gave up"
_LONGEST_NAME = 300
_MANY = 3  # From this many items on, the container is named and not one of its items.
_LRU_CACHE = type(functools.cache(len))
LAST_ERROR = ("last_exc", "last_value", "last_traceback")
_OURS = f"{PACKAGE}/"
RUNNERS = re.compile(r"/(IPython|ipykernel|tornado|asyncio|traitlets|_pytest|pluggy)/|/(threading|runpy)\.py$")
_INSTALLED = re.compile(r"/(site|dist)-packages/")
_KINDS = ("variable", "optimizer_state", "autograd_graph", "output_cache", "traceback", "cycle", "unknown")


class Root(NamedTuple):
    kind: str
    name: str
    value: Any
    in_library: bool = False  # Whether it is a local variable of an installed package's function.


def is_ipythons(shell: Any, name: str, value: Any) -> bool:
    """Whether IPython put it in the namespace, and the user has not since rebound it."""
    return name in shell.user_ns_hidden and shell.user_ns_hidden[name] is value


def is_the_jobs(frame: FrameType) -> bool:
    """Whether it is a call of one of the job's functions, and so has local variables."""
    code = frame.f_code
    foreign = code.co_filename.startswith(_OURS) or RUNNERS.search(code.co_filename)
    return bool(code.co_flags & inspect.CO_OPTIMIZED) and not foreign


def local_roots(frames: Iterable[FrameType]) -> Iterator[Root]:
    for frame in frames:
        in_library = bool(_INSTALLED.search(frame.f_code.co_filename))
        for name, value in locals_of(frame).items():
            yield Root("variable", f"{name}\0, a local of {frame.f_code.co_name}()", value, in_library)


def job_frames() -> list[FrameType]:
    """The job's function frames, on all threads.

    This function's own frame must never be stored in a variable. That would make a cycle that holds the job's tensors.
    """
    found, waiting = [], list(sys._current_frames().values())
    while waiting:
        if is_the_jobs(waiting[-1]):
            found.append(waiting[-1])
        waiting[-1:] = filter(None, [waiting[-1].f_back])
    return found


def user_roots(shell: Any) -> Iterator[Root]:
    namespace = shell.user_ns if shell else vars(sys.modules["__main__"])
    for name, value in list(namespace.items()):
        if not name.startswith("__") and not (shell and is_ipythons(shell, name, value)):
            yield Root("variable", name, value)
    yield from local_roots(job_frames())


def leftovers(shell: Any) -> Iterator[Root]:
    """The objects that IPython and Python keep on their own: cell outputs and the last error."""
    cache = dict(output_cache(shell)) if shell else {}
    yield from (Root("output_cache", f"Out[{number}]", value) for number, value in cache.items())
    for name in ("_", "__", "___") if shell else ():
        value = getattr(shell.displayhook, name, None)
        if not any(value is cached for cached in cache.values()):
            yield Root("output_cache", name, value)
    yield from (Root("traceback", "the traceback of the last error", getattr(sys, name, None)) for name in LAST_ERROR)


def _as_view(torch: ModuleType, tensor: Any) -> str:
    """Words to add if the tensor is only a small part of the block that it keeps alive."""
    if issubclass(type(tensor), torch.Tensor):
        with optional("measuring a view"):
            seen, kept = seen_and_kept_bytes(torch, tensor)
            return f" (a view of {format_size(seen)} that keeps {format_size(kept)})" if 4 * seen <= kept else ""
    return ""


def _many_items(container: Any, count: int, *, is_unfinished: bool) -> str | None:
    """Words such as "all 30 items", if that many of a container's items hold blocks."""
    if (base := base_container(type(container))) is None or count < _MANY:
        return None
    if count >= (length := base.__len__(container)):
        return f"all {length:,} items"
    return f"{'at least ' if is_unfinished else ''}{count:,} of {length:,} items"


def _describe(torch: ModuleType, root: Root, graph: References, routes: Routes) -> tuple[bool, Holder]:
    """Returns whether it holds only one or two of the blocks, and the holder."""
    (name, _, where), kind, at = root.name.partition("\0"), root.kind, id(root.value)
    is_cut_short = bool(graph.limits.gave_up)
    whole = None  # Once this is set, it names the rest of the route.
    while route := routes.next[at]:
        thing = graph.objects[at]
        if route[1] == GRAPH and kind == "variable":
            return not whole, Holder("autograd_graph", f"the autograd graph of {whole or name}{where}")
        if route[1] == GRAPH:
            return not whole, Holder(kind, f"{whole or name}, through an autograd graph")
        if route[1] == ".state" and isinstance(thing, torch.optim.Optimizer) and kind == "variable":
            kind = "optimizer_state"
        if not whole and type(thing) is _LRU_CACHE:
            whole = f"the lru_cache of {name}"
        elif not whole and (items := _many_items(thing, routes.branches[at], is_unfinished=is_cut_short)):
            whole = f"{items} of {name}"
        at, name = route[0], name + route[1]
        if len(name) > _LONGEST_NAME:
            name = f"{name[: _LONGEST_NAME // 3]} ... {name[-_LONGEST_NAME // 3 :]}"
    return not whole, Holder(kind, (whole or name) + where + _as_view(torch, graph.objects[at]))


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


def _among(torch: ModuleType, graph: References, roots: list[Root], addresses: Container[int]) -> list[Holder]:
    """The roots that lead to those blocks, the most direct first."""
    routes = graph.routes_to(thing for thing, address in graph.addresses.items() if address in addresses)
    leading = (root for root in roots if id(root.value) in routes.next)
    found: set[tuple[bool, Holder]] = set()
    for root in sorted(leading, key=lambda root: routes.distances[id(root.value)]):
        if not found or graph.limits.has_time():
            found.add(_describe(torch, root, graph, routes))

    def rank(described: tuple[bool, Holder]) -> tuple[object, ...]:
        holds_few, holder = described  # A loop variable often holds the latest of the blocks in a list.
        return holds_few, _KINDS.index(holder.kind), holder.name.count("["), len(holder.name), holder

    ordered = [holder for _, holder in sorted(found, key=rank)]
    errors = [each for each in ordered if each.kind == "traceback"]
    return [each for each in ordered if each.kind != "traceback" or each is errors[0]][:MOST_HOLDERS]


def _at_an_error(torch: ModuleType, graph: References, roots: list[Root], addresses: Container[int]) -> list[Holder]:
    """Each running function has its own name for a block, so a library's is given only where the job has none."""
    roots = [root for root in roots if root.kind != "traceback"]
    own = _among(torch, graph, [root for root in roots if not root.in_library], addresses)
    return own or _among(torch, graph, roots, addresses)[:1]


def says_it_gave_up(holder: Holder) -> bool:
    return holder.kind == "unknown" and _NOT_REACHED in holder.name


def _from_roots(
    torch: ModuleType, graph: References, groups: Sequence[Container[int]], error: BaseException | None
) -> list[list[Holder]]:
    shell = current_shell()
    left = (frame for frame, _ in traceback.walk_tb(error.__traceback__ if error else None) if is_the_jobs(frame))
    roots = [*user_roots(shell), *local_roots(left), *leftovers(shell)]
    graph.avoided = {id(shell), id(shell and shell.user_ns), id(vars(sys.modules["__main__"]))}
    graph.explore(root.value for root in roots)
    search = _at_an_error if error else _among
    return [search(torch, graph, roots, addresses) if graph.limits.has_time() else [] for addresses in groups]


def holders(
    torch: ModuleType,
    groups: Sequence[Container[int]],
    error: BaseException | None = None,
    seconds: float = LONGEST_SEARCH_S,
) -> list[list[Holder]]:
    """What holds each group of blocks, which are given by their addresses. The job waits for the GIL meanwhile.

    The locals of the functions that `error` has just left are searched too. If the search gives up, at `seconds` or at
    its limit of memory, the last holder says so.
    """
    if process_changes.is_off("holder_search"):
        return [
            [Holder("unknown", f"not searched for: {process_changes.why_missing('holder_search')}")] for _ in groups
        ]
    process_changes.applied("holder_search")
    collecting, limits = gc.isenabled(), Limits(seconds)
    gc.disable()  # Otherwise the search could trigger the collection of the very cycle that it looks for.
    try:
        # The graph is not kept, since it refers to the tensors and would mislead the backward search.
        found = _from_roots(torch, References(torch, limits), groups, error)
        was_whole = not limits.gave_up
        for each, addresses in zip(found, groups, strict=True):
            each += [] if each else _backward(torch, limits, addresses, error, walk_was_whole=was_whole)
            if not (was_whole and each):
                each.append(
                    Holder("unknown", f"{'perhaps more' if each else 'something'} {_NOT_REACHED} {limits.gave_up})")
                )
        return found
    finally:
        if collecting:
            gc.enable()


def _one_scan() -> float:
    """The seconds that a scan of the heap takes. No scan can be interrupted."""
    began = time.monotonic()
    gc.get_referrers(object())
    return time.monotonic() - began


def _tensors_at(torch: ModuleType, kinds: set[type], limits: Limits, addresses: Container[int]) -> list[Any]:
    every = itertools.takewhile(lambda _: limits.has_time(), instances(kinds))
    return list(itertools.islice((t for t in every if storage_address(torch, t) in addresses), _MOST_IN_A_LAYER))


def _ancestors(torch: ModuleType, limits: Limits, addresses: Container[int]) -> dict[int, Any] | None:
    """Search backward from the tensors at those addresses, as far as the nearest Python module. None if time is up."""
    if not limits.has_time():
        return None
    scan, kinds = _one_scan(), subclasses(torch.Tensor)
    if not limits.has_time(needed=scan * (1 + len(kinds) * _PER_TARGET)):
        return None
    layer = _tensors_at(torch, kinds, limits, addresses)
    found = {id(each): each for each in layer}
    for _ in range(_FARTHEST):
        if not layer or any(isinstance(each, ModuleType) for each in layer):
            break
        asked = tuple(layer[:_WIDEST])
        if not limits.has_time(needed=scan * (1 + len(asked) * _PER_TARGET)):
            return None
        ours = {id(found), id(layer), id(asked)}
        layer = gc.get_referrers(*asked)[:_MOST_IN_A_LAYER]
        layer = [each for each in layer if id(each) not in found and id(each) not in ours]
        layer = [each for each in layer if not (type(each) is FunctionType and id(each.__globals__) in found)]
        found.update((id(each), each) for each in layer)
    return found


def _backward(
    torch: ModuleType, limits: Limits, addresses: Container[int], error: BaseException | None, *, walk_was_whole: bool
) -> list[Holder]:
    """Find the holder of a block that the walk from the user's variables did not reach."""
    if (ancestors := _ancestors(torch, limits, addresses)) is None:
        return []
    if not walk_was_whole:  # Only the few objects that lead to the block need be walked now.
        (found,) = _from_roots(torch, References(torch, limits, ancestors.keys()), [addresses], error)
        if found:
            return found
    holder = _elsewhere(torch, References(torch, limits, ancestors.keys()), ancestors, addresses)
    # Only a complete search can show that nothing holds the block, or only a cycle.
    return [holder] if holder.kind not in ("cycle", "unknown") or (walk_was_whole and limits.has_time()) else []


def _elsewhere(torch: ModuleType, graph: References, ancestors: dict[int, Any], addresses: Container[int]) -> Holder:
    modules = [Root("variable", each.__name__, each) for each in ancestors.values() if isinstance(each, ModuleType)]
    graph.explore(root.value for root in modules)
    if found := _among(torch, graph, modules, addresses):
        return found[0]
    graph.explore(ancestors.values())
    targets = [thing for thing, address in graph.addresses.items() if address in addresses]
    routes = graph.routes_to(targets).next
    if _in_a_cycle(graph, routes, targets):
        plain = (dict, list, tuple)
        kinds = [type(graph.objects[thing]) for thing in routes if thing not in targets]
        name = next((kind for kind in kinds if kind not in plain), kinds[0] if kinds else object).__name__
        return Holder("cycle", f"a reference cycle through a {name}; gc.collect() would free it")
    return Holder("unknown", "nothing that Python can see: an autograd graph, a CUDA graph or a library's workspace")
