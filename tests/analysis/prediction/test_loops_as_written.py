"""What an OOM needs, in loops as people write them, against the same job with room to finish."""

import contextlib

import pytest

import gpuviz

BATCH = 24


def tokens(batch, length=128):
    import torch

    return torch.empty(batch, length, dtype=torch.long, device="cuda")


def loss_of(model, inputs):
    import torch

    return torch.nn.functional.cross_entropy(model(inputs).flatten(0, 1), inputs.flatten())


def train(model, batch, length=128):
    import torch

    optimizer = torch.optim.AdamW(model.parameters())
    for _ in range(3):
        loss_of(model, tokens(batch, length)).backward()
        optimizer.step()
        optimizer.zero_grad()
    return optimizer


def large_model(torch, models):
    train(models.Language(512).cuda(), 2, 8)


def in_a_closure(torch, models):
    """This is how Lightning trains."""
    model = models.Language(256).cuda()
    optimizer = torch.optim.AdamW(model.parameters())

    @torch.enable_grad()
    def closure():
        optimizer.zero_grad()
        loss_of(model, tokens(8 * BATCH)).backward()

    for _ in range(2):
        optimizer.step(closure)


def pretrained(torch, models):
    train(models.Language(256).cuda().eval(), BATCH)


def zero_grad_just_before_backward(torch, models):
    model = torch.nn.Sequential(*(models.Block(512, 4) for _ in range(6))).cuda()
    optimizer = torch.optim.SGD(model.parameters())
    for _ in range(3):
        loss = model(torch.empty(BATCH, 128, 512, device="cuda")).mean()
        optimizer.zero_grad()
        loss.backward()
        optimizer.step()


def evaluation_after_training(torch, models):
    optimizer = train(model := models.Language(256).cuda(), 2)  # noqa: F841 (it keeps its state)
    with torch.no_grad():
        loss_of(model.eval(), tokens(8 * BATCH))


def evaluation_without_no_grad(torch, models):
    model = models.Language(256).cuda().eval()
    for _ in range(3):
        logits = model(tokens(BATCH))  # noqa: F841 (it keeps the last graph)


def gan(torch, models):
    generator, critic = (torch.nn.Sequential(*(models.Block(256, 4) for _ in range(4))).cuda() for _ in range(2))
    optimizers = [torch.optim.Adam(each.parameters()) for each in (generator, critic)]
    for batch in (BATCH, BATCH, 2 * BATCH):
        fake = generator(torch.empty(batch, 128, 256, device="cuda"))
        wrong = critic(fake.detach()).mean()
        right = critic(torch.empty(batch, 128, 256, device="cuda")).mean()
        (wrong - right).backward()
        optimizers[1].step()
        critic(fake).mean().backward()
        optimizers[0].step()


def recurrent(torch, models):
    cell, state = torch.nn.LSTMCell(512, 512).cuda(), None
    optimizer = torch.optim.Adam(cell.parameters())
    for _ in range(60):
        state = cell(torch.empty(512, 512, device="cuda"), state)
    state[0].sum().backward()
    optimizer.step()


def run(job, limit):
    import models
    import predictions
    import torch

    with predictions.limited_to(limit):
        session = gpuviz.record("job.gpuviz", overwrite=True)
    with contextlib.suppress(torch.OutOfMemoryError), session:
        globals()[job](torch, models)
    return session.report()


def refused(python, job, share):
    """The finding at that share of the job's need, and its `needs` as a share of the truth."""
    truth = python.call(run, job.__name__, None)["devices"][0]["peak_allocated"]
    oom = python.call(run, job.__name__, int(share * truth))["findings"][0]
    return oom, oom["needs"] / truth


def test_the_state_of_a_first_update_that_failed_is_counted_once(fake_gpus):
    oom, needs = refused(fake_gpus, large_model, 0.97)
    assert 0.98 <= needs <= 1.02 and oom["fixes"][0]["optimizer"] == "fused"


def test_a_model_that_trains_in_eval_mode_is_not_told_to_use_no_grad(fake_gpus):
    oom, needs = refused(fake_gpus, pretrained, 0.5)
    assert 0.8 <= needs <= 1.02 and not any("no_grad" in fix["change"] for fix in oom["fixes"])


@pytest.mark.parametrize("share", [0.07, 0.3])
@pytest.mark.slow
def test_a_decorated_closure_is_training(fake_gpus, share):
    assert 0.6 <= refused(fake_gpus, in_a_closure, share)[1] <= 1.02


def test_the_range_covers_gradients_that_stay_through_the_next_forward_pass(fake_gpus):
    truth = fake_gpus.call(run, "zero_grad_just_before_backward", None)["devices"][0]["peak_allocated"]
    fake_gpus.call(run, "zero_grad_just_before_backward", truth // 2)
    predicted = gpuviz.open(fake_gpus.folder / "job.gpuviz").what_if(batch_scale=1)
    assert predicted["peak_allocated"] < truth <= predicted["high"]


def test_an_evaluation_is_not_finished_as_the_training_step_before_it(fake_gpus):
    oom, needs = refused(fake_gpus, evaluation_after_training, 0.3)
    assert needs <= 1.02 and not any(fix["checkpoint"] or fix["optimizer"] for fix in oom["fixes"])
    assert oom["fixes"][0]["batch_scale"] <= 0.3  # The logits were still to come.


def test_the_last_evaluations_graph_stays_until_the_next_one_returns(fake_gpus):
    oom, needs = refused(fake_gpus, evaluation_without_no_grad, 0.7)
    assert (oom["cause"], oom["fixes"][0]["change"]) == ("capacity", "torch.no_grad()")
    assert 0.98 <= needs * (1 + oom["unused"] / oom["needs"]) <= 1.02


def test_a_step_of_two_passes_is_finished_as_the_step_before_it(fake_gpus):
    oom, needs = refused(fake_gpus, gan, 0.85)
    assert 0.95 <= needs <= 1.02 and not oom["needs_is_floor"] and "no_grad" not in oom["message"]


@pytest.mark.parametrize(
    ("job", "share", "reason"), [(recurrent, 0.4, "a loop whose length is unknown"), (gan, 0.15, "like those that ran")]
)
def test_no_fix_is_promised_where_the_rest_of_the_pass_is_unknown(fake_gpus, job, share, reason):
    oom, needs = refused(fake_gpus, job, share)
    assert oom["basis"] == "estimate" and needs <= 1 and "fits" not in {fix["verdict"] for fix in oom["fixes"]}
    assert reason in " ".join(oom["notes"]) and "gpuviz measure" in " ".join(oom["notes"])


def raise_the_limit_just_before_a_refusal():
    import predictions
    import torch

    with predictions.limited_to(100 << 20):
        session = gpuviz.record()
    with contextlib.suppress(torch.OutOfMemoryError), session, predictions.limited_to(300 << 20):
        [torch.empty(40 << 20, dtype=torch.uint8, device="cuda") for _ in range(10)]
    return session.report()["findings"][0]["limit"]


def test_a_limit_that_was_just_raised_is_the_one_that_counts(fake_gpus):
    assert fake_gpus.call(raise_the_limit_just_before_a_refusal) == pytest.approx(300 << 20, abs=1)
