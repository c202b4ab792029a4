"""Mirrors one process's allocators by replaying their events, with one `Replay` for each device."""

from __future__ import annotations

from gpuviz.core import CPU, PINNED, Replay
from gpuviz.core.array_types import Events


def device_name(device: int) -> str:
    return {CPU: "cpu", PINNED: "pinned"}.get(device, f"cuda:{device}")


class Mirror(dict[int, Replay]):
    def restore(self, device: int, state: Events, time: int) -> None:
        if device not in self:
            self[device] = Replay(device)
        self[device].restore(state, time)

    def feed(self, events: Events) -> None:
        for replay in self.values():
            replay.feed(events)

    @property
    def events(self) -> int:
        return sum(replay.totals.events for replay in self.values())

    @property
    def live_blocks(self) -> int:
        return sum(replay.live_blocks for replay in self.values())
