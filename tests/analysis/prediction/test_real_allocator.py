"""Predictions for a real model on PyTorch's own GPU allocator, where cuBLAS's workspaces are most of a small job."""

import pytest
from truth import MIB

import gpuviz


def three_runs_in_one_process():
    """Only the first allocates the workspaces."""
    import models

    for name, batch, checkpointed in [("first", 3, False), ("second", 6, False), ("last", 15, True)]:
        with gpuviz.record(f"{name}.gpuviz"):
            step, _ = models.training_step("language", 32, checkpointed=checkpointed)
            for _ in range(3):
                step(batch)
        del step


def test_a_workspace_neither_grows_with_the_batch_nor_is_recomputed(cuda):
    cuda.call(three_runs_in_one_process)
    first, second, last = (gpuviz.open(cuda.folder / f"{name}.gpuviz") for name in ("first", "second", "last"))
    predicted = first.what_if(batch_scale=5, also=second, checkpoint="blocks.*")
    assert predicted["peak_allocated"] == pytest.approx(last.report()["devices"][0]["peak_allocated"], abs=MIB)


def refused_in_the_first_pass():
    import predictions

    runs = predictions.Runs(".", "language", 128)
    truth = runs.truth(batch=24)["peak_allocated"]
    session = runs.session(24, limit=truth * 3 // 5)
    (oom,) = (each for each in session.report()["findings"] if each["kind"] == "oom")
    whole = session.what_if(capacity="8GiB")["peak_allocated"]
    roles = [row["role"] for row in session.allocations().to_pylist() if row["requested"] == 32 * MIB]
    return whole / truth, oom["notes"], roles, predictions.follow_the_first_fix(runs, 0.6)


def test_a_first_step_is_finished_with_the_backward_passes_own_workspace(cuda):
    whole, notes, roles, followed = cuda.call(refused_in_the_first_pass)
    assert whole == pytest.approx(1, abs=0.05) and roles == ["workspace"] and followed.endswith(": ran")
    assert any("longer inputs" in note for note in notes)
