"""Predictions for a real model on PyTorch's own GPU allocator, where cuBLAS's workspaces are most of a small job."""

import contextlib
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


def evaluate_without_no_grad(limit):
    import models
    import predictions
    import torch

    session = gpuviz.record()
    with predictions.limited_to(limit), contextlib.suppress(torch.OutOfMemoryError), session, torch.device("cuda"):
        model = models.Language(128).eval()
        for _ in range(3):
            logits = model(torch.empty(16, 256, dtype=torch.long))  # noqa: F841 (it keeps the last graph)
    return session.report()


def test_the_last_evaluations_graph_stays_until_the_next_one_returns(fake_gpus):
    truth = fake_gpus.call(evaluate_without_no_grad, None)["devices"][0]["peak_allocated"]
    oom = fake_gpus.call(evaluate_without_no_grad, int(0.65 * truth))["findings"][0]
    assert (oom["cause"], oom["fixes"][0]["change"]) == ("capacity", "torch.no_grad()")
    assert oom["needs"] == pytest.approx(truth, rel=0.02)


def train_until_the_loss_is_refused():
    import predictions

    runs = predictions.Runs(".", "language", 256)
    return runs.session(16, limit=int(0.95 * runs.truth(batch=16)["peak_allocated"])).report()["findings"][0]


def test_logits_that_were_flattened_for_the_loss_are_known_to_shrink_with_the_batch(fake_gpus):
    fix = fake_gpus.call(train_until_the_loss_is_refused)["fixes"][0]
    assert fix["batch"] == 8 and fix["high"] < 1.1 * fix["peak_allocated"]
