"""Finds what holds tensors without being a variable of the job's: garbage, and libraries' modules and classes."""

from __future__ import annotations

import gc
import sys
import traceback
from collections import Counter
from collections.abc import Iterator, Sequence
from types import FrameType, GeneratorType, ModuleType, TracebackType
from typing import Any

from gpuviz.capture.torch_internals import BUFFERS, PARAMETERS, SUBMODULES, storage_address

from .allowance import Limits
from .holders import Root, is_the_jobs, job_frames
from .objects import has_native, instances, own_dict, subclasses
from .references import GRAPH
from .sharing import Blocks, Sharing, bytes_of

GARBAGE, UNNAMED = "garbage", "tensors that no variable leads to"
_LONGEST_S, _MOST_MISSES = 3, 4  # Each step backward scans the whole heap.
_FARTHEST, _WIDEST = 12, 16
_OUR_REFERENCES = 2  # The graph's own, and the argument of `getrefcount`.
_IN_CPP = (GRAPH, ".grad", "._base")


def _too_often_referred_to(torch: ModuleType, sharing: Sharing, roots: Sequence[Root]) -> tuple[Any, ...]:
    """Objects with more references than the walk found. IPython's and running frames' references cannot be counted."""
    graph, found = sharing.graph, []
    named = Counter(id(root.value) for root in roots)
    uncounted = {id(root.value) for root in roots if root.kind != "variable" or not root.name.isidentifier()}
    for at in sharing.children.keys() - uncounted:
        kind, labels = type(graph.objects[at]), [label for _, label in graph.referrers.get(at, ())]
        is_a_key = issubclass(kind, torch.nn.Parameter) and not named[at]  # The walk skips an optimizer's keys.
        if kind is FrameType or has_native(kind, "next_functions") or is_a_key:
            continue
        in_python = sum(label not in _IN_CPP for label in labels)
        in_cpp = in_python < len(labels)  # torch keeps one reference to a tensor for all that C++ has.
        if sys.getrefcount(graph.objects[at]) > _OUR_REFERENCES + 2 * named[at] + in_python + in_cpp:
            found.append(at)
    return tuple(graph.objects[at] for at in sorted(found, key=lambda at: -named[at])[:_WIDEST])


def _known(torch: ModuleType, sharing: Sharing) -> set[int]:
    """The objects that the walk found, with the dicts that it passed through."""
    graph = sharing.graph
    known = {id(graph.objects), *graph.objects, *graph.avoided}
    for at in sharing.children:
        known.add(id(own := own_dict(graph.objects[at])))
        if issubclass(type(graph.objects[at]), torch.nn.Module):
            known.update(id(own.get(table)) for table in (SUBMODULES, PARAMETERS, BUFFERS))
    return known


def _is_ours(thing: Any) -> bool:
    return type(thing) is Root or (type(thing) is GeneratorType and thing.gi_code.co_filename == __file__)


def _kept_with(frame: FrameType) -> list[FrameType]:
    """The frames of a call that has ended: its callers, and those that it called if it is in a traceback."""
    tracebacks = (each for each in gc.get_referrers(frame) if type(each) is TracebackType)
    frames = [each for found in (traceback.walk_stack(frame), *map(traceback.walk_tb, tracebacks)) for each, _ in found]
    running = set(map(id, job_frames()))
    return [each for each in frames if each is frame or (id(each) not in running and is_the_jobs(each))]


class Elsewhere:
    """Searches backward from each tensor that the walk missed, and from what has a referrer that it missed."""

    def __init__(self, torch: ModuleType, sharing: Sharing, blocks: Blocks) -> None:
        self._torch, self._sharing, self._blocks = torch, sharing, blocks
        self._limits = Limits(min(_LONGEST_S, sharing.graph.limits.seconds_left / 2))
        self._known = _known(torch, sharing)
        self._modules = {id(own_dict(module)): name for name, module in list(sys.modules.items())}

    def roots(self, walked: Sequence[Root]) -> Iterator[Root]:
        """Yield each new root.

        Walk from it before taking the next, so that what it explains is not searched for again.
        """
        graph = self._sharing.graph
        if not self._limits.has_time():
            return
        suspects = _too_often_referred_to(self._torch, self._sharing, walked)
        self._known.add(id(suspects))
        starts = self._unknown_referrers(suspects) if suspects else []
        strays = self._strays()
        self._known |= {id(starts), id(strays)}
        for waiting in (starts, strays):
            misses = 0
            for start in waiting:
                if id(start) in graph.objects or misses == _MOST_MISSES or not self._limits.has_time():
                    continue
                if root := self._holder_of(start):
                    self._known.add(id(root.value))
                    yield root
                misses += root is None
        yield Root("unknown", UNNAMED, [each for each in strays if id(each) not in graph.objects])

    def _strays(self) -> list[Any]:
        graph, torch = self._sharing.graph, self._torch
        missed = [each for each in instances(subclasses(torch.Tensor)) if id(each) not in graph.objects]
        sizes = {id(each): bytes_of(self._blocks.of(each, storage_address(torch, each))) for each in missed}
        return sorted((each for each in missed if sizes[id(each)]), key=lambda each: -sizes[id(each)])

    def _unknown_referrers(self, things: tuple[Any, ...]) -> list[Any]:
        found = gc.get_referrers(*things)
        return [each for each in found if id(each) not in self._known and each is not things and not _is_ours(each)]

    def _holder_of(self, start: Any) -> Root | None:
        found, latest = {id(start): start}, [id(start)]
        for _ in range(_FARTHEST):
            if root := next(filter(None, (self._as_root(found[at], found) for at in latest)), None):
                return root
            if not latest or len(latest) > _WIDEST or not self._limits.has_time():
                break
            layer = self._unknown_referrers(tuple(found[at] for at in latest))
            latest = [id(each) for each in layer if id(each) not in found and each is not found]
            found.update((id(each), each) for each in layer if each is not found)
            del layer
        # With no more referrers to find, each object can have a referrer only if they form a cycle.
        is_garbage = not latest and found.keys() <= set(map(id, gc.get_referents(*found.values())))
        return Root("cycle", GARBAGE, list(found.values())) if is_garbage else None

    def _as_root(self, thing: Any, found: dict[int, Any]) -> Root | None:
        if type(thing) is FrameType:  # Its call has ended, and it is most often part of an earlier error's traceback.
            return Root("cycle", GARBAGE, _kept_with(thing))
        if issubclass(type(thing), type):
            owner, members = str(thing.__qualname__), dict(vars(thing))
        elif id(thing) in self._modules:
            owner, members = self._modules[id(thing)], dict(thing)
        else:
            return None
        leading = self._sharing.children
        names = [name for name, value in members.items() if id(value) in found or id(value) in leading]
        return Root("variable", f"{owner}.{names[0]}", members[names[0]]) if names else None
