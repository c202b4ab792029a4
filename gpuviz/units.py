"""Sizes and durations, to and from text."""

import re

from .errors import GpuvizError

KIB, MIB, GIB, TIB = (1 << shift for shift in (10, 20, 30, 40))
SECOND = 1_000_000_000
_BINARY_UNITS = (("TiB", TIB), ("GiB", GIB), ("MiB", MIB), ("KiB", KIB))


def size_unit(size: float) -> tuple[str, int]:
    return next(((name, unit) for name, unit in _BINARY_UNITS if abs(size) >= unit), ("B", 1))


def format_size(size: float | None) -> str:
    if size is None:
        return "unknown"
    name, unit = size_unit(size)
    value = size / unit
    return f"{value:,.0f} {name}" if unit == 1 or abs(value) >= 100 else f"{value:.3g} {name}"


def format_duration(nanoseconds: float) -> str:
    for name, unit in (("h", 3600 * SECOND), ("min", 60 * SECOND), ("s", SECOND), ("ms", 10**6), ("µs", 1000)):
        if nanoseconds >= unit * (2 if unit > SECOND else 1):
            value = nanoseconds / unit
            return f"{value:,.0f} {name}" if value >= 100 else f"{value:.3g} {name}"
    return f"{nanoseconds:.0f} ns"


def parse_size(size: int | float | str) -> int:
    """Bytes, from a number or from text such as `20GiB` or `1.5 GB`."""
    match = re.fullmatch(r"(\d+\.?\d*(?:e\+?\d\d?)?|\.\d+)\s*(?:([kmgt])(i?b)?|b)?", str(size).strip().lower())
    if not match:
        raise GpuvizError(f"{size!r} is not a size; write a number of bytes, or for example 512MiB or 20GiB")
    number, prefix, suffix = match.groups()
    scale = (1000 if suffix == "b" else 1024) ** ("kmgt".index(prefix) + 1) if prefix else 1
    return int(number) * scale if number.isdigit() else round(float(number) * scale)


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"
