"""Suspends the job's own memory limit and expandable segments, since both keep allocations from reaching cudaMalloc."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from types import ModuleType, SimpleNamespace
from typing import Any

from gpuviz.capture import torch_internals
from gpuviz.capture.patches import Patches

from . import torch_names

_ON, _OFF = "expandable_segments:True", "expandable_segments:False"
_SET_ASIDE = f"{_ON},{_OFF}"  # torch obeys the last, and the first tells a recording what the job wanted.


def as_the_job_set_them(settings: str) -> str:
    if not settings.endswith(_SET_ASIDE):
        return settings
    own = settings.removesuffix(_SET_ASIDE)
    return own.rstrip(",") if "expandable_segments" in own else own + _ON


class FixedSegments:
    """Keeps expandable segments off. `settings` is that part of a snapshot."""

    def __init__(self, torch: ModuleType, patches: Patches, settings: Mapping[str, Any]) -> None:
        functions, name = torch_names.functions(torch), torch_names.settings_setter(torch)
        self._set = getattr(functions, name)
        self._text_before, self._was_expandable = settings["PYTORCH_CUDA_ALLOC_CONF"], settings["expandable_segments"]
        self._is_wanted, self._has_changed = self._was_expandable, False
        if self._is_wanted:
            self._job_sets(self._set, self._text_before)
        patches.wrap(functions, name, self._job_sets)

    def _job_sets(self, original: Callable[[str], None], text: str) -> None:
        chosen = re.findall(r"expandable_segments\s*:\s*(\w+)", text)
        is_wanted = chosen[-1] == "True" if chosen else self._is_wanted
        original(",".join(filter(None, [text.strip(", "), _SET_ASIDE])) if is_wanted else text)
        self._is_wanted, self._has_changed = is_wanted, True

    def restore(self) -> None:
        if self._has_changed:
            self._set(_ON if self._was_expandable else _OFF)
            self._set(self._text_before)


class OwnLimits:
    """Takes each device's limit from torch, now and whenever the job sets one, and tells `on_limit` of it."""

    def __init__(
        self, torch: ModuleType, patches: Patches, native: SimpleNamespace, on_limit: Callable[[int, int | None], None]
    ) -> None:
        functions = torch_names.functions(torch)
        self._torch, self._native, self._on_limit = torch, native, on_limit
        self._set = getattr(functions, torch_names.SET_FRACTION)
        self._before: dict[int, float] = {}
        self._fractions: dict[int, float] = {}
        patches.wrap(functions, torch_names.SET_FRACTION, lambda _, fraction, device: self._take(device, fraction))
        self._get = getattr(functions, torch_names.GET_FRACTION)
        patches.wrap(functions, torch_names.GET_FRACTION, lambda get, device: self._fractions.get(device, get(device)))

    def lift(self) -> None:
        """Before 2.10, asking about a device gives it a context, and so does setting its limit."""
        torch = self._torch
        can_ask_all = torch.__version__ >= "2.10.dev0"
        for device in range(torch.cuda.device_count()) if can_ask_all else torch_internals.devices_with_context(torch):
            if (fraction := self._keeping_the_device(self._get, device)) < 1:
                self._before[device] = fraction
                self._take(device, fraction)
                self._native.hide_total(True)
                try:
                    self._keeping_the_device(self._set, 1.0, device)
                finally:
                    self._native.hide_total(False)

    def _keeping_the_device(self, function: Callable[..., Any], *arguments: Any) -> Any:
        current, result = self._torch.cuda.current_device(), function(*arguments)
        if self._torch.cuda.current_device() != current:
            self._torch.cuda.set_device(current)
        return result

    def _take(self, device: int, fraction: float) -> None:
        total = self._torch.cuda.get_device_properties(device).total_memory
        self._fractions[device] = fraction
        self._on_limit(device, int(fraction * total) if fraction < 1 else None)

    def restore(self) -> None:
        for device, fraction in self._before.items():
            self._keeping_the_device(self._set, fraction, device)
