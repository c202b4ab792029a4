"""Names process groups as their user knows them: the default group, a DeviceMesh dimension, or a group_desc."""

from __future__ import annotations

import re
from collections.abc import Collection, Sequence

from gpuviz.analysis import frameworks
from gpuviz.units import format_ranks

_LONGEST_NUMBER = 8  # torch names some groups with a hash of 40 digits.


def given_name(description: str | None) -> str | None:
    """The name that a group shares with all others of its use, such as `tp`."""
    if description == frameworks.DEFAULT_GROUP:
        return "default"
    return description and (description.removeprefix(frameworks.MESH_GROUP_PREFIX) or description)


def title(name: str, description: str | None, members: Sequence[int]) -> str:
    """A group's name within a sentence."""
    if description == frameworks.DEFAULT_GROUP:
        return "the default group"
    if description == frameworks.WHOLE_MESH_GROUP:
        return f"the device mesh ({format_ranks(members, 3)})"
    if description and description.startswith(frameworks.MESH_GROUP_PREFIX):
        return f"mesh dimension {given_name(description)} ({format_ranks(members, 3)})"
    number = name[:_LONGEST_NUMBER] if re.fullmatch(r"[\da-f]+", name) else name
    return f"group {number} ({description or format_ranks(members, 3)})"


def number_of(name: str) -> str:
    """torch's number for a group, or the start of the hash of an NCCL communicator."""
    return name.rpartition(":")[2][:_LONGEST_NUMBER]


def communicator_title(name: str, description: str | None, members: Sequence[int]) -> str:
    return f"NCCL communicator {description or number_of(name)} ({format_ranks(members, 3)})"


def _shortenings(name: str, width: int) -> list[str]:
    words = re.findall(r"[^\W_]+", name.lower()) or [name]
    initials = "".join(word[0] for word in words if word != "group") if len(words) > 2 else name
    return [name, words[0], initials, f"{name[: width - 1]}…"]


def short_names(names: Collection[str], width: int) -> dict[str, str]:
    """For each name, a form of at most `width` characters: itself, its first word, or else its initials."""
    forms, found = {name: _shortenings(name, width) for name in names}, dict[str, str]()
    for number, (name, own) in enumerate(sorted(forms.items()), 1):
        taken = {form for other, theirs in forms.items() if other != name for form in theirs}
        usable = (form for form in own if len(form) <= width and (form == name or form not in taken))
        found[name] = next(usable, f"{name[: width - 1 - len(str(number))]}…{number}")
    return found
