"""A step runs out of memory after steps that were unlike it, as happens in a notebook."""

import pytest

import gpuviz

BATCH = 24


def train(model, optimizer, batch):
    import torch

    for _ in range(2):
        tokens = torch.randint(64, (batch, 96), device="cuda")
        torch.nn.functional.cross_entropy(model(tokens).flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


def set_up(width=384):
    import models
    import torch

    with torch.device("cuda"):
        model = models.Language(width)
    return model, torch.optim.AdamW(model.parameters(), fused=True)


def a_trial_at(batch):
    train(*(job := set_up()), batch)
    return job


def a_smaller_model():
    train(*set_up(128), BATCH)
    return set_up()


def a_model_that_is_still_held():
    old = a_trial_at(2)
    return *set_up(), old


def steps_with_sgd():
    import torch

    model, optimizer = set_up()
    train(model, torch.optim.SGD(model.parameters()), 2)
    return model, optimizer


def steps_with_frozen_layers():
    model, optimizer = set_up()
    model.requires_grad_(False).head.requires_grad_(True)
    train(model, optimizer, 2)
    return model.requires_grad_(True), optimizer


def an_evaluation():
    import torch

    model, optimizer = a_trial_at(2)
    with torch.no_grad():
        for _ in range(8):
            model(torch.randint(64, (4, 96), device="cuda"))
    return model, optimizer


# What came before, and the least share of the true need that `needs` must reach.
EARLIER_WORK = {
    "a batch of one": (lambda: a_trial_at(1), 0.97),
    "a batch of two": (lambda: a_trial_at(2), 0.99),
    "a smaller model": (a_smaller_model, 0.9),
    "a model that is still held": (a_model_that_is_still_held, 0.9),
    "another optimizer": (steps_with_sgd, 0.9),
    "frozen layers": (steps_with_frozen_layers, 0.8),
    "an evaluation at another batch": (an_evaluation, 0.99),
}


def run_out_and_follow_the_fix(earlier):
    import contextlib

    import allocator_settings
    import predictions
    import torch

    def run(batch, limit=None):
        with predictions.limited_to(limit), contextlib.suppress(torch.OutOfMemoryError), gpuviz.record() as session:
            job = EARLIER_WORK[earlier][0]()
            train(*job[:2], batch)
        return session.report()

    truth = run(BATCH)["devices"][0]["peak_allocated"]
    oom = run(BATCH, 0.75 * truth)["findings"][0]
    fix = oom["fixes"][0]
    allocator_settings.change(fix["conf"] or "expandable_segments:False")
    return truth, oom["needs"], fix, run(fix["batch"], 0.75 * truth)["devices"][0]


@pytest.mark.parametrize("earlier", EARLIER_WORK)
def test_the_need_is_that_of_the_step_that_failed_and_its_fix_holds(fake_gpus, earlier):
    truth, needs, fix, again = fake_gpus.call(run_out_and_follow_the_fix, earlier)
    assert EARLIER_WORK[earlier][1] * truth <= needs <= 1.02 * truth
    assert not again["ooms"] and fix["batch"] == round(fix["batch_scale"] * BATCH)
    assert fix["accumulate"] or fix["low"] <= again["peak_allocated"] <= fix["high"]
