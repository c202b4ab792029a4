"""`--fail-on` and `--max-peak`: whether a report should fail someone's CI."""

from __future__ import annotations

from typing import Any

from gpuviz.errors import GpuvizError
from gpuviz.units import format_size, parse_size

from .finding import KINDS


class Gate:
    def __init__(self, fail_on: list[str], max_peak: str | None) -> None:
        self._kinds = {kind.strip() for kinds in fail_on for kind in kinds.split(",")} - {""}
        if unknown := sorted(self._kinds - {*KINDS, "any"}):
            raise GpuvizError(f"--fail-on: {unknown[0]!r} is not a kind; choose from {', '.join(KINDS)}, or any")
        self._max_peak = None if max_peak is None else parse_size(max_peak)

    def objections(self, report: dict[str, Any]) -> list[str]:
        found = [
            finding["kind"]
            for finding in report["findings"]
            if self._kinds & {finding["kind"], "any"} and not finding.get("survived")
        ]
        reasons = [f"found {kind}" for kind in dict.fromkeys(found)]
        gpus = [device for device in report["devices"] if device["device"] != "cpu"]
        top = max(gpus or report["devices"], key=lambda device: device["peak_allocated"], default=None)
        if top and self._max_peak is not None and top["peak_allocated"] > self._max_peak:
            reasons.append(
                f"rank {top['rank']}, {top['device']} peaked at {format_size(top['peak_allocated'])} allocated, "
                f"over {format_size(self._max_peak)}"
            )
        return reasons
