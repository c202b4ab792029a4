"""Inspects the job's objects without running any of its code."""

from __future__ import annotations

import gc
from types import GetSetDescriptorType, MemberDescriptorType
from typing import Any

from gpuviz.capture import process_changes

_BASES, _MEMBERS = vars(type)["__mro__"].__get__, vars(type)["__dict__"].__get__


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


def has_native(kind: type, name: str) -> bool:
    """Whether the class has that attribute, and it is implemented in C. A property would run the job's code."""
    for base in _BASES(kind):
        if name in (members := _MEMBERS(base)):
            return type(members[name]) in (GetSetDescriptorType, MemberDescriptorType)
    return False


def own_dict(thing: object) -> dict[str, Any]:
    """The object's `__dict__` itself, which another thread may change."""
    try:
        found = object.__getattribute__(thing, "__dict__") if has_native(type(thing), "__dict__") else None
    except Exception:  # A proxy that is written in C can raise anything.
        return {}
    return found if type(found) is dict else {}
