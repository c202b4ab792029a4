"""Predictions under a change, against real runs of the changed job."""

import json

import pytest
from processes import Python

import gpuviz

pytestmark = pytest.mark.xdist_group("changes")
# A GPU's allocator may add 1 MiB to a large request, so the language model is large enough for that not to count.
# The convolutions stay small, since cuDNN chooses a wider job's workspaces by the batch, which is not predicted.
WIDTH, WIDTH_OF_LANGUAGE_ON_A_GPU = 32, 256
TOLERANCES = {
    "5x, from two": 0.01,
    "5x, from one": 0.03,
    "5x, no shapes": 0.05,
    "checkpointing": 0.05,
    "sgd": 0.03,
    "fused": 0.03,
    "adafactor": 0.03,
}
JOBS = ["language", "vision"]


def compare_each_change(job):
    import models
    import predictions

    width = WIDTH_OF_LANGUAGE_ON_A_GPU if (job, models.DEVICE) == ("language", "cuda") else WIDTH
    runs = predictions.Runs(".", job, width)
    return {change: runs.compare(change) for change in TOLERANCES}


@pytest.fixture(scope="module", params=["cpu", pytest.param("gpu", marks=pytest.mark.gpu)])
def python(request, tmp_path_factory, built_tracker):
    return Python(tmp_path_factory.mktemp("changes"), {"CUDA_VISIBLE_DEVICES": ""} if request.param == "cpu" else {})


@pytest.fixture(scope="module")
def compared(python):
    return {job: python.call(compare_each_change, job) for job in JOBS}


@pytest.fixture
def recorded(python, compared):
    """The language model at a batch of 3, with AdamW."""
    return python.folder / "language-0.gpuviz"


@pytest.mark.parametrize("change", TOLERANCES)
@pytest.mark.parametrize("job", JOBS)
def test_the_predicted_peak_is_that_of_the_real_run(compared, job, change):
    predicted, true = compared[job][change]
    unsplit = 2 << 20 if job == "vision" and predicted["device"] != "cpu" else 0
    assert predicted["peak_allocated"] == pytest.approx(true["peak_allocated"], rel=TOLERANCES[change], abs=unsplit)
    assert predicted["low"] <= true["peak_allocated"] <= predicted["high"] and predicted["basis"]


def test_a_capacity_decides_whether_it_fits(recorded):
    session = gpuviz.open(recorded)
    peak = session.what_if(batch_scale=4)["peak_reserved"]
    assert [session.what_if(batch_scale=4, capacity=size)["oom"] for size in (peak // 2, peak * 2)] == [True, False]


def test_changes_combine_and_the_command_takes_them(python, recorded):
    options = ["--batch-scale", "10", "--checkpoint", "blocks.*", "--optimizer", "adamw8bit"]
    (answer,) = json.loads(python.run("-m", "gpuviz", "what-if", recorded, *options, "--json"))
    assert answer["change"] == "10 times the batch, checkpointing blocks.* and 8-bit AdamW"
    assert (
        answer["peak_allocated"]
        < gpuviz.open(recorded).what_if(batch_scale=10, checkpoint="blocks.*")["peak_allocated"]
    )


@pytest.mark.parametrize(
    ("options", "cause"),
    [
        ({"checkpoint": "layers.*"}, r"matches no module that ran; try blocks\.\*"),
        ({"checkpoint": ""}, "must name modules"),
        ({"optimizer": "lion"}, "cannot be modelled"),
        ({"optimizer": ["sgd"]}, "cannot be modelled"),
        ({"batch": 0}, "positive whole number"),
        ({"batch": 2.5}, "positive whole number"),
        ({"batch_scale": float("nan")}, "positive number"),
        ({"batch": 2}, r"no DataLoader or trainer gave it \(the model's input is int64 \[3, \d+\]\); give a multiple"),
        ({"batch": 2, "batch_scale": 2}, "not both"),
    ],
)
def test_a_change_that_cannot_be_modelled(recorded, options, cause):
    with pytest.raises(gpuviz.GpuvizError, match=cause):
        gpuviz.open(recorded).what_if(**options)


@pytest.mark.parametrize(("other", "cause"), [("language-0", "same sizes"), ("vision-0", "the same job")])
def test_a_second_recording_must_be_the_same_job_at_another_batch(recorded, other, cause):
    with pytest.raises(gpuviz.GpuvizError, match=cause):
        gpuviz.open(recorded).what_if(batch_scale=3, also=recorded.with_stem(other))


def test_a_snapshot_gives_what_it_can(h100):
    session = gpuviz.open(h100 / "train.pickle")
    (device,) = session.report()["devices"]
    parts = {part["role"]: part["bytes"] for part in device["peak_parts"]}
    without_state = session.what_if(optimizer="sgd")["peak_allocated"]
    assert without_state == pytest.approx(device["peak_allocated"] - parts["optimizer state"], rel=0.01)
    doubled = session.what_if(batch_scale=2)["peak_allocated"]
    assert doubled == pytest.approx(device["peak_allocated"] + parts["activations"] + parts["temporaries"], rel=0.05)
    for options, cause in [({"batch": 8}, "batch_scale"), ({"checkpoint": "h.*"}, "names no repeated layers")]:
        with pytest.raises(gpuviz.GpuvizError, match=cause):
            session.what_if(**options)
