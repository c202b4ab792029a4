"""The job's objects as a graph of references, including those inside autograd. Each edge is labelled like `.name`."""

from __future__ import annotations

import gc
import inspect
import math
import reprlib
import sys
import time
from collections import Counter, defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

from gpuviz.capture import torch_internals
from gpuviz.capture.torch_internals import BUFFERS, PARAMETERS, SUBMODULES

from .objects import attributes

GRAPH, HIDDEN = "<graph>", ""  # Labels for edges that cannot be written as Python.
_LEAVES = (str, bytes, int, float, bool, type(None), complex, CodeType, ModuleType, type)
_MODULE_TABLES = (SUBMODULES, PARAMETERS, BUFFERS)
Edge = tuple[str, Any]


def locals_of(frame: FrameType) -> dict[str, Any]:
    found = dict(frame.f_locals)
    # Before Python 3.13 that left a copy on the frame, which would keep the job's tensors alive.
    if sys.version_info < (3, 13) and frame.f_code.co_flags & inspect.CO_OPTIMIZED:
        code, copy = frame.f_code, frame.f_locals
        for name in (*code.co_varnames, *code.co_cellvars, *code.co_freevars):
            copy.pop(name, None)
    return found


def _key(key: object) -> str:
    return f"[{reprlib.repr(key)}]" if type(key) in (str, int, float, bool) else "[...]"


class Routes(NamedTuple):
    """The shortest ways from objects to some targets. Objects are given by their ids."""

    next: dict[int, tuple[int, str] | None]  # The next object and the edge's label. It is None for a target.
    branches: Counter[int]  # How many of an object's references lead to a target equally soon.


class References:
    """Walks outward from some root objects, and records each object's referrers."""

    def __init__(self, torch: ModuleType, among: Container[int] | None = None) -> None:
        """With `among`, only objects with those ids are visited. Otherwise modules and classes are skipped."""
        self._torch, self._among = torch, among
        self.objects: dict[int, Any] = {}
        self.referrers: dict[int, list[tuple[int, str]]] = {}
        self.addresses: dict[int, int] = {}  # The address of each tensor's or storage's memory, by its id.
        self.avoided: set[int] = set()

    def explore(self, roots: Iterable[Any], deadline: float = math.inf) -> None:
        """The nearest objects are visited first, so a search that stops at `deadline` is still of use."""
        waiting = deque(root for root in roots if self._is_new(root))
        while waiting and time.monotonic() < deadline:
            thing = waiting.popleft()
            try:
                edges = list(self._edges(thing))
            except Exception:  # The job changed the object meanwhile, or it only imitates its class.
                continue
            for step, child in edges:
                if self._is_new(child):
                    waiting.append(child)
                if id(child) in self.objects:
                    self.referrers.setdefault(id(child), []).append((id(thing), step))

    def _is_new(self, thing: Any) -> bool:
        wanted = not issubclass(type(thing), _LEAVES) if self._among is None else id(thing) in self._among
        if not wanted or id(thing) in self.objects or id(thing) in self.avoided:
            return False
        self.objects[id(thing)] = thing
        return True

    def _edges(self, thing: Any) -> Iterator[Edge]:
        kind, torch = type(thing), self._torch
        if issubclass(kind, torch.Tensor):
            yield from self._from_tensor(thing)
        elif str(kind.__module__).startswith(("gpuviz.", "logging", "IPython.core.interactiveshell")):
            return  # These refer to nearly everything, but are never the reason that a tensor is alive.
        elif issubclass(kind, torch.UntypedStorage):
            self.addresses[id(thing)] = thing.data_ptr()
        elif issubclass(kind, dict):
            items = list(dict.items(thing))
            yield from ((_key(key), value) for key, value in items)
            if kind is not defaultdict:  # An optimizer's state is one, and its keys are also in `param_groups`.
                yield from ((".keys()", key) for key, _ in items)
        elif issubclass(kind, list | tuple | deque):
            base = next(base for base in (list, tuple, deque) if issubclass(kind, base))
            yield from ((f"[{index}]", item) for index, item in enumerate(list(base.__iter__(thing))))
        elif kind is FunctionType:
            yield from ((".__closure__", thing.__closure__), (".__defaults__", thing.__defaults__))
        elif kind is FrameType:
            if thing.f_code.co_flags & inspect.CO_OPTIMIZED:
                yield from ((f" ({name} in {thing.f_code.co_name})", value) for name, value in locals_of(thing).items())
            return
        elif hasattr(kind, "next_functions"):
            yield from (
                (GRAPH, each)
                for each in (*(node for node, _ in thing.next_functions), *torch_internals.saved_tensors(thing))
            )
            if kind.__name__ == "AccumulateGrad" and not isinstance(thing.variable, torch.nn.Parameter):
                yield GRAPH, thing.variable
        elif not issubclass(kind, torch.nn.Module):  # This finds slots, and the contents of containers written in C.
            named = attributes(thing)
            known = set(map(id, named.values())) | (
                {id(object.__getattribute__(thing, "__dict__"))} if named else set()
            )
            yield from ((HIDDEN, child) for child in gc.get_referents(thing) if id(child) not in known)
        own = attributes(thing)
        if issubclass(kind, torch.nn.Module):
            own = {name: value for table in _MODULE_TABLES for name, value in own.pop(table, {}).items()} | own
        yield from ((f"[{name}]" if str(name).isdecimal() else f".{name}", value) for name, value in own.items())

    def _from_tensor(self, tensor: Any) -> Iterator[Edge]:
        if address := torch_internals.storage_address(self._torch, tensor):
            self.addresses[id(tensor)] = address
        grad_fn, grad, base = torch_internals.autograd_links(self._torch, tensor)
        yield from ((GRAPH, grad_fn), (".grad", grad), ("._base", base))

    def routes_to(self, targets: Iterable[int]) -> Routes:
        routes = Routes(dict.fromkeys(targets), Counter())
        waiting, distances = deque(routes.next), dict.fromkeys(routes.next, 0)
        while waiting:
            child = waiting.popleft()
            for parent, step in self.referrers.get(child, ()):
                if parent not in distances:
                    routes.next[parent], distances[parent] = (child, step), distances[child] + 1
                    waiting.append(parent)
                routes.branches[parent] += distances[parent] == distances[child] + 1
        return routes
