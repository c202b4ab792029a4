import pytest
from truth import MIB

import gpuviz
from gpuviz.analysis.prediction.advice.fix_lines import batch_lines, optimizer_lines, own_checkpointing
from gpuviz.analysis.prediction.change import Change
from gpuviz.session.tables.facts import info_rows
from gpuviz.session.tables.notes import Notes

HUGGING_FACE = {"name": "transformers", "batch": 8, "evaluation_batch": 32, "accumulation": 3}


@pytest.mark.parametrize(
    ("trainer", "change", "trains", "expected"),
    [
        ({}, Change(0.5, accumulate=True), True, ["batch_size = 4", "gradient_accumulation_steps = 2"]),
        (
            HUGGING_FACE,
            Change(0.25, accumulate=True),
            True,
            ["per_device_train_batch_size=2", "gradient_accumulation_steps=12"],
        ),
        (HUGGING_FACE, Change(0.25), False, ["per_device_eval_batch_size=8"]),
        (
            {"name": "lightning", "accumulation": 2},
            Change(0.5, accumulate=True),
            True,
            ["batch_size=4", "accumulate_grad_batches=4"],
        ),
    ],
)
def test_a_fix_uses_the_trainers_own_arguments(trainer, change, trains, expected):
    (notes := Notes()).apply(info_rows(trainer=trainer))
    own = {
        "batch": trainer.get("batch" if trains else "evaluation_batch", 8),
        "passes_per_step": trainer.get("accumulation", 1),
    }
    assert [line.partition("  #")[0] for line in batch_lines(change, notes, trains=trains, **own)] == expected


@pytest.mark.parametrize(
    ("version", "expected"),
    [("4.57.1", "gradient"), ("5.22.2", "gradient"), ("5.23.0.dev0", "activation"), ("6.0.0", "activation")],
)
def test_checkpointing_has_the_name_that_this_transformers_gives_it(version, expected):
    (notes := Notes()).apply(info_rows(trainer=HUGGING_FACE, versions={"transformers": version}))
    assert own_checkpointing(notes, "model.gradient_checkpointing_enable()") == f"{expected}_checkpointing=True"


def run_out(accumulation, good_steps, optimizer="AdamW", options=None, normalises=False, width=1024, first=2900):
    """A job at a batch of 8 that runs out once its inputs are longer. Returns its finding."""
    import torch

    torch.cuda.set_per_process_memory_fraction(1000 * MIB / torch.cuda.mem_get_info()[1])
    with pytest.raises(torch.OutOfMemoryError), gpuviz.record("job.gpuviz"):
        model = torch.nn.Sequential(*(torch.nn.Linear(width, width, device="cuda") for _ in range(8)))
        model[0].add_module("norm", torch.nn.BatchNorm1d(1) if normalises else None)
        groups = [{"params": model[:4].parameters(), "weight_decay": 0}, {"params": model[4:].parameters()}]
        optimizer = getattr(torch.optim, optimizer)(groups, fused=True, **options or {})
        for length in [2000] * good_steps + [2700 if good_steps else first]:
            for samples in torch.utils.data.DataLoader(range(8 * accumulation), 8):
                model(torch.empty(len(samples), length, width, device="cuda")).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
    return gpuviz.open("job.gpuviz").report()["findings"][0]


def smaller_batch(finding):
    return next(fix for fix in finding["fixes"] if fix["batch"])


def paste(fix, **names):
    exec("\n".join(line for line in fix["lines"] if not line.startswith("export")), names)
    return names["batch_size"], names["gradient_accumulation_steps"]


def words_of(finding):
    return " ".join([finding["message"], *finding["notes"]])


@pytest.mark.parametrize(("accumulation", "good_steps"), [(1, 3), (2, 3), (3, 1)])
def test_a_smaller_batch_keeps_the_effective_batch_of_a_job_that_accumulates(fake_gpus, accumulation, good_steps):
    finding = fake_gpus.call(run_out, accumulation, good_steps)
    batch, passes = paste(smaller_batch(finding))
    assert batch * passes == 8 * accumulation and smaller_batch(finding)["accumulate"] == passes
    assert f"to keep the effective batch of {8 * accumulation}." in words_of(finding)


def test_before_any_step_has_ended_the_jobs_own_accumulation_is_multiplied(fake_gpus):
    finding = fake_gpus.call(run_out, 2, 0, "AdamW", None, True)
    batch, passes = paste(smaller_batch(finding), gradient_accumulation_steps=2)
    assert batch * passes == 16
    assert "BatchNorm then takes its statistics from fewer samples" in words_of(finding)


@pytest.mark.parametrize(
    ("optimizer", "options", "is_offered"),
    [("Adam", {}, True), ("Adam", {"weight_decay": 0.1}, False), ("AdamW", {"maximize": True}, False)],
)
def test_8_bit_adamw_is_offered_only_for_an_optimizer_that_it_equals(fake_gpus, optimizer, options, is_offered):
    finding = fake_gpus.call(run_out, 1, 0, optimizer, options, False, 2816, 8)
    assert ("AdamW8bit" in words_of(finding)) is is_offered
    assert ("state is quantized" in words_of(finding)) is is_offered


def train_with_the_line(line):
    import torch

    torch.manual_seed(0)
    model = torch.nn.Sequential(torch.nn.Linear(128, 128), torch.nn.Linear(128, 128))
    before = [each.detach().clone() for each in model.parameters()]
    groups = [{"params": model[0].parameters(), "lr": 1e-4, "weight_decay": 3}, {"params": model[1].parameters()}]
    names = {"optimizer": torch.optim.AdamW(groups, lr=2e-5, betas=(0.5, 0.9))}
    exec(line, names)
    for _ in range(5):
        model(torch.randn(8, 128)).square().mean().backward()
        names["optimizer"].step()
    return [(now - then).norm().item() for now, then in zip(model.parameters(), before, strict=True)]


@pytest.mark.slow
@pytest.mark.parametrize("trainer", [{}, {"name": "lightning"}])
def test_the_8_bit_line_keeps_each_groups_learning_rate(cpu, trainer):
    (notes := Notes()).apply(info_rows(trainer=trainer))
    line = "\n".join(optimizer_lines("adamw8bit", notes))
    assert cpu.call(train_with_the_line, line) == pytest.approx(cpu.call(train_with_the_line, ""), rel=0.02)
