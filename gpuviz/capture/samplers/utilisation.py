"""Turns the driver's readings of utilisation into rows. They are written only while the job takes steps."""

from __future__ import annotations

from gpuviz.capture import clock
from gpuviz.session.tables.rows import DeviceProperties
from gpuviz.session.tables.transfers import Utilisation, averaged
from gpuviz.units import MILLISECOND

from .driver import LONGEST_PERIOD, AmdDriver, NvidiaDriver

_EVERY, _EVERY_IF_URGENT = 700 * MILLISECOND, 100 * MILLISECOND
_MOST_HELD = 64  # For each device. The older readings of a long step, or of a pause, are averaged.


class UtilisationLog:
    def __init__(self) -> None:
        self._held: list[Utilisation] = []
        self._read_until: dict[int, int] = {}
        self._asked_at = self._steps = self._stepped_at = 0

    def rows(
        self, driver: AmdDriver | NvidiaDriver, devices: dict[int, DeviceProperties], steps: int, *, urgent: bool
    ) -> list[Utilisation]:
        """`steps` is how many the job has taken. Readings are held back while it takes none."""
        now = clock.now()
        if steps != self._steps:
            self._steps, self._stepped_at = steps, now
        if now - self._asked_at < (_EVERY_IF_URGENT if urgent else _EVERY):
            return []
        self._asked_at = now
        for device, properties in devices.items():
            self._read(driver, device, properties)
        # The GPU runs behind the host, and the driver behind the GPU.
        if now - self._stepped_at < 2 * LONGEST_PERIOD:
            due, self._held = self._held, []
            return sorted(due, key=lambda row: row.time)
        if len(self._held) > _MOST_HELD * len(devices):
            self._held = averaged(self._held, _MOST_HELD // 2)
        return []

    def _read(self, driver: AmdDriver | NvidiaDriver, device: int, properties: DeviceProperties) -> None:
        (readings, others), now = driver.activity(properties), clock.now()
        for age, percent in readings:
            last, end = self._read_until.setdefault(device, now - LONGEST_PERIOD), (now - age) // 1000 * 1000
            if end > last and 0 <= percent <= 100:
                self._held.append(Utilisation(end, max(last, end - LONGEST_PERIOD), device, percent, others))
                self._read_until[device] = end
