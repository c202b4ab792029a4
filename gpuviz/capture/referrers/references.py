"""The job's objects as a graph of references, including those inside autograd. Each edge is labelled like `.name`."""

from __future__ import annotations

import functools
import gc
import inspect
import itertools
import operator
import reprlib
import sys
from collections import Counter, OrderedDict, defaultdict, deque
from collections.abc import Callable, Container, Iterable, Iterator, Sequence
from types import FrameType, FunctionType, ModuleType
from typing import Any, NamedTuple

import numpy as np

from gpuviz.capture import torch_internals
from gpuviz.capture.torch_internals import BUFFERS, PARAMETERS, SUBMODULES

from .allowance import Limits
from .objects import has_native, own_dict
from .plain_data import LEAVES, PlainData, base_container

GRAPH, HIDDEN = "<graph>", ""  # Labels for edges that cannot be written as Python.
_MODULE_TABLES = (SUBMODULES, PARAMETERS, BUFFERS)
_PLAIN_CONTAINERS = {dict, OrderedDict, list, tuple, set}
_FEW, _LARGEST_BATCH, _COPIED_WHOLE = 32, 4096, 1 << 14  # In items of a container.
_TURN = 256  # The edges that one object may add before the others get their turn.
_FOR_ROUTES = 0.4  # The share of the time that is kept for what follows the walk.
Edge = tuple[str, Any]
_NOTHING: Edge = (HIDDEN, None)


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


def _attribute(name: object) -> str:
    return _key(name) if type(name) is not str else f"[{name}]" if name.isdecimal() else f".{name}"


def _batches(items: Iterator[Any]) -> Iterator[tuple[int, list[Any]]]:
    """Each batch, with the index of its first item. Only a small container is copied whole."""
    # Another thread may change it between two turns, as one that imports does with `sys.modules`.
    if 0 < operator.length_hint(items) <= _COPIED_WHOLE:
        items = iter(list(items))
    start, size = 0, _TURN
    while batch := list(itertools.islice(items, size)):
        yield start, batch
        if len(batch) < size:
            return
        start, size = start + size, min(2 * size, _LARGEST_BATCH)


class Routes(NamedTuple):
    """The shortest ways from objects to some targets. Objects are given by their ids."""

    next: dict[int, tuple[int, str] | None]  # The next object and the edge's label. It is None for a target.
    distances: dict[int, int]
    branches: Counter[int]  # How many of an object's references lead to a target equally soon.


class References:
    """Walks outward from some root objects, and records each object's referrers."""

    def __init__(self, torch: ModuleType, limits: Limits, among: Container[int] | None = None) -> None:
        """With `among`, only objects with those ids are visited. Otherwise modules and classes are skipped."""
        self._torch, self.limits, self._among, self._plain = torch, limits, among, PlainData(torch)
        self.objects: dict[int, Any] = {}
        self.referrers: dict[int, list[tuple[int, str]]] = {}
        self.addresses: dict[int, int] = {}  # The address of each tensor's or storage's memory, by its id.
        self.avoided: set[int] = set()
        self.to_parameters = False  # Whether an autograd graph leads to its parameters. It is seldom why they live.
        self.unfinished: set[int] = set()  # The objects of which only a part was looked at.
        self._count = 0
        self._is_leaf: Callable[[Any], bool] = functools.cache(lambda kind: issubclass(kind, LEAVES))

    def explore(self, roots: Iterable[Any]) -> None:
        """The nearest objects come first, and large ones take turns, so a search that gives up is still of use."""
        waiting = deque[tuple[Any, Iterator[Edge] | None]]((root, None) for root in roots if self._is_new(root))
        spare = _FOR_ROUTES if self._among is None else 0
        while waiting and self.limits.has_room(self._count) and self.limits.has_time(spare=spare):
            thing, edges = waiting.popleft()
            edges, taken = edges or self._edges(thing), 0
            try:
                for taken, edge in enumerate(itertools.islice(edges, _TURN), start=1):  # noqa: B007
                    if edge is _NOTHING:  # A whole batch was passed over, which is work enough for one turn.
                        taken = _TURN
                        break
                    if self._is_new(child := edge[1]):
                        waiting.append((child, None))
                    if id(child) in self.objects:
                        self.referrers.setdefault(id(child), []).append((id(thing), edge[0]))
                        self._count += 1
            except Exception:  # The job changed the object meanwhile, or it only imitates its class.
                if id(thing) in self.unfinished:
                    self.limits.gave_up = self.limits.gave_up or "on a container that the job was changing"
                continue
            if taken == _TURN:
                self.unfinished.add(id(thing))
                waiting.append((thing, edges))
            else:
                self.unfinished.discard(id(thing))

    def _is_dead_end(self, thing: Any) -> bool:
        if (kind := type(thing)) in _PLAIN_CONTAINERS and not thing:
            return True
        return self._is_leaf(kind) if self._among is None else id(thing) not in self._among

    def _is_new(self, thing: Any) -> bool:
        if id(thing) in self.objects or id(thing) in self.avoided or self._is_dead_end(thing):
            return False
        self.objects[id(thing)] = thing
        return True

    def _leads_nowhere(self, items: Sequence[Any]) -> bool:
        if self._among is None:
            return self._plain.is_all(items)
        return not any(map(self._among.__contains__, map(id, items)))

    def _sifted(self, items: Sequence[Any], label: Callable[[int], str], start: int = 0) -> Iterator[Edge]:
        """The edges to a batch of items, less any stretch of them that leads to no tensor."""
        if len(items) <= _FEW:
            yield from ((label(index), item) for index, item in enumerate(items, start))
        elif self._leads_nowhere(items):
            yield _NOTHING
        else:
            size = max(len(items) // 8, _FEW)
            for at in range(0, len(items), size):
                yield from self._sifted(items[at : at + size], label, start + at)

    def _from_items(self, items: Iterator[Any], label: Callable[[int], str]) -> Iterator[Edge]:
        for start, batch in _batches(items):
            yield from self._sifted(batch, label, start)

    def _from_mapping(self, mapping: Any, label: Callable[[Any], str], *, with_keys: bool = False) -> Iterator[Edge]:
        if dict.__len__(mapping) <= _FEW:  # Most are this small, and most of their values lead nowhere.
            for key, value in list(dict.items(mapping)):
                if not self._is_dead_end(value):
                    yield label(key), value
                if with_keys and not self._is_dead_end(key):
                    yield ".keys()", key
            return
        for _, batch in _batches(iter(dict.items(mapping))):
            keys, values = zip(*batch, strict=True)
            yield from self._sifted(values, lambda index: label(keys[index]))  # noqa: B023
            yield from self._sifted(keys, lambda _: ".keys()") if with_keys else ()

    def _from_array(self, array: Any) -> Iterator[Edge]:
        array = np.ndarray.view(array, np.ndarray)
        if array.dtype == object:
            yield from self._from_items(array.flat, lambda at: str([*map(int, np.unravel_index(at, array.shape))]))

    def _edges(self, thing: Any) -> Iterator[Edge]:
        kind, torch = type(thing), self._torch
        if issubclass(kind, torch.Tensor):
            yield from self._from_tensor(thing)
        elif str(kind.__module__).startswith(("gpuviz.", "logging", "IPython.core.interactiveshell")):
            return  # These refer to nearly everything, but are never the reason that a tensor is alive.
        elif issubclass(kind, torch.UntypedStorage):
            self.addresses[id(thing)] = thing.data_ptr()
        elif (base := base_container(kind)) is dict:
            # An optimizer's state is a defaultdict, and its keys are also in `param_groups`.
            yield from self._from_mapping(thing, _key, with_keys=kind is not defaultdict)
        elif base in (set, frozenset):
            yield from self._from_items(base.__iter__(thing), lambda _: HIDDEN)
        elif base:
            yield from self._from_items(base.__iter__(thing), "[{}]".format)
        elif issubclass(kind, np.ndarray):
            yield from self._from_array(thing)
        elif kind is FunctionType:
            yield from ((".__closure__", thing.__closure__), (".__defaults__", thing.__defaults__))
        elif kind is FrameType:
            if thing.f_code.co_flags & inspect.CO_OPTIMIZED:
                yield from ((f" ({name} in {thing.f_code.co_name})", value) for name, value in locals_of(thing).items())
            return
        elif has_native(kind, "next_functions"):
            yield from ((GRAPH, each) for each in torch_internals.kept_by_node(thing))
            is_leaf = kind.__name__ == "AccumulateGrad"
            if is_leaf and (self.to_parameters or not issubclass(type(thing.variable), torch.nn.Parameter)):
                yield GRAPH, thing.variable
        elif torch_internals.is_saved_tensor(torch, kind):
            yield from ((GRAPH, each) for each in torch_internals.kept_by_saved(thing))
        elif not issubclass(kind, torch.nn.Module):  # This finds slots, and the contents of containers written in C.
            named = own_dict(thing)
            known = {id(named), *map(id, list(itertools.islice(named.values(), _TURN)))}
            hidden = (child for child in gc.get_referents(thing) if id(child) not in known)
            yield from self._from_items(hidden, lambda _: HIDDEN)
        own = own_dict(thing)
        tables = [own.get(name, {}) for name in _MODULE_TABLES] if issubclass(kind, torch.nn.Module) else []
        for table in tables:
            yield from self._from_mapping(table if isinstance(table, dict) else dict(table.items()), _attribute)
        if own:
            yield from (edge for edge in self._from_mapping(own, _attribute) if id(edge[1]) not in map(id, tables))

    def _from_tensor(self, tensor: Any) -> Iterator[Edge]:
        if address := torch_internals.storage_address(self._torch, tensor):
            self.addresses[id(tensor)] = address
        grad_fn, grad, base = torch_internals.autograd_links(self._torch, tensor)
        yield from (edge for edge in ((GRAPH, grad_fn), (".grad", grad), ("._base", base)) if edge[1] is not None)

    def routes_to(self, targets: Iterable[int]) -> Routes:
        distances = dict.fromkeys(targets, 0)
        routes, waiting = Routes(dict.fromkeys(distances), distances, Counter()), deque(distances)
        while waiting and self.limits.has_time():
            child = waiting.popleft()
            for parent, step in self.referrers.get(child, ()):
                if parent not in distances:
                    routes.next[parent], distances[parent] = (child, step), distances[child] + 1
                    waiting.append(parent)
                routes.branches[parent] += distances[parent] == distances[child] + 1
        return routes
