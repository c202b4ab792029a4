"""Parses PyTorch's allocator settings, as they are written in PYTORCH_CUDA_ALLOC_CONF."""

from __future__ import annotations

import re
import shlex
from dataclasses import dataclass, replace

from gpuviz.analysis import frameworks
from gpuviz.core import NEVER
from gpuviz.core.simulation import Ties
from gpuviz.errors import GpuvizError
from gpuviz.session.tables.notes import Notes
from gpuviz.session.trace import Trace
from gpuviz.units import MIB

_OPTION = re.compile(r"(\w+):(\[[^\]]*\]|[^,\[\]]+)(?:,|$)")
_RESET_BY_EACH_STRING = ("max_split_size_mb", "roundup_power2_divisions", "garbage_collection_threshold")
_APPLIED_AT_ONCE = (*_RESET_BY_EACH_STRING, "expandable_segments")
_POWERS = 16  # roundup_power2_divisions has a value for each power of two from 1 MiB.
# These settings are valid, but do not change the size or place of any block.
_WITHOUT_EFFECT = re.compile(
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
        """The settings as the subject of a sentence."""
        return str(self) or "The default settings"

    @property
    def layout(self) -> object:
        """The values that decide the sizes of segments and blocks."""
        return self.expandable, self.max_split, self.large_segment, self.divisions

    def changed(self, **options: str | None) -> Settings:
        """A copy with these options set. An option set to None is removed."""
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
        first = 0 if last < 0 else index  # The first entry also covers all smaller sizes.
        found[first : index + 1], last = [divisions] * (index + 1 - first), index
    return tuple(found)


def ties_in(trace: Trace) -> Ties:
    """How this torch chooses between equal free blocks. A snapshot has no version, so its reader notes the rule."""
    if (version := trace.notes.version_of("torch")) is None:
        return Ties.__members__.get(str(trace.notes.info.get("ties")), Ties.LOWEST_ADDRESS)
    return Ties.LOWEST_ADDRESS if version < (2, 12) else Ties.OLDEST_BLOCK if version < (2, 13) else Ties.OLDEST_SEGMENT


def divisions_in(settings: Settings, trace: Trace) -> tuple[int, ...]:
    """The divisions as the recorded torch applies them. Up to 2.9, a list's `>` entry replaces the one before it."""
    last = re.search(r"(\d+):\d+,>:(\d+)\]", dict(settings.options).get("roundup_power2_divisions", ""))
    if not last or trace.notes.version_of("torch") not in ((2, 8), (2, 9)) or not any(settings.divisions):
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
            return replace(settings, max_split=_megabytes(value, settings.large_segment // MIB))
        case "max_non_split_rounding_mb":
            return replace(settings, max_non_split_rounding=_megabytes(value, settings.large_segment // MIB))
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
    if name != "backend" and not _WITHOUT_EFFECT.fullmatch(name):
        raise LookupError
    return settings


def parse(text: str, *, strict: bool = True) -> Settings:
    """Use `strict=False` for text that torch has accepted. An unknown option is then kept, and has no effect."""
    if not isinstance(text, str):
        raise GpuvizError(f"settings must be text, such as 'expandable_segments:True', not {type(text).__name__}")
    bare = re.sub(r"^(export)?PYTORCH_\w*ALLOC_CONF=|^defaults?$|['\"]", "", re.sub(r"\s", "", text))
    if strict and _OPTION.sub("", bare):
        raise GpuvizError(f"{text!r} is not a list of settings; write for example expandable_segments:True")
    options = dict(_OPTION.findall(bare))
    settings = Settings(tuple(options.items()))
    # torch reads the segment size first, since it is the least that the split options may be.
    for name, value in sorted(options.items(), key=lambda option: option[0] != "large_segment_size_mb"):
        try:
            settings = _with(settings, name, value)
        except (LookupError, ValueError) as error:
            if strict:
                why = f"must be {error}, not {value!r}" if error.args else "is not an allocator setting"
                raise GpuvizError(f"{name} {why}") from None
    return settings


def recorded(trace: Trace, time: int) -> Settings:
    """The settings in force at `time`. Before the first sample, they are taken to be that sample's.

    When a job sets new ones, torch resets only a few of the options that the new text leaves out.
    """
    samples, options = trace.notes.settings, dict[str, str]()
    for sample in [each for each in samples if each.time <= time] or samples[:1]:
        options = {name: value for name, value in options.items() if name not in _RESET_BY_EACH_STRING}
        options |= parse(sample.text, strict=False).options
    return Settings().changed(**options)


def in_a_kernel(notes: Notes) -> bool:
    """An older file does not record this, but its cells show it."""
    return bool(notes.info.get("kernel") or notes.cells)


def _variable(notes: Notes) -> str:
    """The environment variable to advise. The default is the one that every torch reads."""
    name = str(notes.info.get("settings_variable"))
    return name if re.fullmatch(r"PYTORCH_[A-Z_]+", name) else "PYTORCH_CUDA_ALLOC_CONF"


def _applies_at_once(current: Settings, wanted: Settings) -> bool:
    """Whether a running process can switch to these settings. torch keeps most omitted options, and reads some only at
    start-up.
    """
    changed = {name for name, _ in set(current.options) ^ set(wanted.options)}
    dropped = changed - dict(wanted.options).keys()
    return changed.issubset(_APPLIED_AT_ONCE) and dropped.issubset(_RESET_BY_EACH_STRING)


def _needs_restart(trace: Trace, settings: Settings) -> bool:
    return in_a_kernel(trace.notes) and not _applies_at_once(recorded(trace, NEVER), settings)


def line_to_paste(trace: Trace, settings: Settings) -> str:
    """The line that applies these settings: for a cell if the job runs in a kernel, or else for its shell."""
    notes, text = trace.notes, str(settings)
    if not in_a_kernel(notes):
        return f"export {_variable(notes)}={shlex.quote(text)}" if settings.options else f"unset {_variable(notes)}"
    if _needs_restart(trace, settings):
        return f"%env {_variable(notes)}={text}"
    apply = frameworks.APPLY_SETTINGS[(notes.version_of("torch") or (0, 0)) >= (2, 11)]
    return f"import torch; {apply}({text!r}); torch.cuda.empty_cache()"


def lines_to_paste(trace: Trace, settings: Settings) -> list[str]:
    """The line from `line_to_paste`, with a comment above it if a restart is needed. %env would read a trailing comment
    as part of the value.
    """
    restart = "# Restart the kernel, and run this before torch is imported."
    return [restart] * _needs_restart(trace, settings) + [line_to_paste(trace, settings)]
