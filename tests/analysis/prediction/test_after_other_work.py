"""A step runs out of memory after steps that were unlike it, as happens in a notebook."""

import pytest

import gpuviz
from gpuviz.analysis.fatal_errors import SETTLES_WITHIN

BATCH = 24


def train(model, optimizer, batch, accumulate=1):
    import torch

    for _ in range(2):
        for rows in torch.utils.data.DataLoader(torch.randint(64, (accumulate * batch, 96)), batch):
            tokens = rows.cuda()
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


def state_of_the_frozen_layers():
    """AdamW keeps two tensors for each parameter."""
    return 2 * sum(each.nbytes for name, each in set_up()[0].named_parameters() if not name.startswith("head"))


def an_evaluation():
    import torch

    model, optimizer = a_trial_at(2)
    with torch.no_grad():
        for _ in range(8):
            model(torch.randint(64, (4, 96), device="cuda"))
    return model, optimizer


EARLIER_WORK = {
    "a batch of one": lambda: a_trial_at(1),
    "a batch of two": lambda: a_trial_at(2),
    "a smaller model": a_smaller_model,
    "a model that is still held": a_model_that_is_still_held,
    "another optimizer": steps_with_sgd,
    "frozen layers": steps_with_frozen_layers,
    "an evaluation at another batch": an_evaluation,
}


def run_out_and_follow_the_fix(earlier):
    import contextlib

    import allocator_settings
    import predictions
    import torch

    def run(batch, limit=None, accumulate=1):
        with predictions.limited_to(limit), contextlib.suppress(torch.OutOfMemoryError), gpuviz.record() as session:
            job = EARLIER_WORK[earlier]()
            train(*job[:2], batch, accumulate=accumulate)
        return session.report()

    truth = run(BATCH)["devices"][0]["peak_allocated"]
    oom = run(BATCH, 0.75 * truth)["findings"][0]
    fix = oom["fixes"][0]
    allocator_settings.change(fix["conf"] or "expandable_segments:False")
    return truth, oom["needs"], fix, run(fix["batch"], 0.75 * truth, fix["accumulate"] or 1)["devices"][0]


@pytest.mark.parametrize("earlier", EARLIER_WORK)
def test_the_need_is_that_of_the_step_that_failed_and_its_fix_holds(fake_gpus, earlier):
    truth, needs, fix, again = fake_gpus.call(run_out_and_follow_the_fix, earlier)
    # Parameters that were frozen when they were labelled may still be, so the lower bound leaves their state out.
    left_out = fake_gpus.call(state_of_the_frozen_layers) if earlier == "frozen layers" else 0
    assert 0.99 * truth - left_out <= needs <= 1.02 * truth
    assert not again["ooms"] and fix["batch"] == round(fix["batch_scale"] * BATCH)
    assert fix["low"] <= again["peak_allocated"] <= fix["high"]


def run_cells(cells):
    """Returns the latest OOM's finding after each cell, or None where the cell ran."""
    import torch
    from IPython.core.interactiveshell import InteractiveShell

    torch.cuda.set_per_process_memory_fraction((1 << 30) / torch.cuda.mem_get_info()[1])
    shell, found = InteractiveShell.instance(), []
    shell.user_ns.update(train=train, set_up=set_up)
    shell.run_cell("import gpuviz; session = gpuviz.record()", store_history=True)
    for cell in cells:
        has_run = shell.run_cell(cell, store_history=True).success
        ooms = (each for each in shell.user_ns["session"].report()["findings"] if each["kind"] == "oom")
        found.append(None if has_run else max(ooms, key=lambda each: each["time"], default=None))
    return found


def test_the_traceback_of_one_oom_is_blamed_for_the_next(fake_gpus):
    cells = ["job = set_up()", "train(*job, 96)", "train(*job, 8)", "%gpuviz release", "train(*job, 64)"]
    _, first, second, _, third, *rest = fake_gpus.call(run_cells, [*cells, "%gpuviz release", "train(*job, 8)"])
    assert any("run %gpuviz release" in note for note in first["notes"])
    assert second["cause"] == "left_over" and "failed in cell [3]" in second["message"]
    assert (second["fixes"][0]["kind"], second["fixes"][0]["lines"][0]) == ("free", "%gpuviz release")
    assert third["cause"] == "capacity" and third["fixes"][0]["batch"] == round(64 * third["fixes"][0]["batch_scale"])
    assert rest == [None, None]


def test_an_interrupted_step_is_left_over_too(fake_gpus):
    interrupt = "def stop(*_): raise KeyboardInterrupt\nwith job[0].head.register_forward_hook(stop): train(*job, 20)"
    cells = ["job = set_up(); train(*job, 20)", interrupt, "train(*job, 20)", "%gpuviz release", "train(*job, 20)"]
    before, _, oom, _, after = fake_gpus.call(run_cells, cells)
    assert (before, oom["cause"], oom["needs_is_floor"], after) == (None, "left_over", False, None)
    assert oom["needs"] < oom["limit"]


def at_once_and_after_later_steps():
    from IPython.core.interactiveshell import InteractiveShell

    later = (
        f"import time, torch; time.sleep({SETTLES_WITHIN / 1e9})\n"
        "optimizer = torch.optim.SGD([weight := torch.ones(4, device='cuda', requires_grad=True)])\n"
        "for _ in range(4): weight.sum().backward(); optimizer.step(); optimizer.zero_grad()"
    )
    _, at_once, after = run_cells(["job = set_up()", "train(*job, 96)", later])
    assert after is None
    (session := InteractiveShell.instance().user_ns["session"]).stop()
    return at_once, next(each for each in gpuviz.open(session.path).report()["findings"] if each["kind"] == "oom")


def test_later_steps_do_not_change_what_an_oom_was_made_of(fake_gpus):
    at_once, reopened = fake_gpus.call(at_once_and_after_later_steps)
    assert "Activations" in " ".join(at_once["notes"])
    assert [reopened[key] for key in ("needs", "parts", "notes")] == [
        at_once[key] for key in ("needs", "parts", "notes")
    ]


def severity_after(cell):
    from IPython.core.interactiveshell import InteractiveShell

    run_cells(["job = set_up()", "train(*job, 96)", "%gpuviz release", "def stop(*_): raise KeyboardInterrupt", cell])
    (oom,) = (f for f in InteractiveShell.instance().user_ns["session"].report()["findings"] if f["kind"] == "oom")
    return oom["severity"], oom["message"].startswith("Fixed in cell [6].")


@pytest.mark.parametrize(
    ("cell", "is_fixed"),
    [
        ("train(*job, 8)", True),
        ("train(*job, 8); stop()", True),
        ("with job[0].head.register_forward_hook(stop): train(*job, 8)", False),
        ("set_up()", False),
    ],
)
def test_an_oom_is_mended_only_by_a_cell_that_gets_through_its_step(fake_gpus, cell, is_fixed):
    assert fake_gpus.call(severity_after, cell) == ["hint" if is_fixed else "problem", is_fixed]


def try_batches(model, optimizer, batches):
    """Its variables keep each batch's logits until the next batch has its own."""
    import torch

    for batch in batches:
        tokens = torch.randint(64, (batch, 96), device="cuda")
        logits = model(tokens)
        torch.nn.functional.cross_entropy(logits.flatten(0, 1), tokens.flatten()).backward()
        optimizer.step()
        optimizer.zero_grad()


def run_out_in_a_sweep(batches):
    import torch

    torch.cuda.set_per_process_memory_fraction((1 << 30) / torch.cuda.mem_get_info()[1])
    with gpuviz.record() as session, pytest.raises(torch.OutOfMemoryError):
        try_batches(*set_up(), batches)
    return session.report()["findings"]


@pytest.mark.parametrize("batches", [[2**n for n in range(9)], list(range(4, 99, 4))])
def test_a_loop_that_tries_ever_larger_batches_is_not_taken_for_a_leak(fake_gpus, batches):
    findings = fake_gpus.call(run_out_in_a_sweep, batches)
    (oom,) = (each for each in findings if each["kind"] in ("oom", "leak"))
    assert oom["fixes"] and not oom["needs_is_floor"], oom["message"]
    assert any(note.startswith("This input") and "before" in note for note in oom["notes"])
