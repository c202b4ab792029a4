"""mypy refuses one kind of array where another is wanted, with the NumPy stubs that are installed."""

import re
import subprocess
import sys

import pytest
from processes import ROOT

PROGRAM = """
import numpy as np

from gpuviz.analysis.attribution.by_owner import by_owner
from gpuviz.analysis.attribution.owners import Owners
from gpuviz.analysis.intervals import merged
from gpuviz.core import BLOCK, Replay, select
from gpuviz.core.array_types import Blocks, Events, Mask, Times
from gpuviz.session.file.collectives import Calls, in_flight
from gpuviz.session.tables.notes import Notes


def use(owners: Owners, notes: Notes, replay: Replay, blocks: Blocks, events: Events, calls: Calls, mask: Mask) -> None:
    times: Times = blocks["allocated_at"]
    by_owner(owners, select(blocks, mask))
    by_owner(owners, np.concatenate([blocks[mask], blocks[:1], blocks.take(times), np.zeros(1, BLOCK)]))
    merged(times, times + 1)

    by_owner(owners, mask)  # wrong
    by_owner(owners, events)  # wrong
    by_owner(owners, select(events, mask))  # wrong
    by_owner(owners, events[mask])  # wrong
    by_owner(owners, replay.spans())  # wrong
    select(blocks, times)  # wrong
    replay.feed(calls)  # wrong
    in_flight(blocks)  # wrong
    merged(times, mask)  # wrong
    notes.steps.typed(notes.pauses.rows)  # wrong
"""


@pytest.mark.release
def test_mypy_tells_arrays_apart(tmp_path):
    (program := tmp_path / "program.py").write_text(PROGRAM)
    output = subprocess.run([sys.executable, "-m", "mypy", program], cwd=ROOT, capture_output=True, text=True).stdout
    wrong = {number for number, line in enumerate(PROGRAM.splitlines(), 1) if line.endswith("# wrong")}
    assert set(map(int, re.findall(r"program\.py:(\d+): error", output))) == wrong, output
