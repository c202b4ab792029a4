"""Works out each file's rank from its name, for files whose content does not give it."""

from __future__ import annotations

import re

_NAMED = re.compile(r"(?<!local.)(?<!local)rank[-_=. ]?(\d{1,9})", re.IGNORECASE)
_NUMBER = re.compile(r"\d{1,18}")
_MOMENT = re.compile(r"(?<![a-z])(?:iter|iteration|it|step|epoch|checkpoint|ckpt)[-_=. ]?\d{1,18}", re.IGNORECASE)


def skeleton(name: str) -> str:
    """A name with its numbers replaced by `#`, which is the same for every rank's file."""
    return _NUMBER.sub("#", name)


def natural_order(name: str) -> list[tuple[int, str]]:
    return [(int(part), "") if _NUMBER.fullmatch(part) else (-1, part) for part in re.split(r"(\d{1,18})", name)]


def without_moment(name: str) -> str:
    """A name less any part such as `iter_100`, which is the same for each file that one rank writes over time."""
    return _MOMENT.sub("#", name)


def _by_varying_number(names: list[str], possible: list[set[int] | None], ceiling: int) -> list[int] | None:
    """Find a position, counted from either end, at which every name has a different number that could be a rank."""
    numbers = [[int(found) for found in _NUMBER.findall(name)] for name in names]
    shortest = min(map(len, numbers))
    columns = [[own[place] for own in numbers] for place in (*range(-1, -shortest - 1, -1), *range(shortest))]
    for column in columns:
        fits = all(
            rank < ceiling if allowed is None else rank in allowed
            for rank, allowed in zip(column, possible, strict=True)
        )
        if fits and len(set(column)) == len(column):
            return column
    return None


def ranks_of(names: list[str], possible: list[set[int] | None], ceiling: int) -> tuple[list[int], list[int]]:
    """The ranks of files of one format, and the indexes of those files for which nothing gave one.

    A number of `ceiling` or more in a name is taken for a date or a process id.
    """
    ranks: dict[int, int] = {}
    for index, (name, allowed) in enumerate(zip(names, possible, strict=True)):
        named = [int(number) for number in _NAMED.findall(name)][-1:]
        if allowed is not None and len(allowed) == 1:
            ranks[index] = min(allowed)
        elif named and (allowed is None or named[0] in allowed):
            ranks[index] = named[0]
    families: dict[str, list[int]] = {}
    for index in set(range(len(names))) - ranks.keys():
        families.setdefault(skeleton(names[index]), []).append(index)
    for members in families.values():
        column = _by_varying_number([names[i] for i in members], [possible[i] for i in members], ceiling)
        if column and (len(families) == 1 or len(members) > 1 or column[0] not in ranks.values()):
            ranks |= dict(zip(members, column, strict=True))
    guessed = sorted(set(range(len(names))) - ranks.keys(), key=lambda index: natural_order(names[index]))
    for index in guessed:
        taken = set(ranks.values())
        ranks[index] = min((possible[index] or set()) - taken or set(range(len(taken) + 1)) - taken)
    return [ranks[index] for index in range(len(names))], guessed
