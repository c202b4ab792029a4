"""What each Python under a trial's command tells the process that runs the trial."""

from __future__ import annotations

import json
import os
from dataclasses import asdict, dataclass
from pathlib import Path


@dataclass
class Progress:
    pid: int
    world_size: int = 1
    has_model: bool = False
    has_optimizer: bool = False
    steps: int = 0
    counts_calls: bool = False  # Whether the steps are calls of a model, since nothing else marked one.
    enough_at: int | None = None  # When it had taken enough steps.
    ran_out: bool = False

    def write(self, folder: Path) -> None:
        (unfinished := folder / f"{os.getpid()}.new").write_text(json.dumps(asdict(self)))
        unfinished.replace(unfinished.with_suffix(".json"))


def read(folder: Path) -> list[Progress]:
    return [Progress(**json.loads(file.read_text())) for file in folder.glob("*.json")]
