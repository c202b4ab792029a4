"""PyTorch's allocator settings, as written in PYTORCH_CUDA_ALLOC_CONF."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, replace

from ...core.simulation import Ties
from ...errors import GpuvizError
from ...session.trace import Trace
from ...units import MIB

_OPTION = re.compile(r"(\w+):(\[[^\]]*\]|[^,\[\]]+)(?:,|$)")
_POWERS = 16  # roundup_power2_divisions has a value for each power of two from 1 MiB
_NO_BEARING = re.compile(
    r"pinned_\w+|release_lock_on_(cuda|hip)malloc|graph_capture_record_stream_reuse|throw_on_cudamalloc_oom"
    r"|expandable_segments_reserve\w*"
)


@dataclass(frozen=True)
class Settings:
    options: tuple[tuple[str, str], ...] = ()
    expandable: bool = False
    max_split: int | None = None
    max_non_split_rounding: int = 20 * MIB
    large_segment: int = 20 * MIB
    divisions: tuple[int, ...] = (0,) * _POWERS
    collect_above: float = 0.0
    fraction: float | None = None

    def __str__(self) -> str:
        return ",".join(f"{name}:{value}" for name, value in self.options)

    @property
    def name(self) -> str:
        """To begin a sentence."""
        return str(self) or "The default settings"

    @property
    def layout(self) -> object:
        """What decides the shape of segments and blocks."""
        return self.expandable, self.max_split, self.large_segment, self.divisions

    def changed(self, **options: str | None) -> Settings:
        """None takes an option out."""
        merged = dict(self.options) | options
        return parse(",".join(f"{name}:{value}" for name, value in merged.items() if value is not None), strict=False)


def _megabytes(value: str, least: int) -> int:
    if not value.isdecimal() or not least <= int(value) < 1 << 30:
        raise ValueError(f"a whole number of at least {least}")
    return int(value) * MIB


def _power_of_two(value: str) -> int:
    if not value.isdecimal() or int(value) & (int(value) - 1) or int(value) > 1 << 35:
        raise ValueError("a power of two, or a list such as [256:1,512:2,>:4]")
    return int(value)


def _divisions(value: str) -> tuple[int, ...]:
    if not value.startswith("["):
        return (min(_power_of_two(value), 1 << 20),) * _POWERS
    found, last = [0] * _POWERS, -1
    for entry in value[1:-1].split(","):
        size, _, count = entry.partition(":")
        divisions = min(_power_of_two(count), 1 << 20)
        if size == ">":
            found[last + 1 :] = [divisions] * (_POWERS - last - 1)
            continue
        index = min(max(_power_of_two(size).bit_length() - 1, 0), _POWERS - 1)
        first = 0 if last < 0 else index  # the first entry also covers everything smaller
        found[first : index + 1], last = [divisions] * (index + 1 - first), index
    return tuple(found)


def _torch_version(trace: Trace) -> tuple[int, int] | None:
    found = re.match(r"(\d{1,4})\.(\d{1,4})", str((trace.notes.value("info", "versions") or {}).get("torch")))
    return (int(found[1]), int(found[2])) if found else None


def ties_in(trace: Trace) -> Ties:
    """A snapshot names no version, so its reader notes the rule instead."""
    if (version := _torch_version(trace)) is None:
        return Ties.__members__.get(str(trace.notes.value("info", "ties")), Ties.LOWEST_ADDRESS)
    return Ties.LOWEST_ADDRESS if version < (2, 12) else Ties.OLDEST_BLOCK if version < (2, 13) else Ties.OLDEST_SEGMENT


def divisions_in(settings: Settings, trace: Trace) -> tuple[int, ...]:
    """Up to torch 2.9, the `>` entry of a list also replaces the one before it."""
    last = re.search(r"(\d+):\d+,>:(\d+)\]", dict(settings.options).get("roundup_power2_divisions", ""))
    if not last or _torch_version(trace) not in ((2, 8), (2, 9)) or not any(settings.divisions):
        return settings.divisions
    index = min(max(int(last[1]).bit_length() - 1, 0), _POWERS - 1)
    return (*settings.divisions[:index], *[min(int(last[2]), 1 << 20)] * (_POWERS - index))


def _share(value: str, most: float) -> float:
    if not re.fullmatch(r"\d*\.?\d+", value) or not 0 < float(value) <= most:
        raise ValueError("a number between 0 and 1")
    return float(value)


def _with(settings: Settings, name: str, value: str) -> Settings:
    match name:
        case "expandable_segments" if value in ("True", "False"):
            return replace(settings, expandable=value == "True")
        case "expandable_segments":
            raise ValueError("True or False")
        case "max_split_size_mb":
            return replace(settings, max_split=_megabytes(value, 20))
        case "max_non_split_rounding_mb":
            return replace(settings, max_non_split_rounding=_megabytes(value, 20))
        case "large_segment_size_mb":
            return replace(settings, large_segment=_megabytes(value, 11))
        case "roundup_power2_divisions":
            return replace(settings, divisions=_divisions(value))
        case "garbage_collection_threshold":
            return replace(settings, collect_above=_share(value, 1 - 1e-9))
        case "per_process_memory_fraction":
            return replace(settings, fraction=_share(value, 1))
        case "backend" if value != "native":
            raise ValueError("native, the only allocator that gpuviz models")
    if name != "backend" and not _NO_BEARING.fullmatch(name):
        raise LookupError
    return settings


def parse(text: str, *, strict: bool = True) -> Settings:
    """Without `strict`, for what torch itself accepted: an option that we do not know is kept and has no effect."""
    if not isinstance(text, str):
        raise GpuvizError(f"settings must be text, such as 'expandable_segments:True', not {type(text).__name__}")
    bare = re.sub(r"^(export)?PYTORCH_\w*ALLOC_CONF=|^defaults?$|['\"]", "", re.sub(r"\s", "", text))
    if strict and _OPTION.sub("", bare):
        raise GpuvizError(f"{text!r} is not a list of settings; write for example expandable_segments:True")
    options = dict(_OPTION.findall(bare))
    settings = Settings(tuple(options.items()))
    for name, value in options.items():
        try:
            settings = _with(settings, name, value)
        except (LookupError, ValueError) as error:
            if strict:
                why = f"must be {error}, not {value!r}" if error.args else "is not an allocator setting"
                raise GpuvizError(f"{name} {why}") from None
    return settings


def recorded(trace: Trace, time: int) -> Settings:
    """Those in force then. The first sample stands for the moments before it was taken."""
    samples = trace.notes.settings
    return parse(
        next((text for at, text in samples[::-1] if at <= time), samples[0][1] if samples else ""), strict=False
    )


def line_to_paste(trace: Trace, settings: Settings) -> str:
    """PYTORCH_CUDA_ALLOC_CONF is read by every torch, and wins where both are set."""
    variable = trace.notes.value("info", "settings_variable") or "PYTORCH_CUDA_ALLOC_CONF"
    if not re.fullmatch(r"PYTORCH_[A-Z_]+", str(variable)):
        variable = "PYTORCH_CUDA_ALLOC_CONF"
    return f"export {variable}={shlex.quote(str(settings))}" if settings.options else f"unset {variable}"
