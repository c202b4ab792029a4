"""Saves the state of every random number generator in this process, and puts it back."""

from __future__ import annotations

import functools
import gc
import random
from collections.abc import Callable, Iterator
from types import ModuleType
from typing import Any

import numpy as np

from gpuviz.capture.referrers.objects import subclasses

_LARGEST_CONTAINER = 100_000  # A larger one is data, and listing what it holds would take as much memory again.


def _reachable(kinds: set[type]) -> Iterator[Any]:
    """The garbage collector does not list torch's generators, but it lists the objects that hold them."""
    for holder in gc.get_objects():
        if type(holder) not in (list, tuple, dict, set) or len(holder) <= _LARGEST_CONTAINER:
            yield from (each for each in gc.get_referents(holder) if type(each) in kinds)


def _saved(generator: Any) -> Callable[[], object]:
    """A function that gives the generator the state that it has now."""
    if isinstance(generator, random.Random):
        return functools.partial(generator.setstate, generator.getstate())
    if isinstance(generator, np.random.BitGenerator):
        return functools.partial(setattr, generator, "state", generator.state)
    if isinstance(generator, np.random.RandomState):
        return functools.partial(generator.set_state, generator.get_state(legacy=False))
    return functools.partial(generator.set_state, generator.get_state())


class RandomState:
    def __init__(self, torch: ModuleType | None) -> None:
        kinds = {random.Random, np.random.RandomState, *subclasses(np.random.BitGenerator)}
        generators = [*_reachable(kinds | {torch.Generator} if torch else kinds)]
        generators += torch.cuda.default_generators if torch else ()
        self._restorers = [_saved(each) for each in {id(each): each for each in generators}.values()]
        self._torch_with_no_cuda = torch if torch and not torch.cuda.is_initialized() else None

    def restore(self) -> None:
        for restore in self._restorers:
            restore()
        # If the trial started CUDA, its generators had only a seed before.
        for generator in self._torch_with_no_cuda.cuda.default_generators if self._torch_with_no_cuda else ():
            generator.manual_seed(generator.initial_seed())
