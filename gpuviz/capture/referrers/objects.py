"""Inspects the job's objects without running any of its code."""

from __future__ import annotations

import gc
from typing import Any

from gpuviz.capture import process_changes


def subclasses(base: type) -> set[type]:
    found, waiting = set(), [base]
    while waiting:
        if (kind := waiting.pop()) not in found:
            found.add(kind)
            waiting += type.__subclasses__(kind)
    return found


def instances(kinds: set[type]) -> list[Any]:
    """Every instance of those classes. Unlike gc.get_objects(), this takes no reference to any other object."""
    return [candidate for candidate in gc.get_referrers(*kinds) if type(candidate) in kinds]


def scan_for(kinds: set[type]) -> list[Any]:
    """`instances`, for a scan that nobody asked for. There are none if GPUVIZ_OFF leaves such scans out."""
    if process_changes.is_off("heap_scans"):
        return []
    process_changes.applied("heap_scans")
    return instances(kinds)


def attributes(thing: object) -> dict[str, Any]:
    return dict(own_dict(thing))


def own_dict(thing: object) -> dict[str, Any]:
    """The object's `__dict__` itself, which another thread may change."""
    try:
        found = object.__getattribute__(thing, "__dict__")
    except Exception:  # A class can define `__dict__` as a property that raises anything.
        return {}
    return found if type(found) is dict else {}
