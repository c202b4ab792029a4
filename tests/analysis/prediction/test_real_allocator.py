"""Predictions for a real model on PyTorch's own GPU allocator, where cuBLAS's workspaces are most of a small job."""

from importlib.metadata import version

import pytest
from packaging.version import Version
from truth import MIB

import gpuviz
from gpuviz.analysis import roles
from gpuviz.analysis.prediction.changes import job_on
from gpuviz.api import run_of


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
    true = last.report()["devices"][0]["peak_allocated"]
    for also in (second, None):
        predicted = first.what_if(batch_scale=5, also=also, checkpoint="blocks.*")
        assert predicted["peak_allocated"] == pytest.approx(true, abs=MIB)


def reserved_over_the_truth():
    import predictions
    import torch

    torch.backends.cuda.enable_cudnn_sdp(False)  # The stand-in runtime cannot load cuDNN.
    runs = predictions.Runs(".", "autocast", 384)
    pairs = [runs.compare("checkpointing")]
    # At these batches some activations have the size of a weight, and there are no shapes to tell them apart.
    pairs += [(runs.session(n, shapes=False).what_if(batch_scale=5), runs.truth(batch=5 * n)) for n in (2, 4)]
    return [predicted["peak_reserved"] / true["peak_reserved"] for predicted, true in pairs]


def test_the_reserved_peak_is_predicted_too(fake_gpus):
    assert fake_gpus.call(reserved_over_the_truth) == pytest.approx([1] * 3, abs=0.02)


def refused_in_the_first_pass():
    import predictions

    return predictions.follow_the_first_fix(predictions.Runs(".", "language", 128), 0.6)


def workspaces_in(workload):
    """Those that stay. From torch 2.16 there are none."""
    blocks = workload.blocks[workload.live_at(workload.last_position + 1)]
    return blocks["requested"][blocks["role"] == roles.WORKSPACE].sum()


def test_a_first_step_is_finished_with_the_backward_passes_own_workspace(cuda):
    assert cuda.call(refused_in_the_first_pass).endswith(": ran")
    whole, refused = (gpuviz.open(cuda.folder / f"language-{number}.gpuviz") for number in range(2))
    true, drafted = (workspaces_in(job_on(run_of(each).traces[0], 0).workload) for each in (whole, refused))
    assert (true > 32 * MIB) == (Version(version("torch")) < Version("2.16"))
    assert drafted == pytest.approx(true, abs=MIB)
    assert any("longer inputs" in note for note in refused.report()["findings"][0]["notes"])


def fit_and_start_again():
    import models
    import predictions

    runs = predictions.Runs(".", "language", 512)
    capacity = runs.truth(batch=30)["peak_allocated"]
    with predictions.limited_to(capacity):
        found = gpuviz.fit(models.training_step("language", 512)[0])
    (note,) = found["notes"]
    safe = int(note.rstrip(".").split()[-1])
    return note, [runs.truth(batch=size, limit=capacity)["ooms"] for size in (safe, safe + 1, found["batch"])]


def test_fit_says_when_its_batch_would_not_hold_in_a_new_process(fake_gpus):
    note, ooms = fake_gpus.call(fit_and_start_again)
    assert "expandable_segments:True" in note and ooms == [0, 1, 1]


def refused_where_the_optimizers_copies_fit_at_no_batch():
    import predictions

    return predictions.follow_the_first_fix(predictions.Runs(".", "encoder", 512), 0.56)


@pytest.mark.release
def test_a_fused_optimizer_and_a_smaller_batch_come_before_an_8_bit_one(fake_gpus):
    followed = fake_gpus.call(refused_where_the_optimizers_copies_fit_at_no_batch)
    assert "a fused optimizer" in followed and followed.endswith(": ran")
