"""Pauses the garbage collector, whose passes over millions of new objects would take longer than making them."""

from __future__ import annotations

import contextlib
import gc
from collections.abc import Iterator

_MANY = 100_000


@contextlib.contextmanager
def without_garbage_collection() -> Iterator[None]:
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            # This moves the new objects to the oldest generation at once, and spares them two passes on the way.
            if gc.get_count()[0] > _MANY and not gc.get_freeze_count():
                gc.freeze()
                gc.unfreeze()
            gc.enable()
