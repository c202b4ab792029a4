"""Ranks that run different modules under FSDP, as NCCL would record them: the host goes on issuing calls."""

import numpy as np
import pytest
from generated import MS, Rank

import gpuviz
from gpuviz.session.tables.model_rows import ModuleFacts
from gpuviz.session.tables.rows import FrameRow, ModuleRow, OwnerRow, StackRow

LAYERS = ["layers.0", "layers.1", "layers.2"]
TOWER = ["vision.blocks.0", "vision.blocks.1"]
MODULES = [*TOWER, *LAYERS, "head", "experts.0", "experts.1"]
HOOK = "/lib/site-packages/torch/distributed/fsdp/_fully_shard/_fsdp_state.py"


def step(*modules):
    return [(name, 1) for name in modules] + [(name, 2) for name in modules[::-1]]


def mismatches(folder, *programs, tower_bytes=64):
    """Each call is a module with a phase. None is an all_reduce of the user's. Repeated modules share a line."""
    for rank, program in enumerate(programs):
        recording, used = Rank(folder, rank, {"0": range(len(programs))}), list(dict.fromkeys(filter(None, program)))
        notes = [FrameRow(2, HOOK, 1, "_pre_forward")]
        for number, (name, phase) in enumerate(used, 10):
            line = 20 + MODULES.index(next(each for each in MODULES if each[:4] == name[:4]))
            notes += [FrameRow(number, "/model.py", line, "forward"), StackRow(number, 1, number)]
            notes += [StackRow(number + 100, number, 2), OwnerRow(number, number + 100, number, phase)]
            notes += [ModuleRow(number, name), ModuleFacts(number, 1, 0, "Linear", "Linear", True, [])]
        recording.writer.notes(notes)
        operations = [("all_gather", "reduce_scatter")[call[1] - 1] if call else "all_reduce" for call in program]
        sizes = [tower_bytes if call and call[0] in TOWER else 64 for call in program]
        owners, times = [10 + used.index(call) if call else 1 for call in program], (1 + np.arange(len(program))) * MS
        recording.calls("0", 1, times, times + 9, operations, owner=owners, bytes=sizes, output_bytes=sizes)
        recording.close(int(times[-1]) + MS)
    return gpuviz.open(folder).report()["findings"]


WHOLE = step(*TOWER, *LAYERS, "head")


@pytest.mark.parametrize("tower_bytes", [64, 4096])
@pytest.mark.parametrize(
    ("ran", "module", "line"),
    [
        ([*LAYERS, "head"], "vision", 20),
        ([TOWER[0], *LAYERS, "head"], "vision.blocks.1", 20),
        ([*TOWER, "layers.0", "layers.2", "head"], "layers.1", 22),
        ([*TOWER, *LAYERS], "head", 25),
    ],
)
def test_the_module_and_the_line_are_named(tmp_path, ran, module, line, tower_bytes):
    (finding,) = mismatches(tmp_path, WHOLE * 4, WHOLE * 2 + step(*ran) + WHOLE, WHOLE * 4, tower_bytes=tower_bytes)
    assert (finding["ranks"], finding["module"], finding["site"]["line"]) == ([1], module, line)
    assert finding["message"].startswith(f"Rank 1 skipped the module {module},")


@pytest.mark.parametrize("tower_bytes", [64, 4096])
def test_a_skip_in_the_first_step(tmp_path, tower_bytes):
    (finding,) = mismatches(tmp_path, WHOLE, step(*LAYERS, "head"), tower_bytes=tower_bytes)
    assert (finding["ranks"], finding["module"], finding["sequence"]) == ([1], "vision", 1)


def test_a_majority_that_skips_a_usual_module_is_blamed(tmp_path):
    (finding,) = mismatches(tmp_path, WHOLE * 2, *[WHOLE + step(*LAYERS, "head")] * 2)
    assert finding["ranks"] == [1, 2]


def test_a_minority_that_runs_a_new_module_is_blamed(tmp_path):
    text = step(*LAYERS, "head")
    (finding,) = mismatches(tmp_path, text + WHOLE, text * 2, text * 2)
    assert finding["ranks"] == [0] and finding["message"].startswith("Only rank 0 ran the module vision,")


def test_modules_of_one_size_that_are_mixed_up_without_a_hang(tmp_path):
    first, second = (step("layers.0", expert, "head") for expert in ("experts.0", "experts.1"))
    (finding,) = mismatches(tmp_path, first * 3, first * 3, first + second + first)
    assert finding["ranks"] == [2] and "experts.0" in finding["message"] and "experts.1" in finding["message"]


@pytest.mark.parametrize("fault", [WHOLE[:6], [None, *WHOLE]], ids=["no backward pass", "an extra all_reduce"])
def test_other_faults_are_not_called_a_skipped_module(tmp_path, fault):
    (finding,) = mismatches(tmp_path, WHOLE * 4, WHOLE * 2 + fault + WHOLE, WHOLE * 4)
    assert finding["ranks"] == [1] and "module" not in finding


def test_a_rank_that_is_only_behind_is_healthy(tmp_path):
    assert mismatches(tmp_path, WHOLE * 3, (WHOLE * 3)[:-8]) == []
