"""The job's objects as a graph: what each refers to, autograd's C++ included, and how the step is written."""

from __future__ import annotations

import contextlib
import gc
import inspect
import reprlib
import sys
from collections import defaultdict, deque
from collections.abc import Container, Iterable, Iterator
from types import CodeType, FrameType, FunctionType, ModuleType
from typing import Any

from .tensors import attributes, storage_address

GRAPH, HIDDEN = "<graph>", ""  # steps that the user cannot write
_LEAVES = (str, bytes, int, float, bool, type(None), complex, CodeType, ModuleType, type)
_MODULE_TABLES = ("_modules", "_parameters", "_buffers")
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


def _saved_by(node: Any) -> Iterator[Any]:
    """As stored: unpacking would run hooks, and recompute a checkpoint."""
    for name in (name for name in dir(type(node)) if name.startswith("_raw_saved_")):
        with contextlib.suppress(RuntimeError, AttributeError):
            saved = getattr(node, name)
            yield from [each.data for each in (saved if isinstance(saved, tuple) else [saved]) if each is not None]


class References:
    """Walks outward from roots, and remembers who referred to whom."""

    def __init__(self, torch: ModuleType, among: Container[int] | None = None) -> None:
        """It keeps to the objects in `among`; without that, it stays out of modules, classes and code."""
        self._torch, self._among = torch, among
        self.objects: dict[int, Any] = {}
        self.referrers: dict[int, list[tuple[int, str]]] = {}
        self.addresses: dict[int, int] = {}  # of each tensor's or storage's memory
        self.avoided: set[int] = set()

    def explore(self, roots: Iterable[Any]) -> None:
        waiting = deque(root for root in roots if self._is_new(root))
        while waiting:
            thing = waiting.popleft()
            try:
                edges = list(self._edges(thing))
            except Exception:  # it changed under us, or is not what its class says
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
            return  # each leads to everything, and holds no tensor of its own
        elif issubclass(kind, torch.UntypedStorage):
            self.addresses[id(thing)] = thing.data_ptr()
        elif issubclass(kind, dict):
            items = list(dict.items(thing))
            yield from ((_key(key), value) for key, value in items)
            yield from ((".keys()", key) for key, _ in items if kind is not defaultdict)  # an optimizer lists them too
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
            yield from ((GRAPH, each) for each in (*(node for node, _ in thing.next_functions), *_saved_by(thing)))
            if kind.__name__ == "AccumulateGrad" and not isinstance(thing.variable, torch.nn.Parameter):
                yield GRAPH, thing.variable
        elif not attributes(thing) or issubclass(kind, BaseException):
            yield from ((HIDDEN, child) for child in gc.get_referents(thing))
        own = attributes(thing)
        if issubclass(kind, torch.nn.Module):
            own = {name: value for table in _MODULE_TABLES for name, value in own.pop(table, {}).items()} | own
        yield from ((f"[{name}]" if str(name).isdecimal() else f".{name}", value) for name, value in own.items())

    def _from_tensor(self, tensor: Any) -> Iterator[Edge]:
        if address := storage_address(self._torch, tensor):
            self.addresses[id(tensor)] = address
        with self._torch._C.DisableTorchFunction():
            has_grad = tensor.is_leaf or tensor.retains_grad
            edges = [(GRAPH, tensor.grad_fn), (".grad", tensor.grad if has_grad else None), ("._base", tensor._base)]
        yield from edges

    def routes_to(self, targets: Iterable[int]) -> dict[int, tuple[int, str] | None]:
        """For each object that leads to a target, the next object on the shortest way there, and the step."""
        routes: dict[int, tuple[int, str] | None] = dict.fromkeys(targets)
        waiting = deque(routes)
        while waiting:
            child = waiting.popleft()
            for parent, step in self.referrers.get(child, ()):
                if parent not in routes:
                    routes[parent] = child, step
                    waiting.append(parent)
        return routes
