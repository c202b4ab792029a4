"""Predictions for a real model on PyTorch's own GPU allocator, where cuBLAS's workspaces are most of a small job."""

import gc
from importlib.metadata import version

import pytest
from packaging.version import Version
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
    # From torch 2.15 each product has its own workspace, which looks like an activation where there are no shapes.
    error = 0.02 if Version(version("torch")) < Version("2.15") else 0.1
    with_shapes, *with_none = fake_gpus.call(reserved_over_the_truth)
    assert with_shapes == pytest.approx(1, abs=0.02) and with_none == pytest.approx([1, 1], abs=error)


def train_with_no_matrix_product():
    import torch

    for name in ("AdamW", "Adafactor"):
        with gpuviz.record(f"{name}.gpuviz"):
            model = torch.nn.LayerNorm((512, 512), device="cuda")
            optimizer = getattr(torch.optim, name)(model.parameters())
            for _ in range(2):
                model(torch.empty(4, 512, 512, device="cuda")).sum().backward()
                optimizer.step()
                optimizer.zero_grad()
        del model, optimizer
        gc.collect()  # torch leaves a process's first optimizer in a reference cycle.


def test_the_range_covers_a_workspace_that_only_adafactor_needs(fake_gpus):
    fake_gpus.call(train_with_no_matrix_product)
    before, after = (gpuviz.open(fake_gpus.folder / f"{name}.gpuviz") for name in ("AdamW", "Adafactor"))
    assert 32 * MIB < after.report()["devices"][0]["peak_allocated"] <= before.what_if(optimizer="adafactor")["high"]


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


@pytest.mark.slow
def test_fit_says_when_its_batch_would_not_hold_in_a_new_process(fake_gpus):
    note, ooms = fake_gpus.call(fit_and_start_again)
    assert "expandable_segments:True" in note and ooms == [0, 1, 1]


def checkpoint_layers_that_call_an_outside_module():
    import allocator_settings
    import predictions

    allocator_settings.change("expandable_segments:True")  # Otherwise unsplit blocks alone can move the peak by 1%.
    predicted, true = predictions.Runs(".", "translation", 256).compare("checkpointing")
    return predicted["peak_allocated"], true["peak_allocated"]


def test_a_module_outside_the_tree_is_checkpointed_with_the_layer_that_calls_it(fake_gpus):
    predicted, true = fake_gpus.call(checkpoint_layers_that_call_an_outside_module)
    assert predicted == pytest.approx(true, rel=0.01)
