"""Sizes, durations, counts and lists of ranks, to and from text."""

import re
from collections.abc import Callable, Iterable, Sequence

from .errors import GpuvizError

KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))
MILLISECOND, SECOND = 10**6, 10**9
_BINARY_UNITS = (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB))
# With the fewest of each that are written in it: 90 s reads better than 1.5 min.
_TIME_UNITS = (("h", 3600 * SECOND, 2), ("min", 60 * SECOND, 2), ("s", SECOND, 1), ("ms", 10**6, 1), ("µs", 1000, 1))
_UnitOf = Callable[[float], tuple[str, int]]


def size_unit(size: float) -> tuple[str, int]:
    return next(((name, unit) for name, unit in _BINARY_UNITS if abs(size) >= unit), ("B", 1))


def _duration_unit(nanoseconds: float) -> tuple[str, int]:
    return next(((name, unit) for name, unit, least in _TIME_UNITS if nanoseconds >= least * unit), ("ns", 1))


def _written(amount: float, unit_of: _UnitOf, digits: int = 3) -> str:
    name, unit = unit_of(amount)
    value = amount / unit
    return f"{value:,.0f} {name}" if unit == 1 or abs(value) >= 10 ** (digits - 1) else f"{value:,.{digits}g} {name}"


def _told_apart(amounts: Sequence[float], unit_of: _UnitOf) -> list[str]:
    """Amounts that differ, but would look equal, get more digits, or else are given in the smallest unit."""
    texts = [_written(amount, unit_of) for amount in amounts]
    for digits in (4, 5, 6, None):
        shown = list(zip(map(round, amounts), texts, strict=True))
        alike = {text for amount, text in shown if any(text == same and amount != other for other, same in shown)}
        for index, (amount, text) in enumerate(shown):
            if text in alike:
                texts[index] = _written(amount, unit_of, digits) if digits else f"{amount:,} {unit_of(0)[0]}"
    return texts


def format_size(size: float | None) -> str:
    return "unknown" if size is None else _written(size, size_unit)


def format_sizes(*sizes: float) -> list[str]:
    """Sizes for one sentence, which look equal only if they are."""
    return _told_apart(sizes, size_unit)


def format_duration(nanoseconds: float) -> str:
    return _written(nanoseconds, _duration_unit)


def format_durations(*durations: float) -> list[str]:
    """Durations for one sentence, which look equal only if they are."""
    return _told_apart(durations, _duration_unit)


def parse_size(size: int | float | str) -> int:
    """Read a size in bytes from a number, or from text such as `20GiB` or `1.5 GB`."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*(?:([kmgt])(i?b)?|b)?", str(size).strip().lower())
    if not match:
        raise GpuvizError(f"{size!r} is not a size; write a number of bytes, or for example 512MiB or 20GiB")
    number, prefix, suffix = match.groups()
    scale = (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1) if prefix else 1
    return int(number) * scale if number.isdigit() else round(float(number) * scale)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def format_ranks(ranks: Iterable[int], most: int = 6) -> str:
    """Write ranks as `rank 3` or `ranks 0-2, 5 and 9`. After `most` entries, the rest are only counted."""
    ordered, runs = sorted(ranks), list[list[int]]()
    for rank in ordered:
        if runs and runs[-1][-1] == rank - 1:
            runs[-1].append(rank)
        else:
            runs.append([rank])
    runs = [part for run in runs for part in ([run] if len(run) > 2 else [[rank] for rank in run])]
    names = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs[:most]]
    if len(runs) > most:
        names.append(f"{sum(map(len, runs[most:])):,} more")
    return f"{'rank' if len(ordered) == 1 else 'ranks'} {listed(names)}"


def listed(names: Sequence[str]) -> str:
    """Join names as `a, b and c`."""
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def shortened(text: str, most: int) -> str:
    """Cut text that is longer than `most` characters at the end of a word, and mark the cut."""
    return text if len(text) <= most else f"{text[: most - 1].rpartition(' ')[0] or text[: most - 2]} …"


def parse_ranks(text: str) -> list[int]:
    parts = [re.fullmatch(r"\s*(\d{1,5})(?:-(\d{1,5}))?\s*", part) for part in text.split(",")]
    if not all(parts):
        raise GpuvizError(f"{text!r} is not a list of ranks; write for example 0,4-7")
    return [rank for part in parts if part for rank in range(int(part[1]), int(part[2] or part[1]) + 1)]


def parse_time(text: str, zero: int) -> int:
    """Read a time as seconds after `zero`. A whole number above a billion is taken as Unix nanoseconds instead."""
    if not re.fullmatch(r"(\d{1,19}\.?\d*|\.\d+)s?", text):
        raise GpuvizError(f"{text!r} is not a time; write seconds from the start, such as 12.5")
    return int(text) if text.isdecimal() and int(text) > 10**9 else zero + round(float(text.rstrip("s")) * SECOND)
