"""Keeps a local copy of one recording in an object store, while its job goes on replacing the objects that hold it."""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from gpuviz.formats.object_store import COPIED_AT_ONCE, Listed, Store
from gpuviz.formats.stored_parts import LARGEST_PART, TAIL_HEADER, Part, file_of_tail
from gpuviz.paths import SUFFIX

_WHOLE = -1  # The generation of an ordinary object.


@dataclass
class StoredFile:
    """The objects of one recording, as one listing showed them."""

    whole: Part | None = None
    parts: list[Part] = field(default_factory=list)
    tails: dict[str, Listed] = field(default_factory=dict)


class _Tail(NamedTuple):
    generation: int
    start: int
    end: int
    listed: Listed  # How the object was listed before it was read.


class _Replaced(Exception):
    """An object was deleted after the listing, so another one has its bytes."""


def whole(name: str, size: int) -> Part:
    return Part(name, _WHOLE, 0, size, name)


def stored_files(listing: dict[str, Listed]) -> dict[str, StoredFile]:
    found = defaultdict[str, StoredFile](StoredFile)
    for name, listed in listing.items():
        if (part := Part.named(name)) and listed.size == part.end - part.start:
            found[part.file].parts.append(part)
        elif file := file_of_tail(name):
            found[file].tails[name] = listed
        elif name.endswith(SUFFIX) and "/" not in name:
            found[name].whole = whole(name, listed.size)
    return dict(found)


def _reach(pieces: Iterable[Part | _Tail]) -> int:
    """How many of the file's bytes these pieces hold with no gap."""
    reach = 0
    for start, end in sorted((piece.start, piece.end) for piece in pieces):
        reach = max(reach, end) if start <= reach else reach
    return reach


def _size(path: Path) -> int:
    return path.stat().st_size if path.exists() else 0


def append(store: Store, target: Path, part: Part) -> None:
    with target.open("ab") as output, store.reader(part.name) as source:
        while (at := output.tell()) < part.end:
            size = part.end - at if part.end - at <= LARGEST_PART else COPIED_AT_ONCE
            if not output.write(source.read_at(size, at - part.start)):
                raise OSError(f"{part.name} is shorter than it was")


class FileCopy:
    def __init__(self, store: Store, path: Path) -> None:
        self.is_complete = False  # Whether the last update reached the last byte that the store was known to hold.
        self.stalls = 0  # How many updates in a row have neither done that nor made the copy longer.
        self._store, self._path, self._next = store, path, path.with_name(f".{path.name}.new")
        self._generations: dict[Path, int] = {}
        self._tails: dict[str, _Tail] = {}

    def update(self, stored: StoredFile) -> None:
        """What was copied is kept, so the next update goes on from there."""
        before = _size(self._path)
        try:
            self.is_complete = self._update(stored)
        except _Replaced:
            self.is_complete = False
        # A new generation takes the place of the old when it is complete. Half a file is still better than none.
        if _size(self._next) and (self.is_complete or not before):
            self._next.replace(self._path)
            self._generations[self._path] = self._generations.pop(self._next)
        self.stalls = 0 if self.is_complete or _size(self._path) > before else self.stalls + 1
        if not self.is_complete:
            self._tails = {}

    def _raise_if_replaced(self, name: str) -> None:
        """The type of Arrow's error does not show this, if the object went between two requests."""
        if not self._store.has(name):
            raise _Replaced

    def _read_changed_tails(self, listed: dict[str, Listed]) -> dict[str, bytes]:
        """The smallest is read first. Bytes move only to larger tails, so none are missed between two reads."""
        self._tails = {name: tail for name, tail in self._tails.items() if tail.listed == listed.get(name)}
        contents = {}
        for name in sorted(listed.keys() - self._tails.keys()):
            try:
                with self._store.reader(name) as source:  # It takes one request, so it never mixes two versions.
                    data = source.read_at(min(source.size(), LARGEST_PART), 0)
            except OSError:
                self._raise_if_replaced(name)
                raise
            if len(data) >= TAIL_HEADER.size:
                generation, start, end = TAIL_HEADER.unpack_from(data)
                # The object may have been overwritten since its size was asked for.
                contents[name] = data[TAIL_HEADER.size :][: max(end - start, 0)]
                self._tails[name] = _Tail(generation, start, start + len(contents[name]), listed[name])
        return contents

    def _newest(self, stored: StoredFile) -> list[Part | _Tail]:
        """The pieces of the newest generation. A generation's first tail is stored after all its earlier bytes."""
        tails = list(self._tails.values())
        begun = [tail.generation for tail in tails] or [part.generation for part in stored.parts if not part.start]
        newest = max(begun, default=None)
        every: list[Part | _Tail] = [*stored.parts, *tails]
        pieces = [piece for piece in every if piece.generation == newest]
        # An ordinary object may be unfinished while parts remain. They are deleted once it is complete.
        return [stored.whole] if stored.whole and _reach(pieces) < stored.whole.end else pieces

    def _target(self, generation: int) -> Path:
        if self._generations.get(self._path) == generation:
            return self._path
        if self._generations.get(self._next) != generation:
            self._next.write_bytes(b"")
            self._generations[self._next] = generation
        return self._next

    def _update(self, stored: StoredFile) -> bool:
        contents = self._read_changed_tails(stored.tails)
        if not (pieces := self._newest(stored)):
            return not stored.parts
        target = self._target(pieces[0].generation)
        data = {self._tails[name]: content for name, content in contents.items()}
        for piece in sorted(pieces, key=lambda piece: (piece.start, -piece.end)):
            if not piece.start <= (size := _size(target)) < piece.end:
                continue
            if isinstance(piece, _Tail):
                with target.open("ab") as output:
                    output.write(data.get(piece, b"")[size - piece.start :])
                continue
            try:
                append(self._store, target, piece)
            except OSError:
                self._raise_if_replaced(piece.name)
                raise
        return _size(target) >= max(piece.end for piece in pieces)
