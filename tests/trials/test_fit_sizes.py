"""`gpuviz fit --vary`, on a job whose memory is known exactly at every size."""

import json

import pytest
from truth import MIB

SCRIPT = """
import sys, torch, gpuviz
side, multiple, longest = map(int, sys.argv[1:])
if side % multiple or side > longest:
    sys.exit("the model cannot take that size")
while True:
    torch.empty(side, side, side, dtype=torch.uint8), gpuviz.step()
"""


@pytest.fixture
def fit(cpu):
    (cpu.folder / "train.py").write_text(SCRIPT)

    def run(capacity, multiple=1, longest=10_000, vary="side", status=0):
        options = ["--vary", vary, "--capacity", capacity, "--json"]
        printed = cpu.run("-m", "gpuviz", "fit", *options, "--", "train.py", "{side}", multiple, longest, status=status)
        return printed and json.loads(printed)

    return run


def test_a_cube_takes_three_runs(fit, cpu):
    result = fit(205**3)
    assert (result["vary"], result["batch"], result["peak_allocated"], result["runs"]) == ("side", 200, 200**3, 3)
    assert "run 3: side=200" in cpu.stderr and result["notes"] == ["Only multiples of 8 were tried."]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("capacity", "limits", "answer", "note"),
    [
        (250**3, {"multiple": 32}, 224, "Only multiples of 32"),
        (64 * MIB, {"longest": 256}, 256, "memory was not the limit"),
        (21**3 + 100, {}, 21, ""),
    ],
)
def test_sizes_that_fail_are_stepped_around(fit, capacity, limits, answer, note):
    result = fit(capacity, **limits)
    assert result["batch"] == answer and note in " ".join(result["notes"])


@pytest.mark.parametrize(("vary", "cause"), [("length", "put {length} in the command"), ("a b", "must be a name")])
def test_the_name_must_be_in_the_command(fit, cpu, vary, cause):
    fit(MIB, vary=vary, status=2)
    assert cause in cpu.stderr
