"""Works out how the code was edited between two runs: which functions were renamed, and which lines moved.

A snapshot holds no source text, so there a line is known only by its order and by what it allocates.
"""

from __future__ import annotations

from collections import defaultdict
from dataclasses import dataclass, field, replace
from typing import NamedTuple

from gpuviz.analysis.attribution.by_owner import OwnerTotal
from gpuviz.analysis.attribution.owners import Author, Line

# The score for each pair of lines in an alignment, and the penalty if the previous pair moved by another distance.
_SAME_LINE, _ALIKE_LINE, _NEW_SHIFT = 4, 2, 1
_MOST_PAIRS = 1_000_000  # With more pairs of lines than this to try, the code is taken to be unedited.


class _Function(NamedTuple):
    file: str
    name: str
    author: Author


@dataclass
class _Evidence:
    """What is known of one line."""

    text: str | None = None
    bytes: int = 0
    leads_to: set[object] = field(default_factory=set)  # The phases and innermost functions of its allocations.


_Lines = dict[int, _Evidence]


def _function(line: Line) -> _Function:
    return _Function(line.file.replace("\\", "/").rpartition("/")[2], line.function, line.author)


def _functions(totals: list[OwnerTotal]) -> dict[_Function, _Lines]:
    found = defaultdict[_Function, _Lines](dict)
    for total in totals:
        owner = total.owner
        for line in filter(None, {owner.site, owner.inner}):
            evidence = found[_function(line)].setdefault(line.line, _Evidence(line.text))
            evidence.bytes += total.bytes
            evidence.leads_to.add((owner.phase, None if owner.stack[-1] == line else owner.stack[-1].function))
    return found


def _likeness(old: _Evidence, new: _Evidence) -> int:
    if old.text and new.text:
        return _SAME_LINE * (old.text == new.text)
    if old.leads_to.isdisjoint(new.leads_to):
        return 0
    return _SAME_LINE if old.bytes == new.bytes else _ALIKE_LINE


class _Alignment(NamedTuple):
    score: int = 0
    last: tuple[int, int] = (0, 0)  # An old line's number and its new one.
    rest: _Alignment | None = None


def _aligned(old: _Lines, new: _Lines) -> dict[int, int]:
    """Each old line's new number. Lines keep their order, and neighbours tend to move by the same distance."""
    if old.keys() == new.keys():  # Nothing moved, even if a size that changed happens to equal another line's.
        return {number: number for number in old}
    best, by_shift, numbers = [_Alignment()] * (len(new) + 1), dict[int, _Alignment]({0: _Alignment()}), sorted(new)
    for was in sorted(old):
        row = [_Alignment()]
        for index, now in enumerate(numbers):
            choices = [best[index + 1], row[index]]
            if gain := _likeness(old[was], new[now]):
                paired = _Alignment(best[index].score + gain - _NEW_SHIFT, (was, now), best[index])
                if (steady := by_shift.get(now - was)) and steady.score + gain >= paired.score:
                    paired = _Alignment(steady.score + gain, (was, now), steady)
                by_shift[now - was] = paired
                choices.append(paired)
            row.append(max(choices, key=lambda each: each.score))
        best = row
    pairs, alignment = [], best[-1]
    while alignment.rest is not None:
        pairs.append(alignment.last)
        alignment = alignment.rest
    return dict(pairs)


def _renamed(old: dict[_Function, _Lines], new: dict[_Function, _Lines]) -> dict[_Function, _Function]:
    """Pair each function that is gone with the new one that shares the most lines with it, or else its name."""
    candidates = []
    for was in sorted(old.keys() - new.keys(), key=str):
        for now in sorted((each for each in new.keys() - old.keys() if each.author is was.author), key=str):
            pairs = _aligned(old[was], new[now]).items()
            likenesses = [_likeness(old[was][a], new[now][b]) for a, b in pairs]
            in_place = old[was].keys() == new[now].keys() and was.file == now.file
            if _SAME_LINE in likenesses or was.name == now.name or in_place:
                candidates.append((sum(likenesses) + (was.name == now.name) + (was.file == now.file), was, now))
    found: dict[_Function, _Function] = {}
    for _, was, now in sorted(candidates, key=lambda candidate: -candidate[0]):
        if was not in found and now not in found.values():
            found[was] = now
    return found


class Edits:
    def __init__(self, before: list[OwnerTotal], after: list[OwnerTotal]) -> None:
        old = _functions(before)
        self._new = new = _functions(after)
        self._successors: dict[_Function, _Function] = {}
        if sum(map(len, old.values())) * sum(map(len, new.values())) <= _MOST_PAIRS:
            self._successors = {same: same for same in old.keys() & new.keys()} | _renamed(old, new)
        self._moves = {was: _aligned(old[was], new[now]) for was, now in self._successors.items()}

    def applied_to(self, line: Line) -> Line:
        """A line of the first run, with the function and the number that it has in the second."""
        if (now := self._successors.get(was := _function(line))) is None:
            return line
        # The line will be matched by its text.
        if line.text and all(evidence.text for evidence in self._new[now].values()):
            return replace(line, function=now.name)
        return replace(line, function=now.name, line=self._moves[was].get(line.line, -line.line))
