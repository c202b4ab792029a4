"""Shortens modules' paths for display, so that repeated layers share a row and wrappers are left out."""

from __future__ import annotations

import re

from gpuviz.analysis import frameworks
from gpuviz.session.tables.notes import Notes
from gpuviz.terminal import as_unicode


def unwrapped(path: str) -> str:
    return frameworks.OUTER_WRAPPERS.sub(
        "", ".".join(part for part in path.split(".") if part not in frameworks.INNER_WRAPPERS)
    )


def fold(path: str) -> str:
    """Fold `module.h.3.mlp` into `h.*.mlp`. A number at the end is left to `ModuleNames`."""
    whole = "compiled model" if frameworks.COMPILED_MODULE in path else "model"
    return re.sub(r"(?<![^.])\d+(?=\.)", "*", unwrapped(path)) or whole


def layer_of(folded: str) -> str:
    """The repeated layer that a module is a part of, as `h.*` is for `h.*.mlp`. Any other module stands alone."""
    outside, star, _ = folded.partition("*")
    return outside + star


class ModuleNames:
    """Folds paths with the help of each module's class, where the recording has it."""

    def __init__(self, notes: Notes) -> None:
        self._notes = notes
        self._classes: dict[str, set[str]] = {}  # Two models can use the same path for different classes.
        self._parents = {as_unicode(row.name).rpartition(".")[0] for row in notes.modules.values()}
        self._paths = self._parents | {path for model in notes.models.values() for path, _ in model.modules}
        for number, row in notes.modules.items():
            if (kind := notes.module_classes[number].name) != row.name:
                self._classes.setdefault(as_unicode(row.name), set()).add(as_unicode(kind))

    def is_outermost(self, number: int) -> bool:
        """Whether a module is inside no other. It then has no path, and keeps the name of its class."""
        if facts := self._notes.module_facts.get(number):
            return not facts.parent
        name = self._notes.modules[number].name
        return name == self._notes.module_classes[number].name and "." not in name and name not in self._paths

    def folded(self, path: str) -> str:
        """A last number is folded for a ModuleList's item or a block of layers. One layer is `2 (Linear)`."""
        folded, (parent, _, last) = fold(path), path.rpartition(".")
        if not last.isdecimal():
            return folded
        if path in self._parents or self._classes.get(parent) == {frameworks.MODULE_LIST}:
            return folded.removesuffix(last) + "*"
        kinds = self._classes.get(path, ())
        return f"{folded} ({min(kinds)})" if len(kinds) == 1 else folded
