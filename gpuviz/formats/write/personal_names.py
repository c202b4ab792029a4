"""Finds out who and where a run's users and hosts are, and takes their names out of the names of code."""

from __future__ import annotations

import contextlib
import itertools
import pwd
import re
import unicodedata
from collections.abc import Iterable, Iterator
from typing import Any

from gpuviz.environment import login_name
from gpuviz.session.trace import Trace

_HOME = re.compile(r"/(?:home\w*|[Uu]sers?)/([^/]+)/|/torchinductor_([^/]+)/")
_LIBRARY = re.compile(r"/(?:(?:site|dist)-packages|lib/python3\.\d+t?)/")
_FOUND_INSIDE_WORDS = 4  # A shorter name counts only as a whole word, or "ada" would take "adapter" with it.
_SHORTEST_NAME = 3  # A shorter host or folder, such as "h", says nothing, and would match parts of the model.
# Shared accounts and everyday folders, which name nobody.
_ORDINARY = frozenset(
    """admin app bin build cache checkpoints code conda configs data datasets default dev env envs eval examples
    experiments home job jobs jovyan lib local main model models net networks notebooks of project projects py python
    pytorch repo root run runner runs scratch scripts shared src test tests tmp tools train trainer training ubuntu
    user users utils venv work working workspace""".split()  # noqa: SIM905 (a list would take a line for each word)
)


def _folded(text: str) -> str:
    """What all spellings of a name share: its letters and digits, with no case and no accents."""
    return "".join(filter(str.isalnum, unicodedata.normalize("NFKD", text.casefold())))


def _words(text: str) -> list[tuple[int, int]]:
    """Where each word begins and ends, in snake_case and CamelCase alike."""
    kinds = "".join("A" if c.isupper() else "a" if c.isalpha() else "0" if c.isdigit() else " " for c in text)
    return [found.span() for found in re.finditer(r"A+(?!a)|A?a+|0+", kinds)]


def _parts(name: str) -> list[str]:
    return [_folded(name[start:end]) for start, end in _words(name) if not name[start].isdigit()]


def _paths(trace: Trace) -> set[str]:
    """Every path that may say whose recording this is."""
    notes = trace.notes
    stacks: list[Any] = [row.stack for row in notes.compiled.values()]
    stacks += [frames for *_, frames in filter(None, (*notes.info.get("stays", ()), notes.info.get("where")))]
    paths = [trace.header.get("program"), *notes.cell_files, *(row.file for row in notes.frames.values())]
    paths += [file for stack in stacks for file, *_ in stack]
    paths += [f"{folder}/" for folder in notes.info.get("folders", {}).values()]
    return {str(path).replace("\\", "/") for path in paths if path}


def _is_personal(name: str) -> bool:
    return any(len(part) >= _SHORTEST_NAME and part not in _ORDINARY for part in _parts(name))


def _folders_like_names(paths: Iterable[str]) -> set[str]:
    """With no account to go by, any folder of one or two words may be someone's, as in /scratch/ada/."""
    outside, inside = set[str](), set[str]()
    for path in paths:
        before, *after = _LIBRARY.split(path)
        outside.update(before.split("/")[2 : None if after else -1])  # The first is a mount point.
        inside.update(after[-1].split("/") if after else ())
    return {folder for folder in outside - inside if _is_personal(folder) and len(_parts(folder)) <= 2}


def _users(trace: Trace) -> Iterator[str]:
    paths = _paths(trace)
    accounts = {found[1] or found[2] for path in paths for found in _HOME.finditer(path)}
    accounts.add(str(trace.notes.info.get("user") or ""))
    yield from accounts
    if not any(map(_is_personal, accounts)):
        yield from _folders_like_names(paths)
    with contextlib.suppress(OSError, KeyError):
        yield pwd.getpwuid(trace.path.stat().st_uid).pw_name


def _full_name(login: str) -> str:
    with contextlib.suppress(KeyError, ValueError):
        return pwd.getpwnam(login).pw_gecos.partition(",")[0]
    return ""


class PersonalNames:
    def __init__(self, traces: list[Trace]) -> None:
        users = {user for trace in traces for user in _users(trace)} | {login_name() or ""}
        users |= set(map(_full_name, users))
        people = {part for user in users for part in (_folded(user), *_parts(user)) if len(part) > 1} - _ORDINARY
        hosts = {str(trace.header.get("host") or "") for trace in traces}
        hosts = {_folded(name) for host in hosts for name in (host, host.partition(".")[0])}
        self._names = people | {host for host in hosts if len(host) >= _SHORTEST_NAME}
        # The login "adalovelace" does not say where its parts meet, so any word that begins or ends it counts.
        cuts = ((name, size) for name in people for size in range(_SHORTEST_NAME, len(name)))
        self._ends = {end for name, size in cuts for end in (name[:size], name[-size:]) if end.isalpha()} - _ORDINARY
        self._known: dict[str, str] = {}

    def removed_from(self, text: str) -> str:
        if text not in self._known:
            self._known[text] = self._removed_from(unicodedata.normalize("NFC", text))
        return self._known[text]

    def _removed_from(self, text: str) -> str:
        """A word goes whole, since what is left of it would give the name away."""
        spans = _words(text)
        words = [_folded(text[start:end]) for start, end in spans]
        edges = [0, *itertools.accumulate(map(len, words))]
        taken = {index for index, word in enumerate(words) if word in self._ends}
        for start, end in self._matches("".join(words), edges):
            taken.update(index for index in range(len(words)) if edges[index] < end and edges[index + 1] > start)
        for index in sorted(taken, reverse=True):
            start = spans[index - 1][1] if index - 1 in taken else spans[index][0]
            text = text[:start] + ("" if index - 1 in taken else "redacted") + text[spans[index][1] :]
        return text

    def _matches(self, letters: str, edges: list[int]) -> Iterator[tuple[int, int]]:
        for name in (name for name in self._names if name in letters):
            for found in re.finditer(f"(?=({name}))", letters):
                start, end = found.span(1)
                ends_a_word = end in edges or (letters[end] == "s" and end + 1 in edges)  # As in "adas_model".
                if len(name) >= _FOUND_INSIDE_WORDS or (start in edges and ends_a_word):
                    yield start, end
