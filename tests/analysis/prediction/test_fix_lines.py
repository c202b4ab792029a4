import pytest

from gpuviz.analysis.prediction.changes import Change
from gpuviz.analysis.prediction.fix_lines import lines_for
from gpuviz.session.notes import Notes
from gpuviz.session.rows import info_rows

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
        (HUGGING_FACE, Change(checkpoint=("model.layers.*",)), True, ["gradient_checkpointing=True"]),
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
    assert [line.partition("  #")[0] for line in lines_for(change, notes, 8, trains=trains)] == expected


@pytest.mark.parametrize(
    ("version", "expected"),
    [("4.57.1", "gradient"), ("5.22.2", "gradient"), ("5.23.0.dev0", "activation"), ("6.0.0", "activation")],
)
def test_checkpointing_has_the_name_that_this_transformers_gives_it(version, expected):
    (notes := Notes()).apply(info_rows(trainer=HUGGING_FACE, versions={"transformers": version}))
    assert lines_for(Change(checkpoint=("model.layers.*",)), notes, 8, trains=True) == [
        f"{expected}_checkpointing=True"
    ]
