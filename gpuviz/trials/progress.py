"""What the process that runs a trial asks of each Python under its command, and what they tell it."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path
from typing import NamedTuple

STEPS = 3  # The first step lacks the optimizer's state, and the next two show whether sizes vary.
NO_CAPACITY = "the job uses no GPU; give a capacity, such as 8GiB, to measure its CPU tensors against"


class Plan(NamedTuple):
    steps: int | None = STEPS  # None runs the job to its end.
    spills: bool = False
    capacity: int | None = None  # Where spilling begins, if that is before the GPU is full.
    searches: bool = True  # Whether the job may turn on cudnn.benchmark.

    def write(self, scratch: Path) -> None:
        (scratch / "plan.json").write_text(json.dumps(self))

    @classmethod
    def read(cls, scratch: Path) -> Plan:
        return cls(*json.loads((scratch / "plan.json").read_text()))


class Spilled(NamedTuple):
    """A process's bytes in host memory, and each device's capacity, by the device's number."""

    now: int = 0
    most: int = 0
    since: int = 0
    capacities: dict[str, int] = {}  # noqa: RUF012 (it is never changed)
    own_limits: dict[str, int] = {}  # noqa: RUF012


@dataclass
class Progress:
    pid: int
    world_size: int = 1
    has_model: bool = False
    has_optimizer: bool = False
    steps: int = 0
    counts_calls: bool = False  # Whether the steps are calls of a model, since nothing else marked one.
    enough_at: int | None = None  # When it had taken enough steps.
    out_of_memory_errors: int = 0
    wants_search: bool = False  # Whether it turned on cudnn.benchmark, and the plan kept that off.
    refusal: str | None = None  # Why the plan cannot be followed.
    spilled: Spilled = Spilled()  # noqa: RUF009 (it is immutable)

    def __post_init__(self) -> None:
        self.spilled = Spilled(*self.spilled)

    def write(self, folder: Path) -> None:
        (unfinished := folder / f"{os.getpid()}.new").write_text(json.dumps(asdict(self)))
        unfinished.replace(unfinished.with_suffix(".json"))


def read(folder: Path) -> list[Progress]:
    return [Progress(**json.loads(file.read_text())) for file in folder.glob("*.json")]
