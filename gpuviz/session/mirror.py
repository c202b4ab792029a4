"""A replay for each device of one process."""

from __future__ import annotations

import numpy as np

from ..core import CPU, PINNED, Action, Replay, Rows

_SLOTS = 256


def device_name(device: int) -> str:
    return {CPU: "cpu", PINNED: "pinned"}.get(device, f"cuda:{device}")


def devices_in(events: Rows) -> list[int]:
    """The devices that did something; a snapshot or a note from the tracker does not wake one."""
    action = events["action"]
    seen = np.bincount(events["device"].view(np.uint8)[(action < Action.CUT) & (action != Action.SNAPSHOT)])
    return [slot if slot < _SLOTS // 2 else slot - _SLOTS for slot in np.flatnonzero(seen).tolist()]


class Mirror(dict[int, Replay]):
    def restore(self, device: int, state: Rows, time: int) -> None:
        if device not in self:
            self[device] = Replay(device)
        self[device].restore(state, time)

    def feed(self, events: Rows) -> None:
        for replay in self.values():
            replay.feed(events)

    @property
    def events(self) -> int:
        return sum(replay.totals.events for replay in self.values())

    @property
    def live_blocks(self) -> int:
        return sum(replay.live_blocks for replay in self.values())
